//! Password files as Apache's `htpasswd` writes them. All of this blocks.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::path::Path;

use md5::{Digest, Md5};
use sha_crypt::{PasswordVerifier, ShaCrypt};
use subtle::ConstantTimeEq;

/// The users of a password file.
#[derive(Default)]
pub(super) struct Users {
    /// `None` for a user whose hash cannot be used, as when it is locked with a `!`.
    hashes: HashMap<Vec<u8>, Option<String>>,
    /// The hash to try for a name that does not exist, which so takes as long to refuse as one that does.
    decoy: Option<String>,
}

impl Users {
    /// Adds the users of a file. Returns a message about any bad line.
    pub fn read(&mut self, path: &Path) -> io::Result<Option<String>> {
        super::file::read(path, "password", |line| self.add(line))
    }

    /// The first line for a name counts, as in Apache and nginx.
    fn add(&mut self, line: &[u8]) -> Result<(), &'static str> {
        let mut fields = line.split(|&byte| byte == b':').map(<[u8]>::trim_ascii);
        let Entry::Vacant(entry) = self.hashes.entry(fields.next().unwrap_or_default().into()) else {
            return Err("names a user for the second time");
        };
        let hash = fields.next().and_then(|hash| str::from_utf8(hash).ok());
        let Some(hash) = entry.insert(hash.filter(|hash| Scheme::of(hash).is_some()).map(Into::into)) else {
            return Err("is not USER:HASH with a bcrypt, apr1 or SHA-2 hash; make it with `htpasswd -B`");
        };
        self.decoy.get_or_insert_with(|| hash.clone());
        Ok(())
    }

    /// Returns the user's hash if the password fits it. `matched` is a hash that it is known to fit.
    pub fn check(&self, user: &[u8], password: &[u8], matched: Option<&str>) -> Option<String> {
        let hash = self.hashes.get(user).and_then(Option::as_deref);
        let is_known = hash.is_some() && hash == matched;
        let fits = is_known || hash.or(self.decoy.as_deref()).is_some_and(|hash| verify(password, hash));
        hash.filter(|_| fits).map(Into::into)
    }
}

enum Scheme {
    Bcrypt,
    Apr1,
    Sha2,
}

impl Scheme {
    fn of(hash: &str) -> Option<Self> {
        match *Vec::from_iter(hash.split('$')) {
            ["", "2a" | "2b" | "2y", _, _] => Some(Self::Bcrypt),
            ["", "apr1", _, _] => Some(Self::Apr1),
            ["", "5" | "6", _, _, ..] => Some(Self::Sha2),
            _ => None,
        }
    }
}

fn verify(password: &[u8], hash: &str) -> bool {
    match Scheme::of(hash) {
        Some(Scheme::Bcrypt) => bcrypt::verify(password, hash).unwrap_or(false),
        Some(Scheme::Sha2) => ShaCrypt::default().verify_password(password, hash).is_ok(),
        Some(Scheme::Apr1) => apr1(password, hash.split('$').nth(2).unwrap_or_default())
            .as_bytes()
            .ct_eq(hash.as_bytes())
            .into(),
        None => false,
    }
}

/// `htpasswd`'s default: MD5-crypt under another name, for which there is no maintained crate.
fn apr1(password: &[u8], salt: &str) -> String {
    const ALPHABET: &[u8; 64] = b"./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    const ORDER: [usize; 16] = [12, 6, 0, 13, 7, 1, 14, 8, 2, 15, 9, 3, 5, 10, 4, 11];
    let md5 = |parts: &[&[u8]]| <[u8; 16]>::from(Md5::digest(parts.concat()));
    let filler = md5(&[password, salt.as_bytes(), password]).into_iter().cycle().take(password.len());
    let length_bits = (0..usize::BITS - password.len().leading_zeros()).map(|bit| password.len() >> bit & 1);
    let tail = Vec::from_iter(filler.chain(length_bits.map(|bit| if bit == 1 { 0 } else { password[0] })));
    let digest = (0..1000).fold(md5(&[password, b"$apr1$", salt.as_bytes(), &tail]), |digest, round| {
        let (first, last) = if round % 2 == 1 { (password, &digest[..]) } else { (&digest[..], password) };
        md5(&[
            first,
            if round % 3 > 0 { salt.as_bytes() } else { b"" },
            if round % 7 > 0 { password } else { b"" },
            last,
        ])
    });
    let number = u128::from_le_bytes(ORDER.map(|index| digest[index]));
    let digits = (0..22).map(|place| char::from(ALPHABET[(number >> (6 * place)) as usize & 63]));
    format!("$apr1${salt}${}", String::from_iter(digits))
}
