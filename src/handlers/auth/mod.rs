//! Authentication against an htpasswd file, or against files of tokens.
//!
//! Hashes are slow on purpose, so they are checked off the loop and a success is remembered. Once a
//! second the file is asked whether the user still has that hash, so an edit needs no reload.

mod file;
mod guard;
mod htpasswd;
mod realm;

pub use guard::Auth;
pub use realm::{Realm, Secrets};
