//! Groups of keys that share one table.
//!
//! Serde's `flatten` would lose the place of each value in the file, and let unknown keys through.

/// Declares one feature's keys of a route.
macro_rules! keys {
    ($(#[$meta:meta])* pub struct $group:ident { $($(#[$attribute:meta])* pub $key:ident: $value:ty,)* }) => {
        $(#[$meta])*
        #[derive(Default, schemars::JsonSchema)]
        #[schemars(default)]
        pub struct $group {
            $($(#[$attribute])* pub $key: $value,)*
        }

        impl $group {
            pub const NAMES: &[&str] = &[$(stringify!($key)),*];

            /// Takes the next value of `table`, if `key` is one of these.
            pub fn read<'de, A: serde::de::MapAccess<'de>>(&mut self, key: &str, table: &mut A) -> Result<(), A::Error> {
                match key {
                    $(stringify!($key) => self.$key = table.next_value()?,)*
                    _ => {}
                }
                Ok(())
            }

            /// The name of the first key that does not have its default.
            pub fn first_set(&self) -> Option<&'static str> {
                let defaults = Self::default();
                let keys = [$((stringify!($key), self.$key != defaults.$key)),*];
                keys.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
            }
        }
    };
}

pub(crate) use keys;
