//! Who may use a store, and how much of it.

use crate::handlers::auth::Realm;
use crate::handlers::files;

/// Who may do something.
#[derive(Clone)]
pub enum Access {
    /// Any client.
    Anyone,
    /// Those who have the realm's credentials.
    Only(Realm),
}

/// Who may use a [`Store`](super::Store), and how much of it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// For PUT, DELETE and MKCOL.
    pub write: Access,
    /// For the other methods: by default, those who may write.
    pub read: Access,
    /// The largest file, past which the answer is 413.
    pub max_file: Option<u64>,
    /// The sum of the files' sizes, past which the answer is 507. With `evict`, of the blocks that they take.
    pub max_size: Option<u64>,
    /// At `max_size` or when the disk is full, delete the files that were used least recently, instead of refusing.
    pub evict: bool,
    /// Answer a change only once it is on the disk. On by default; without, a power cut can lose files.
    pub sync: bool,
    /// The `Cache-Control` that files are served with: `no-cache` by default, and none if it is empty.
    pub cache_control: String,
}

impl Options {
    /// The defaults. Who may write has none.
    pub fn new(write: Access) -> Self {
        let cache_control = files::Options::default().cache_control;
        Self {
            read: write.clone(),
            write,
            max_file: None,
            max_size: None,
            evict: false,
            sync: true,
            cache_control,
        }
    }
}
