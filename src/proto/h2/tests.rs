use bytes::Bytes;
use proptest::prelude::*;

use super::frame::{self, flag, kind};
use super::session::{CONNECTION_WINDOW, STREAM_WINDOW};
use super::*;
use crate::buf::SendQueue;
use crate::proto::h1::HeadLimits;

/// `GET http://a/`.
const GET: &[u8] = b"\x82\x86\x84\x01\x01a";

struct Peer {
    framer: Framer,
    session: Session,
    out: SendQueue,
    events: Vec<String>,
}

fn encoded(kind: u8, flags: u8, stream: StreamId, payload: &[u8]) -> Vec<u8> {
    [&frame::head(kind, flags, stream, payload.len())[..], payload].concat()
}

fn opening() -> Vec<u8> {
    [PREFACE, &encoded(kind::SETTINGS, 0, 0, &[])].concat()
}

impl Peer {
    fn new() -> Self {
        let mut out = SendQueue::default();
        let session = Session::new(out.tail(), HeadLimits { line_bytes: 100, head_bytes: 1000, fields: 10 });
        Self { framer: Framer::default(), session, out, events: Vec::new() }
    }

    fn take(&mut self, mut input: &[u8]) -> Result<(), Fatal> {
        let mut fields = hpack::Fields::default();
        while let Some(frame) = self.framer.next(&mut input)? {
            self.events.push(format!("{:?}", self.session.receive(frame, &mut fields, self.out.tail())?));
        }
        Ok(())
    }

    /// What it has sent since the last call: each frame's type, stream and payload.
    fn sent(&mut self) -> Vec<(u8, StreamId, Vec<u8>)> {
        let bytes = [PREFACE, &self.out.pieces().collect::<Vec<_>>().concat()].concat();
        let (mut framer, mut rest) = (Framer::default(), &bytes[..]);
        self.out.clear();
        std::iter::from_fn(|| {
            framer.next(&mut rest).unwrap().map(|frame| (frame.kind, frame.stream, frame.payload.to_vec()))
        })
        .collect()
    }
}

fn any_frame() -> impl Strategy<Value = Vec<u8>> {
    let stream = || prop::sample::select(vec![1, 3, 5]);
    let bytes = || prop::collection::vec(any::<u8>(), 0..12);
    prop_oneof![
        4 => (stream(), 0..2u8).prop_map(|(id, ends)| encoded(kind::HEADERS, flag::END_HEADERS | ends, id, GET)),
        2 => stream().prop_map(|id| [encoded(kind::HEADERS, 0, id, &GET[..4]), encoded(kind::CONTINUATION, 4, id, &GET[4..])].concat()),
        4 => (0..2u8, bytes()).prop_map(|(ends, data)| encoded(kind::DATA, ends, 1, &data)),
        2 => any::<[u8; 8]>().prop_map(|payload| encoded(kind::PING, 0, 0, &payload)),
        1 => (0..11u8, any::<u8>(), 0..4u32, bytes()).prop_map(|(kind, flags, id, payload)| encoded(kind, flags, id, &payload)),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn every_cut_gives_the_same_events_and_answers(frames in prop::collection::vec(any_frame(), 1..8)) {
        let input = [opening(), encoded(kind::HEADERS, flag::END_HEADERS, 1, GET), frames.concat()].concat();
        let run = |pieces: Vec<&[u8]>| {
            let mut peer = Peer::new();
            (pieces.into_iter().try_for_each(|piece| peer.take(piece)), peer.sent(), peer.events)
        };
        let whole = run(vec![&input]);
        for cut in 1..input.len() {
            prop_assert_eq!(&run(vec![&input[..cut], &input[cut..]]), &whole);
        }
        prop_assert_eq!(&run(input.chunks(1).collect()), &whole);
    }

    /// The peer's own books are the model: we send exactly what they allow, and never more.
    #[test]
    fn what_is_sent_follows_the_windows(steps in prop::collection::vec((0..3u8, 0..3usize, 1..40_000u32), 1..60)) {
        let (mut peer, ids, mut windows, mut initial) = (Peer::new(), [0, 1, 3], [65_535i64; 3], 65_535);
        peer.take(&[opening(), encoded(kind::HEADERS, 5, 1, GET), encoded(kind::HEADERS, 5, 3, GET)].concat()).unwrap();
        for (action, which, amount) in steps {
            if action == 0 {
                peer.take(&encoded(kind::WINDOW_UPDATE, 0, ids[which], &amount.to_be_bytes())).unwrap();
                windows[which] += i64::from(amount);
            } else if which == 0 {
                peer.take(&encoded(kind::SETTINGS, 0, 0, &[&[0, 4][..], &amount.to_be_bytes()].concat())).unwrap();
                let change = i64::from(amount) - std::mem::replace(&mut initial, amount.into());
                windows[1..].iter_mut().for_each(|window| *window += change);
            } else {
                let mut data = Bytes::from(vec![0; amount as usize]);
                while let count @ 1.. = data.len().min(peer.session.send_window(ids[which])).min(frame::MAX_PAYLOAD_BYTES) {
                    peer.session.send_data(&mut peer.out, ids[which], &data.split_to(count), false);
                }
                let sent = peer.sent().iter().filter(|frame| frame.0 == kind::DATA).map(|frame| frame.2.len() as i64).sum::<i64>();
                prop_assert_eq!(sent, windows[0].min(windows[which]).clamp(0, amount.into()));
                (windows[0], windows[which]) = (windows[0] - sent, windows[which] - sent);
            }
        }
    }

    /// A peer that keeps to its windows is never faulted or starved, and never granted more than we hold.
    #[test]
    fn what_is_received_is_given_back(steps in prop::collection::vec((1..16_000u32, 0..200u8, prop::bool::weighted(0.1)), 1..150)) {
        let (mut peer, mut windows, mut unread) = (Peer::new(), [65_535, STREAM_WINDOW], 0);
        peer.take(&[opening(), encoded(kind::HEADERS, flag::END_HEADERS, 1, GET)].concat()).unwrap();
        for (length, padding, reads) in steps {
            let payload = [vec![padding], vec![0; length as usize + usize::from(padding)]].concat();
            let released = if reads { std::mem::take(&mut unread) } else { 0 };
            peer.session.credit(peer.out.tail(), 1, released);
            for (kind, id, payload) in peer.sent().into_iter().filter(|frame| frame.0 != kind::SETTINGS) {
                prop_assert_eq!(kind, kind::WINDOW_UPDATE);
                windows[id as usize] += u32::from_be_bytes(payload.try_into().unwrap());
            }
            prop_assert!(windows[0] <= CONNECTION_WINDOW && windows[0] > CONNECTION_WINDOW / 2 && windows[1] + unread <= STREAM_WINDOW);
            prop_assert!(windows[1] + unread > STREAM_WINDOW / 2);
            if payload.len() as u32 <= windows[1] {
                peer.take(&encoded(kind::DATA, flag::PADDED, 1, &payload)).unwrap();
                (windows, unread) = (windows.map(|window| window - payload.len() as u32), unread + length);
            }
        }
    }
}
