//! Checks an upload against its `Content-Digest` (RFC 9530), in the head or in the trailers.

use aws_lc_rs::digest::{Algorithm, Context, SHA256, SHA512};
use base64::Engine;

use super::Refusal;
use crate::http::{Headers, Request, StatusCode};
use crate::proto::list;

const FIELD: &str = "Content-Digest";
static ALGORITHMS: [(&str, &Algorithm); 2] = [("sha-256", &SHA256), ("sha-512", &SHA512)];

const UNREADABLE: Refusal =
    Refusal::Client(StatusCode::BAD_REQUEST, "Content-Digest needs sha-256=:BASE64: or sha-512=:BASE64:");

/// An index into `ALGORITHMS`, and what the client says that it gives.
type Claim = (usize, Vec<u8>);

pub(super) struct Checksum {
    claims: Vec<Claim>,
    /// More are to come in the trailers.
    announced: bool,
    running: [Option<Box<Context>>; ALGORITHMS.len()],
}

/// A field with nothing that can be checked is refused, since its sender counts on a check.
fn claims<'a>(values: impl Iterator<Item = &'a [u8]>) -> Result<Vec<Claim>, Refusal> {
    let (mut claims, mut any) = (Vec::new(), false);
    for member in values.inspect(|_| any = true).flat_map(list) {
        let (name, value) = member.split_at(memchr::memchr(b'=', member).ok_or(UNREADABLE)?);
        if let Some(index) = ALGORITHMS.iter().position(|known| name.eq_ignore_ascii_case(known.0.as_bytes()))
        {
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
        let announced =
            request.values("Trailer").flat_map(list).any(|name| name.eq_ignore_ascii_case(FIELD.as_bytes()));
        let running = std::array::from_fn(|index| {
            (announced || claims.iter().any(|claim| claim.0 == index))
                .then(|| Context::new(ALGORITHMS[index].1).into())
        });
        Ok(Self { claims, announced, running })
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.running.iter_mut().flatten().for_each(|context| context.update(bytes));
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
        let digests = self.running.each_mut().map(|context| context.take().map(|context| context.finish()));
        self.claims.iter().chain(&late).try_for_each(|(index, claimed)| match &digests[*index] {
            Some(digest) if digest.as_ref() == claimed => Ok(()),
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
