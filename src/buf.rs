//! Bytes on their way to and from a socket.

use bytes::Bytes;

/// Copying this much costs less than one more piece in a gathered send.
const COPY_UP_TO_BYTES: usize = 4 << 10;

/// Output in order: small writes are copied together, and large ones are referred to.
#[derive(Default)]
pub(crate) struct SendQueue {
    copied: Vec<u8>,
    /// Each goes in at that offset of `copied`.
    shared: Vec<(usize, Bytes)>,
    shared_bytes: usize,
    sent_bytes: usize,
}

impl SendQueue {
    /// The end of the queue, for appending to.
    #[inline]
    pub fn tail(&mut self) -> &mut Vec<u8> {
        &mut self.copied
    }

    #[inline]
    pub fn push(&mut self, bytes: &Bytes) {
        if bytes.len() <= COPY_UP_TO_BYTES {
            self.copied.extend_from_slice(bytes);
        } else {
            self.shared_bytes += bytes.len();
            self.shared.push((self.copied.len(), bytes.clone()));
        }
    }

    /// Bytes still to send.
    #[inline]
    pub fn len(&self) -> usize {
        self.copied.len() + self.shared_bytes - self.sent_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn advance(&mut self, count: usize) {
        assert!(count <= self.len());
        self.sent_bytes += count;
    }

    /// What is still to send, if it is in one piece.
    #[inline]
    pub fn contiguous(&self) -> Option<&[u8]> {
        self.shared.is_empty().then(|| &self.copied[self.sent_bytes..])
    }

    /// What is still to send.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        let last = &self.copied[self.shared.last().map_or(0, |(offset, _)| *offset)..];
        let pairs = self.shared.iter().flat_map(move |(offset, shared)| {
            [&self.copied[std::mem::replace(&mut start, *offset)..*offset], &shared[..]]
        });
        let mut skip = self.sent_bytes;
        pairs.chain([last]).filter_map(move |piece| {
            let skipped = skip.min(piece.len());
            skip -= skipped;
            Some(&piece[skipped..]).filter(|rest| !rest.is_empty())
        })
    }

    /// Empties the queue and keeps its memory.
    pub fn clear(&mut self) {
        self.copied.clear();
        self.shared.clear();
        (self.shared_bytes, self.sent_bytes) = (0, 0);
    }

    pub fn capacity(&self) -> usize {
        self.copied.capacity()
    }
}

/// Received bytes: borrowed for one call, or part of a buffer that can be kept without a copy.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub bytes: &'a [u8],
    owner: Option<&'a Bytes>,
}

impl<'a> Input<'a> {
    pub fn borrowed(bytes: &'a [u8]) -> Self {
        Self { bytes, owner: None }
    }

    pub fn shared(owner: &'a Bytes) -> Self {
        Self { bytes: owner, owner: Some(owner) }
    }

    /// Makes `part` of the input last. A small part is copied, so that it cannot pin a large buffer.
    pub fn keep(&self, part: &[u8]) -> Bytes {
        match self.owner {
            Some(owner) if part.len() >= owner.len() / 2 => owner.slice_ref(part),
            _ => Bytes::copy_from_slice(part),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_resume_at_any_byte() {
        let (mut queue, mut whole) = (SendQueue::default(), Vec::new());
        for (fill, size) in [5000, 3, 0, 4097, 6000, 10].into_iter().enumerate() {
            let bytes = Bytes::from(vec![fill as u8; size]);
            queue.push(&bytes);
            whole.extend(bytes);
        }
        for sent in 0..whole.len() {
            assert_eq!(queue.pieces().collect::<Vec<_>>().concat(), whole[sent..]);
            queue.advance(1);
        }
        assert!(queue.is_empty());
    }
}
