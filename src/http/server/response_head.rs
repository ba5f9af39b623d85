//! The head of a response, on its way from a handler to a protocol's encoder.

use http::StatusCode;

use crate::proto::headers::{Headers, NameSet};

pub(super) struct ResponseHead<'a> {
    pub status: StatusCode,
    /// `None` for the status's usual one.
    pub reason: Option<&'a [u8]>,
    /// Fields that many responses have, and that are encoded once.
    pub shared: [&'a Headers; 2],
    pub own: &'a Headers,
    /// Of the body, or of the one that a HEAD request is not sent.
    pub length: Option<u64>,
    /// The answer may depend on who asked.
    pub is_personal: bool,
}

/// A protocol's encoder of header fields.
pub(super) trait FieldWriter {
    /// Writes fields that will be written again, and so are worth keeping in encoded form.
    fn shared(&mut self, fields: &Headers);

    fn once(&mut self, fields: &Headers);

    fn field(&mut self, name: &str, value: &[u8]);
}

impl<'a> ResponseHead<'a> {
    fn lists(&self) -> [&'a Headers; 3] {
        [self.shared[0], self.own, self.shared[1]]
    }

    pub fn names(&self) -> NameSet {
        self.lists().into_iter().fold(NameSet::default(), |names, list| names.union(list.names()))
    }

    pub fn fields(&self) -> impl Iterator<Item = (&'a str, &'a [u8])> {
        self.lists().into_iter().flat_map(Headers::iter)
    }

    pub fn values(&self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.lists().into_iter().flat_map(move |list| list.values(name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.values(name).next().is_some()
    }

    /// Writes the fields as the handler gave them.
    #[inline]
    pub fn write_fields(&self, writer: &mut impl FieldWriter) {
        writer.shared(self.shared[0]);
        writer.once(self.own);
        writer.shared(self.shared[1]);
    }
}
