//! The floor: a responder on the bare ring that parses nothing, and so costs only the kernel's TCP path.
//!
//! It answers each empty line with the same reply. A connection that asks for an upgrade is echoed instead.
//! Nothing that the kernel is given is ever freed or moved.

#![allow(unsafe_code)]

use std::net::TcpListener;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::types::{BufRingEntry, Fd};
use io_uring::{IoUring, cqueue, opcode, squeue};
use memchr::memmem;
use nix::libc;
use nix::sys::socket::{self, sockopt};

const BUFFERS: usize = 2048;
const BUFFER_BYTES: usize = 2048;
/// Replies that can leave in one send.
const MAX_BATCH: usize = 16;
const SWITCH: &[u8] = b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n";
const ACCEPTED: u64 = 1 << 32;
const RECEIVED: u64 = 2 << 32;

#[repr(align(65536))]
struct Entries([[u64; 2]; BUFFERS]);

struct Floor {
    ring: IoUring,
    entries: *mut BufRingEntry,
    buffers: *mut u8,
    tail: u16,
}

pub fn floor(port: u16, size: usize, workers: usize) {
    let reply = [format!("HTTP/1.1 200 OK\r\nContent-Length: {size}\r\n\r\n").into_bytes(), vec![b'x'; size]]
        .concat();
    let replies = &*reply.repeat(MAX_BATCH).leak();
    std::thread::scope(|scope| {
        (0..workers).for_each(|_| _ = scope.spawn(|| Floor::new().serve(&listen(port), replies)))
    });
}

fn listen(port: u16) -> TcpListener {
    let listener = socket::socket(
        socket::AddressFamily::Inet,
        socket::SockType::Stream,
        socket::SockFlag::empty(),
        None,
    )
    .unwrap();
    socket::setsockopt(&listener, sockopt::ReusePort, &true).unwrap();
    socket::setsockopt(&listener, sockopt::TcpNoDelay, &true).unwrap();
    socket::bind(listener.as_raw_fd(), &socket::SockaddrIn::new(127, 0, 0, 1, port)).unwrap();
    socket::listen(&listener, socket::Backlog::MAXCONN).unwrap();
    listener.into()
}

impl Floor {
    fn new() -> Self {
        let ring = IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(4096).unwrap();
        let entries = Box::leak(Box::new(Entries([[0; 2]; BUFFERS]))).0.as_mut_ptr().cast::<BufRingEntry>();
        // SAFETY: the entries are page-aligned, zeroed and leaked.
        unsafe { ring.submitter().register_buf_ring_with_flags(entries as u64, BUFFERS as u16, 0, 0) }
            .unwrap();
        let mut this =
            Self { ring, entries, buffers: vec![0; BUFFERS * BUFFER_BYTES].leak().as_mut_ptr(), tail: 0 };
        (0..BUFFERS as u16).for_each(|id| this.provide(id));
        this
    }

    fn provide(&mut self, id: u16) {
        // SAFETY: the index is within the entries, and the kernel reads none past the tail, which is an aligned `u16`.
        unsafe {
            let entry = &mut *self.entries.add(usize::from(self.tail) % BUFFERS);
            entry.set_addr(self.buffers.add(usize::from(id) * BUFFER_BYTES) as u64);
            entry.set_len(BUFFER_BYTES as u32);
            entry.set_bid(id);
            self.tail = self.tail.wrapping_add(1);
            AtomicU16::from_ptr(BufRingEntry::tail(self.entries).cast_mut())
                .store(self.tail, Ordering::Release);
        }
    }

    fn push(&mut self, entry: squeue::Entry) {
        // SAFETY: every entry points only at leaked memory.
        unsafe { self.ring.submission().push(&entry) }
            .expect("a turn starts fewer operations than the ring holds");
    }

    fn receive(&mut self, fd: RawFd) {
        self.push(opcode::RecvMulti::new(Fd(fd), 0).build().user_data(RECEIVED | fd as u64));
    }

    fn serve(mut self, listener: &TcpListener, replies: &'static [u8]) {
        let (mut echoes, mut completions) = (vec![false; 1 << 20], Vec::new());
        let (ends, upgrade) = (memmem::Finder::new(b"\r\n\r\n"), memmem::Finder::new(b"websocket"));
        self.push(opcode::AcceptMulti::new(Fd(listener.as_raw_fd())).build().user_data(ACCEPTED));
        loop {
            let _interrupted = self.ring.submit_and_wait(1);
            completions.extend(self.ring.completion());
            for completion in completions.drain(..) {
                let (fd, result) = (completion.user_data() as u32 as RawFd, completion.result());
                match (completion.user_data() >> 32 << 32, cqueue::buffer_select(completion.flags())) {
                    (ACCEPTED, _) if result >= 0 => {
                        echoes[result as usize] = false;
                        self.receive(result);
                    }
                    (RECEIVED, Some(id)) if result > 0 => {
                        // SAFETY: the kernel has written these bytes. It comes back to the buffer only after all the
                        // others, and the load keeps fewer messages than that in flight.
                        let input = unsafe {
                            std::slice::from_raw_parts(
                                self.buffers.add(usize::from(id) * BUFFER_BYTES),
                                result as usize,
                            )
                        };
                        let output = match &mut echoes[fd as usize] {
                            true => input,
                            echoes if upgrade.find(input).is_some() => {
                                *echoes = true;
                                SWITCH
                            }
                            false => &replies[..replies.len() / MAX_BATCH * ends.find_iter(input).count()],
                        };
                        let send = opcode::Send::new(Fd(fd), output.as_ptr(), output.len() as u32)
                            .flags(libc::MSG_WAITALL | libc::MSG_NOSIGNAL);
                        self.push(send.build().flags(squeue::Flags::SKIP_SUCCESS));
                        self.provide(id);
                        if !cqueue::more(completion.flags()) {
                            self.receive(fd);
                        }
                    }
                    (RECEIVED, _) => {
                        self.push(opcode::Close::new(Fd(fd)).build().flags(squeue::Flags::SKIP_SUCCESS))
                    }
                    _ => {}
                }
            }
        }
    }
}
