//! Checks an upload against its `Content-Digest` (RFC 9530), in the head or in the trailers.

use base64::Engine;
use sha2::{Digest, Sha256, Sha512};

use super::refusal::Refusal;
use crate::http::{Headers, Request, StatusCode, members};

const FIELD: &str = "Content-Digest";
const ALGORITHMS: [&str; 2] = ["sha-256", "sha-512"];

const UNREADABLE: Refusal =
    Refusal::Client(StatusCode::BAD_REQUEST, "Content-Digest needs sha-256=:BASE64: or sha-512=:BASE64:");

/// An index into `ALGORITHMS`, and what the client says that it gives.
type Claim = (usize, Vec<u8>);

pub(super) struct Checksum {
    claims: Vec<Claim>,
    /// More are to come in the trailers.
    announced: bool,
    sha256: Option<Box<Sha256>>,
    sha512: Option<Box<Sha512>>,
}

/// A field with nothing that can be checked is refused, since its sender counts on a check.
fn claims<'a>(values: impl Iterator<Item = &'a [u8]>) -> Result<Vec<Claim>, Refusal> {
    let (mut claims, mut any) = (Vec::new(), false);
    for member in values.inspect(|_| any = true).flat_map(members) {
        let (name, value) = member.split_at(memchr::memchr(b'=', member).ok_or(UNREADABLE)?);
        if let Some(index) = ALGORITHMS.iter().position(|known| name.eq_ignore_ascii_case(known.as_bytes())) {
            let text = value.strip_prefix(b"=:").and_then(|rest| Some(&rest[..memchr::memchr(b':', rest)?]));
            let digest = text.and_then(|text| base64::prelude::BASE64_STANDARD.decode(text).ok());
            claims.push((index, digest.ok_or(UNREADABLE)?));
        }
    }
    if any && claims.is_empty() { Err(UNREADABLE) } else { Ok(claims) }
}

impl Checksum {
    pub fn new(request: &Request<'_>) -> Result<Self, Refusal> {
        let claims = claims(request.values(FIELD))?;
        let announced = request
            .values("Trailer")
            .flat_map(members)
            .any(|name| name.eq_ignore_ascii_case(FIELD.as_bytes()));
        let is_wanted = |index| announced || claims.iter().any(|claim| claim.0 == index);
        let sha256 = is_wanted(0).then(Box::default);
        let sha512 = is_wanted(1).then(Box::default);
        Ok(Self { claims, announced, sha256, sha512 })
    }

    pub fn update(&mut self, bytes: &[u8]) {
        if let Some(hasher) = &mut self.sha256 {
            hasher.update(bytes);
        }
        if let Some(hasher) = &mut self.sha512 {
            hasher.update(bytes);
        }
    }

    pub fn verify(&mut self, trailers: &Headers) -> Result<(), Refusal> {
        let late =
            claims(trailers.iter().filter(|field| field.0.eq_ignore_ascii_case(FIELD)).map(|field| field.1))?;
        if self.announced && late.is_empty() {
            return Err(Refusal::Client(
                StatusCode::BAD_REQUEST,
                "the Content-Digest that Trailer announced did not come",
            ));
        }
        let digests = [
            self.sha256.take().map(|hasher| hasher.finalize().to_vec()),
            self.sha512.take().map(|hasher| hasher.finalize().to_vec()),
        ];
        self.claims.iter().chain(&late).try_for_each(|(index, claimed)| match &digests[*index] {
            Some(digest) if digest == claimed => Ok(()),
            Some(_) => {
                Err(Refusal::Client(StatusCode::BAD_REQUEST, "the body does not match its Content-Digest"))
            }
            None => Err(Refusal::Client(
                StatusCode::BAD_REQUEST,
                "a Content-Digest trailer must be named in Trailer",
            )),
        })
    }
}
