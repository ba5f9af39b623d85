//! Header compression (RFC 7541).
//!
//! We decode all of it, and encode without the dynamic table: a block is then the same on every
//! connection, so a cached file's is encoded once. The crates for this allocate for every field.

mod huffman;

use std::collections::VecDeque;
use std::ops::Range;

use http::StatusCode;

use super::{Code, Fatal};
use crate::proto::{TOKEN, is_field_value};

/// The size of the dynamic table that we allow, which is the protocol's default.
const TABLE_BYTES: usize = 4096;

/// What a field counts for beyond its text, in the table and in a header list.
const FIELD_OVERHEAD: usize = 32;

#[rustfmt::skip]
static STATIC: [(&str, &str); 61] = [
    (":authority", ""), (":method", "GET"), (":method", "POST"), (":path", "/"), (":path", "/index.html"),
    (":scheme", "http"), (":scheme", "https"), (":status", "200"), (":status", "204"), (":status", "206"),
    (":status", "304"), (":status", "400"), (":status", "404"), (":status", "500"), ("accept-charset", ""),
    ("accept-encoding", "gzip, deflate"), ("accept-language", ""), ("accept-ranges", ""), ("accept", ""),
    ("access-control-allow-origin", ""), ("age", ""), ("allow", ""), ("authorization", ""),
    ("cache-control", ""), ("content-disposition", ""), ("content-encoding", ""), ("content-language", ""),
    ("content-length", ""), ("content-location", ""), ("content-range", ""), ("content-type", ""),
    ("cookie", ""), ("date", ""), ("etag", ""), ("expect", ""), ("expires", ""), ("from", ""), ("host", ""),
    ("if-match", ""), ("if-modified-since", ""), ("if-none-match", ""), ("if-range", ""),
    ("if-unmodified-since", ""), ("last-modified", ""), ("link", ""), ("location", ""), ("max-forwards", ""),
    ("proxy-authenticate", ""), ("proxy-authorization", ""), ("range", ""), ("referer", ""), ("refresh", ""),
    ("retry-after", ""), ("server", ""), ("set-cookie", ""), ("strict-transport-security", ""),
    ("transfer-encoding", ""), ("user-agent", ""), ("vary", ""), ("via", ""), ("www-authenticate", ""),
];

/// Indexes in the static table, of names that are in every response.
#[derive(Clone, Copy)]
pub enum Known {
    Status = 8,
    ContentLength = 28,
    Date = 33,
}

/// Says that our side's dynamic table has no room, which is within any limit that the peer sets.
pub const NO_TABLE: u8 = 0x20;

fn write_integer(out: &mut Vec<u8>, prefix_bits: u32, number: usize) {
    let full = (1 << prefix_bits) - 1;
    out.push(number.min(full) as u8);
    if let Some(mut rest) = number.checked_sub(full) {
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }
}

#[inline]
fn write_string(out: &mut Vec<u8>, text: &[u8]) {
    write_integer(out, 7, text.len());
    out.extend_from_slice(text);
}

#[inline]
pub fn write_known(out: &mut Vec<u8>, name: Known, value: &[u8]) {
    write_integer(out, 4, name as usize);
    write_string(out, value);
}

#[inline]
pub fn write_status(out: &mut Vec<u8>, status: StatusCode) {
    match [200, 204, 206, 304, 400, 404, 500].iter().position(|&indexed| status == indexed) {
        Some(offset) => out.push(0x80 | (Known::Status as u8 + offset as u8)),
        None => write_known(out, Known::Status, status.as_str().as_bytes()),
    }
}

pub fn write_field(out: &mut Vec<u8>, name: &str, value: &[u8]) {
    let index =
        STATIC.iter().position(|known| known.0.eq_ignore_ascii_case(name)).map_or(0, |index| index + 1);
    write_integer(out, 4, index);
    if index == 0 {
        write_string(out, name.as_bytes());
        let start = out.len() - name.len();
        out[start..].make_ascii_lowercase();
    }
    write_string(out, value);
}

/// A decoded header list. It is used again and again, so decoding allocates nothing.
#[derive(Default)]
pub struct Fields {
    text: Vec<u8>,
    spans: Vec<(Range<usize>, Range<usize>)>,
    /// The list was over a limit, and is not all here.
    pub overflowed: bool,
    /// Some name or value has a byte that it must not have.
    pub has_bad_text: bool,
}

impl Fields {
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.spans.iter().map(|(name, value)| (&self.text[name.clone()], &self.text[value.clone()]))
    }

    /// Makes one `cookie` field of the crumbs, as HTTP/1.1 has it.
    fn join_cookies(&mut self) {
        let is_cookie = |text: &[u8], name: &Range<usize>| &text[name.clone()] == b"cookie";
        let crumbs =
            self.spans.iter().filter(|(name, value)| is_cookie(&self.text, name) && !value.is_empty());
        let joined = Vec::from_iter(crumbs.map(|(_, value)| &self.text[value.clone()])).join(&b"; "[..]);
        let mut whole = Some(self.text.len()..self.text.len() + joined.len());
        self.text.extend(joined);
        self.spans.retain_mut(|(name, value)| {
            !is_cookie(&self.text, name) || whole.take().map(|whole| *value = whole).is_some()
        });
    }
}

struct Entry {
    /// The name and the value in one.
    text: Box<[u8]>,
    name_length: u16,
    /// So that a field which a client repeats is checked once.
    is_sound: bool,
}

/// By RFC 9113, 8.2.1, but for blanks around a value. Clients do send those, and they are trimmed.
#[inline]
fn is_sound(name: &[u8], value: &[u8]) -> bool {
    let name = name.trim_prefix(b":");
    !name.is_empty()
        && name.iter().all(|&byte| TOKEN.contains(byte) && !byte.is_ascii_uppercase())
        && is_field_value(value)
}

pub struct Decoder {
    /// The newest first.
    table: VecDeque<Entry>,
    used_bytes: usize,
    allowed_bytes: usize,
}

impl Default for Decoder {
    fn default() -> Self {
        Self { table: VecDeque::new(), used_bytes: 0, allowed_bytes: TABLE_BYTES }
    }
}

impl Decoder {
    /// Says how many bytes the block came to. Past either limit it is still read, to keep the table in
    /// step, but no more is kept. One byte can stand for 4 KiB, so at twice `max_bytes` that ends too.
    pub fn decode(
        &mut self,
        mut block: &[u8],
        fields: &mut Fields,
        max_bytes: usize,
        max_fields: usize,
    ) -> Result<usize, Fatal> {
        const MALFORMED: Fatal = Fatal(Code::Compression, "a header block cannot be decoded");
        fields.text.clear();
        fields.spans.clear();
        (fields.overflowed, fields.has_bad_text) = (false, false);
        while let [0x20..0x40, ..] = block {
            self.allowed_bytes =
                integer(&mut block, 5).filter(|&size| size <= TABLE_BYTES).ok_or(MALFORMED)?;
            self.make_room(0);
        }
        let (mut total, mut cookies) = (0, 0usize);
        while !block.is_empty() {
            let (start, text) = (fields.text.len(), &mut fields.text);
            let (middle, is_sound) = self.field(&mut block, text).ok_or(MALFORMED)?;
            total += text.len() - start + FIELD_OVERHEAD;
            // Browsers send each cookie as a field, and they become one.
            cookies += usize::from(&text[start..middle] == b"cookie");
            fields.overflowed |=
                total > max_bytes || fields.spans.len() + 1 > max_fields + cookies.saturating_sub(1);
            if total > 2 * max_bytes {
                return Err(Fatal(Code::EnhanceYourCalm, "a header list is too large"));
            } else if fields.overflowed {
                text.truncate(start);
            } else {
                let value = text[middle..].trim_ascii_start();
                let value_start = text.len() - value.len();
                fields.spans.push((start..middle, value_start..value_start + value.trim_ascii_end().len()));
                fields.has_bad_text |= !is_sound;
            }
        }
        if cookies > 1 {
            fields.join_cookies();
        }
        Ok(total)
    }

    /// Appends one name and its value to `text`, and says where the value starts and whether both are sound.
    #[inline]
    fn field(&mut self, block: &mut &[u8], text: &mut Vec<u8>) -> Option<(usize, bool)> {
        let (first, start) = (*block.first()?, text.len());
        let prefix_bits = match first {
            0x80.. => {
                let (name, value, is_sound) = self.entry(integer(block, 7)?)?;
                text.extend_from_slice(name);
                text.extend_from_slice(value);
                return Some((start + name.len(), is_sound));
            }
            0x40.. => 6,
            0x20.. => return None,
            _ => 4,
        };
        match integer(block, prefix_bits)? {
            0 => string(block, text)?,
            index => text.extend_from_slice(self.entry(index)?.0),
        }
        let middle = text.len();
        string(block, text)?;
        let is_sound = is_sound(&text[start..middle], &text[middle..]);
        if first >= 0x40 {
            self.insert(&text[start..], middle - start, is_sound);
        }
        Some((middle, is_sound))
    }

    #[inline]
    fn entry(&self, index: usize) -> Option<(&[u8], &[u8], bool)> {
        let index = index.checked_sub(1)?;
        match STATIC.get(index) {
            Some((name, value)) => Some((name.as_bytes(), value.as_bytes(), true)),
            None => self.table.get(index - STATIC.len()).map(|entry| {
                let (name, value) = entry.text.split_at(entry.name_length.into());
                (name, value, entry.is_sound)
            }),
        }
    }

    fn insert(&mut self, text: &[u8], name_length: usize, is_sound: bool) {
        let size = text.len() + FIELD_OVERHEAD;
        self.make_room(size);
        if size <= self.allowed_bytes {
            self.used_bytes += size;
            self.table.push_front(Entry { text: text.into(), name_length: name_length as u16, is_sound });
        }
    }

    fn make_room(&mut self, size: usize) {
        while self.used_bytes + size > self.allowed_bytes
            && let Some(oldest) = self.table.pop_back()
        {
            self.used_bytes -= oldest.text.len() + FIELD_OVERHEAD;
        }
    }
}

#[inline]
fn integer(input: &mut &[u8], prefix_bits: u32) -> Option<usize> {
    let full = (1 << prefix_bits) - 1;
    let mut number = usize::from(*input.split_off_first()?) & full;
    if number < full {
        return Some(number);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *input.split_off_first()?;
        number += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

fn string(input: &mut &[u8], out: &mut Vec<u8>) -> Option<()> {
    let coded = *input.first()? >= 0x80;
    let length = integer(input, 7)?;
    let text = input.split_off(..length)?;
    if coded {
        return huffman::decode(text, out);
    }
    out.extend_from_slice(text);
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(decoder: &mut Decoder, block: &[u8]) -> Option<Vec<String>> {
        let mut fields = Fields::default();
        decoder.decode(block, &mut fields, 1 << 16, 3).ok()?;
        assert!(!fields.overflowed);
        Some(
            fields
                .iter()
                .map(|(name, value)| format!("{}={}", name.escape_ascii(), value.escape_ascii()))
                .collect(),
        )
    }

    #[test]
    fn what_we_encode_decodes_in_lower_case_with_cookies_joined() {
        let (mut block, long) = (Vec::new(), "v".repeat(300));
        for (name, value) in
            [("Cookie", "a=1"), ("X-Own", &long), ("ETag", ""), ("cookie", "b=2"), ("cookie", "")]
        {
            write_field(&mut block, name, value.as_bytes());
        }
        assert_eq!(
            decoded(&mut Decoder::default(), &block).unwrap(),
            ["cookie=a=1; b=2", &format!("x-own={long}"), "etag="]
        );
    }

    #[test]
    fn bad_text_is_noticed_each_time_that_the_table_gives_it() {
        let (mut decoder, mut fields) = (Decoder::default(), Fields::default());
        let blocks: [&[u8]; 6] =
            [b"\x40\x01a\x01\n", b"\xbe", b"\x7e\x011", b"\xbe", b"\x40\x01A\x011", b"\x0f\x2f\x011"];
        let verdicts =
            blocks.map(|block| decoder.decode(block, &mut fields, 100, 3).map(|_| fields.has_bad_text).ok());
        assert_eq!(verdicts, [true, true, false, false, true, true].map(Some));
    }

    #[test]
    fn the_table_keeps_the_newest_entries_that_fit() {
        let decoder = &mut Decoder::default();
        // Room for 70 bytes, which is two of these.
        decoded(decoder, b"\x3f\x27\x40\x01a\x011\x40\x01b\x012\x7e\x013").unwrap();
        assert_eq!(decoded(decoder, b"\xbe\xbf").unwrap(), ["b=3", "b=2"]);
        assert_eq!(decoded(decoder, b"\xc0"), None);
        decoded(decoder, &[&b"\x40\x01c\x40"[..], &[b'x'; 64]].concat()).unwrap();
        assert_eq!(decoded(decoder, b"\xbe"), None, "an entry that is too large empties the table");
    }
}
