//! A non-blocking connection, with or without TLS.

use std::io::{self, Read, Write};
use std::sync::Arc;

use mio::net::TcpStream;
use mio::{Interest, Poll, Token};
use rustls::crypto::aws_lc_rs;
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use super::{Fault, Job, Protocol};

static ZEROS: [u8; 256 << 10] = [0; 256 << 10];

pub struct Transport {
    socket: TcpStream,
    tls: Option<ClientConnection>,
    pub out: Vec<u8>,
    /// So many zeros are to follow `out`. Not with TLS.
    pub filler: usize,
}

/// `None` if it would have to wait.
fn now<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    result
        .map(Some)
        .or_else(|error| if error.kind() == io::ErrorKind::WouldBlock { Ok(None) } else { Err(error) })
}

impl Transport {
    /// With TLS, every server gets the same cipher and key exchange, and a full handshake.
    pub(super) fn open(job: &Job<'_>, protocol: Protocol) -> Result<Self, Fault> {
        let socket = std::net::TcpStream::connect(("127.0.0.1", job.port))?;
        socket.set_nodelay(true).and(socket.set_nonblocking(true))?;
        let handshake = || {
            let (mut provider, mut roots) = (aws_lc_rs::default_provider(), RootCertStore::empty());
            (provider.cipher_suites, provider.kx_groups) =
                (vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256], vec![aws_lc_rs::kx_group::X25519]);
            roots.add(job.setting.tree.certificate.der().clone())?;
            let builder = ClientConfig::builder_with_provider(provider.into())
                .with_protocol_versions(&[&rustls::version::TLS13])?;
            let mut config = builder.with_root_certificates(roots).with_no_client_auth();
            config.alpn_protocols = vec![if protocol == Protocol::H2 { "h2" } else { "http/1.1" }.into()];
            Ok::<_, Fault>(ClientConnection::new(Arc::new(config), "localhost".try_into()?)?)
        };
        let tls = job.protocol.is_secure().then(handshake).transpose()?;
        Ok(Self { socket: TcpStream::from_std(socket), tls, out: Vec::new(), filler: 0 })
    }

    pub fn register(&mut self, poll: &Poll, token: Token) -> io::Result<()> {
        poll.registry().register(&mut self.socket, token, Interest::READABLE | Interest::WRITABLE)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if let Some(tls) = &mut self.tls {
            tls.writer().write_all(&std::mem::take(&mut self.out))?;
            while tls.wants_write() && now(tls.write_tls(&mut self.socket))?.is_some() {}
        }
        while self.out.len() + self.filler > 0 {
            let pieces = [&self.out[..], &ZEROS[..self.filler.min(ZEROS.len())]].map(io::IoSlice::new);
            let Some(count) = now(self.socket.write_vectored(&pieces))? else { break };
            self.filler -= count - self.out.drain(..count.min(self.out.len())).len();
        }
        Ok(())
    }

    /// Gives `take` all that has come, and says whether the connection is still open.
    pub fn exchange(
        &mut self,
        scratch: &mut [u8],
        mut take: impl FnMut(&[u8], &mut Vec<u8>) -> Result<(), Fault>,
    ) -> Result<bool, Fault> {
        while let Some(count) = now(self.socket.read(scratch))? {
            let mut input = &scratch[..count];
            match &mut self.tls {
                _ if count == 0 => return Ok(false),
                None => take(input, &mut self.out)?,
                Some(tls) => {
                    while !input.is_empty() && tls.read_tls(&mut input)? > 0 {
                        tls.process_new_packets()?;
                        let mut reader = tls.reader();
                        while let Ok(plain @ [_, ..]) = io::BufRead::fill_buf(&mut reader) {
                            let length = plain.len();
                            take(plain, &mut self.out)?;
                            io::BufRead::consume(&mut reader, length);
                        }
                    }
                }
            }
            if count < scratch.len() {
                break;
            }
        }
        Ok(true)
    }
}
