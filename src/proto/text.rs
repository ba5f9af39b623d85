//! The pieces of HTTP's grammar that every version shares.

/// Returns the members of a comma-separated field value, trimmed.
pub fn list(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
}

/// Reads a number that is digits and nothing else. A number too large for the type becomes its maximum.
pub fn decimal(digits: &[u8]) -> Option<u64> {
    let add = |total: u64, &digit: &u8| {
        digit.is_ascii_digit().then(|| total.saturating_mul(10).saturating_add(u64::from(digit - b'0')))
    };
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())
}

/// A set of bytes, as a table.
pub struct ByteSet([bool; 256]);

impl ByteSet {
    pub const fn alphanumeric_and(others: &[u8]) -> Self {
        let (mut table, mut index) = ([false; 256], 0);
        while index < table.len() {
            table[index] |= (index as u8).is_ascii_alphanumeric();
            if index < others.len() {
                table[others[index] as usize] = true;
            }
            index += 1;
        }
        Self(table)
    }

    #[inline]
    pub fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte)]
    }

    #[inline]
    pub fn contains_all(&self, bytes: &[u8]) -> bool {
        bytes.iter().all(|&byte| self.contains(byte))
    }
}

pub static TOKEN: ByteSet = ByteSet::alphanumeric_and(b"!#$%&'*+-.^_`|~");

/// Whether `byte` may stand in a field's value.
pub fn is_field_text(byte: u8) -> bool {
    (byte == b'\t') | !byte.is_ascii_control()
}

/// Whether every byte may stand in a field's value. It has no early exit, so that it is vectorised.
#[inline]
pub fn is_field_value(value: &[u8]) -> bool {
    value.iter().fold(true, |valid, &byte| valid & is_field_text(byte))
}
