//! Content codings: which a client takes, and making them.

use std::io::{self, BufRead, Read, Write};

use crate::http::members;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Coding {
    Brotli,
    Zstd,
    Gzip,
}

impl Coding {
    /// Smallest output first.
    pub const ALL: [Self; 3] = [Self::Brotli, Self::Zstd, Self::Gzip];

    pub fn name(self) -> &'static str {
        ["br", "zstd", "gzip"][self as usize]
    }

    pub fn suffix(self) -> &'static str {
        [".br", ".zst", ".gz"][self as usize]
    }

    /// At levels that take tens of milliseconds a megabyte. For the best, make siblings beforehand.
    pub fn compress(self, plain: &[u8]) -> io::Result<Vec<u8>> {
        let mut packed = Vec::new();
        match self {
            Self::Brotli => {
                let parameters = brotli::enc::BrotliEncoderParams {
                    quality: 5,
                    size_hint: plain.len(),
                    ..Default::default()
                };
                brotli::BrotliCompress(&mut &plain[..], &mut packed, &parameters)?;
            }
            Self::Zstd => packed = zstd::bulk::compress(plain, 9)?,
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(&mut packed, flate2::Compression::best());
                encoder.write_all(plain)?;
                encoder.finish()?;
            }
        }
        packed.shrink_to_fit();
        Ok(packed)
    }

    /// Returns about how much memory [`compress`](Self::compress) takes, with its input and output.
    pub fn working_bytes(plain_bytes: usize) -> usize {
        (2 << 20) + 3 * plain_bytes
    }

    /// Decodes `packed` as browsers do: the first member of gzip alone, and zstd with a window of 8 MiB.
    pub fn decoder<'a>(self, packed: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Brotli => Box::new(brotli::Decompressor::new(packed, 16 << 10)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(packed)?;
                decoder.window_log_max(23)?;
                Box::new(decoder)
            }
            Self::Gzip => Box::new(flate2::bufread::GzDecoder::new(packed)),
        })
    }
}

/// The codings that a client likes best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Accepted(u8);

impl Accepted {
    const NOT_PLAIN: u8 = 1 << Coding::ALL.len();

    /// Reads the `Accept-Encoding` fields by RFC 9110, 12.5.3.
    #[inline]
    pub fn parse<'a>(values: impl Iterator<Item = &'a [u8]>) -> Self {
        let (mut named, mut plain, mut others) = ([None; Coding::ALL.len()], None, None);
        for (name, weight) in values.flat_map(weighted) {
            let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
            match Coding::ALL.into_iter().find(|coding| is(coding.name())) {
                Some(coding) => named[coding as usize] = Some(weight),
                None if is("x-gzip") => named[Coding::Gzip as usize] = Some(weight),
                None if is("identity") => plain = Some(weight),
                None if is("*") => others = Some(weight),
                None => {}
            }
        }
        let (weights, plain) = (named.map(|weight| weight.or(others).unwrap_or(0)), plain.or(others));
        let best = weights.into_iter().max().unwrap_or(0);
        if best == 0 || plain > Some(best) {
            return Self(0);
        }
        let bits = weights.into_iter().enumerate().map(|(index, weight)| u8::from(weight == best) << index);
        Self(bits.sum::<u8>() | if plain == Some(0) { Self::NOT_PLAIN } else { 0 })
    }

    #[inline]
    pub fn is_plain(self) -> bool {
        self.0 == 0
    }

    pub fn codings(self) -> impl Iterator<Item = Coding> {
        Coding::ALL.into_iter().filter(move |&coding| self.0 & 1 << coding as u8 != 0)
    }

    /// The client wants a coded form even if that is larger.
    pub fn refuses_plain(self) -> bool {
        self.0 & Self::NOT_PLAIN != 0
    }
}

/// The members of an `Accept` or `Accept-Encoding` value, with their weights in thousandths.
pub(super) fn weighted(value: &[u8]) -> impl Iterator<Item = (&[u8], u16)> {
    members(value).map(|member| {
        let mut parts = member.split(|&byte| byte == b';').map(<[u8]>::trim_ascii);
        let name = parts.next().unwrap_or_default();
        let weight = parts.find_map(|part| part.strip_prefix(b"q=").or(part.strip_prefix(b"Q=")));
        let number = |text| str::from_utf8(text).ok()?.parse::<f32>().ok();
        (name, weight.map_or(1000, |text| (number(text).unwrap_or(0.0).min(1.0) * 1000.0).round() as u16))
    })
}

#[cfg(test)]
mod tests {
    use super::Coding::*;
    use super::*;

    #[test]
    fn weights_and_wildcards_follow_the_rfc() {
        let cases: [(&str, &[Coding], bool); 10] = [
            ("", &[], false),
            ("gzip, deflate, br, zstd", &[Brotli, Zstd, Gzip], false),
            ("GZIP", &[Gzip], false),
            ("br;q=0.5, gzip ; Q=0.8", &[Gzip], false),
            ("gzip;q=0", &[], false),
            ("*, br;q=0", &[Zstd, Gzip], false),
            ("identity, gzip;q=0.5", &[], false),
            ("gzip, identity;q=0", &[Gzip], true),
            ("br, *;q=0", &[Brotli], true),
            ("gzip;q=soon, brotli", &[], false),
        ];
        for (value, codings, refuses_plain) in cases {
            let accepted = Accepted::parse([value.as_bytes()].into_iter());
            assert_eq!(
                (&accepted.codings().collect::<Vec<_>>()[..], accepted.refuses_plain()),
                (codings, refuses_plain),
                "{value}"
            );
        }
    }
}
