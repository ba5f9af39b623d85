//! The part of a TLS session that computes, and goes off the loop for each step of the handshake.

use std::io::{self, BufRead};
use std::sync::Arc;

use rustls::server::{AcceptedAlert, ClientHello};
use rustls::{Connection, NamedGroup, ServerConfig};

use super::provider::failure;

/// A server's settings, with and without P-384.
///
/// rustls prefers P-384 to the X25519 that clients lead with, at the price of a further round trip. So it
/// is offered only to a client that has nothing else.
#[derive(Clone)]
pub(super) struct ServerConfigs {
    pub usual: Arc<ServerConfig>,
    pub with_p384: Arc<ServerConfig>,
}

impl ServerConfigs {
    fn choose(&self, hello: &ClientHello<'_>) -> Arc<ServerConfig> {
        let is_usual = |group: &NamedGroup| matches!(group, NamedGroup::X25519 | NamedGroup::secp256r1);
        let has_usual = hello.named_groups().unwrap_or_default().iter().any(is_usual);
        Arc::clone(if has_usual { &self.usual } else { &self.with_p384 })
    }
}

pub(in crate::net) struct Engine {
    stage: Stage,
    records: Records,
}

enum Stage {
    AwaitingHello(rustls::server::Acceptor, Arc<ServerConfigs>),
    Refused(AcceptedAlert),
    Running(Connection),
}

impl Engine {
    pub(super) fn server(configs: Arc<ServerConfigs>) -> Box<Self> {
        Box::new(Self {
            stage: Stage::AwaitingHello(Default::default(), configs),
            records: Records::default(),
        })
    }

    pub(super) fn running(connection: impl Into<Connection>) -> Box<Self> {
        Box::new(Self { stage: Stage::running(connection.into()), records: Records::default() })
    }

    /// Returns the connection, once there is one.
    pub(super) fn connection(&self) -> Option<&Connection> {
        if let Stage::Running(connection) = &self.stage { Some(connection) } else { None }
    }

    /// Returns the connection, once its handshake is done.
    pub(super) fn established(&mut self) -> Option<&mut Connection> {
        match &mut self.stage {
            Stage::Running(connection) if !connection.is_handshaking() => Some(connection),
            _ => None,
        }
    }

    pub(super) fn is_within_record(&self) -> bool {
        self.records.header_seen > 0
    }

    /// Adds what `input` holds to `plain`, and returns whether the peer has closed.
    pub(super) fn open(&mut self, mut input: &[u8], plain: &mut Vec<u8>) -> io::Result<bool> {
        self.records.pass(input);
        self.read_hello(&mut input)?;
        let Stage::Running(connection) = &mut self.stage else { return Ok(false) };
        loop {
            // To rustls, an empty read is the end of the input.
            let count =
                if input.is_empty() { 0 } else { connection.read_tls(&mut input).map_err(failure)? };
            let state = connection.process_new_packets().map_err(failure)?;
            let mut reader = connection.reader();
            while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
                plain.extend_from_slice(chunk);
                let length = chunk.len();
                reader.consume(length);
            }
            if input.is_empty() || count == 0 || state.peer_has_closed() {
                return Ok(state.peer_has_closed());
            }
        }
    }

    fn read_hello(&mut self, input: &mut &[u8]) -> io::Result<()> {
        while !input.is_empty()
            && let Stage::AwaitingHello(acceptor, configs) = &mut self.stage
        {
            acceptor.read_tls(input).map_err(failure)?;
            let Some(hello) = acceptor.accept().transpose() else { continue };
            let connection = hello.and_then(|hello| {
                let config = configs.choose(&hello.client_hello());
                hello.into_connection(config)
            });
            match connection {
                Ok(connection) => self.stage = Stage::running(connection.into()),
                Err((error, alert)) => {
                    self.stage = Stage::Refused(alert);
                    return Err(failure(error));
                }
            }
        }
        Ok(())
    }

    pub(super) fn has_output(&self) -> bool {
        match &self.stage {
            Stage::AwaitingHello(..) => false,
            Stage::Refused(_) => true,
            Stage::Running(connection) => connection.wants_write(),
        }
    }

    /// Moves all that is ready for the wire to `out`.
    pub(super) fn take_output(&mut self, out: &mut Vec<u8>) {
        match &mut self.stage {
            Stage::AwaitingHello(..) => {}
            Stage::Refused(alert) => alert.write_all(out).expect("a vector takes it all"),
            Stage::Running(connection) => {
                while connection.wants_write() {
                    connection.write_tls(out).expect("a vector takes it all");
                }
            }
        }
    }
}

impl Stage {
    fn running(mut connection: Connection) -> Self {
        connection.set_buffer_limit(None);
        Self::Running(connection)
    }
}

/// The place of the input in its current record, which rustls does not tell.
#[derive(Default)]
struct Records {
    header_seen: u8,
    /// What is left of the record's body, once its header has been seen.
    remaining: u16,
}

impl Records {
    /// A header ends in two bytes of length.
    const HEADER_BYTES: u8 = 5;

    fn pass(&mut self, mut input: &[u8]) {
        while let Some((&first, rest)) = input.split_first() {
            if self.header_seen < Self::HEADER_BYTES {
                self.header_seen += 1;
                self.remaining = (self.remaining << 8) | u16::from(first);
                input = rest;
            } else {
                let count = input.len().min(self.remaining.into());
                self.remaining -= count as u16;
                input = &input[count..];
            }
            if self.header_seen == Self::HEADER_BYTES && self.remaining == 0 {
                self.header_seen = 0;
            }
        }
    }
}
