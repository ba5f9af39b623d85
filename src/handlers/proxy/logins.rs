//! Private upstream connections for clients that log in with NTLM or Negotiate.
//!
//! Those schemes log in the connection and not the request, so whoever used it next would be that user.

use std::any::Any;
use std::cell::RefCell;
use std::net::IpAddr;
use std::rc::Weak;

use foldhash::HashMap;

use crate::http::{Client, Request, UpstreamGroup};

/// Past this, a login holds for one request.
const MAX_LOGINS: usize = 4096;

/// A pool of connections, and the upstreams that it reaches.
#[derive(Clone)]
pub(super) struct Channel {
    pub client: Client,
    pub group: UpstreamGroup,
}

/// The private channels, by the address in memory of their client's connection, and by that client's address.
#[derive(Default)]
pub(super) struct Logins(RefCell<HashMap<(usize, Option<IpAddr>), Login>>);

struct Login {
    /// Holding this keeps its address from being given to another connection.
    connection: Weak<dyn Any>,
    channel: Channel,
}

impl Logins {
    /// Returns the private channel that `request` must use, if any. `open` makes a new one.
    pub fn channel(&self, request: &Request<'_>, open: impl FnOnce() -> Channel) -> Option<Channel> {
        let logs_in = request.values("Authorization").any(logs_in_connection);
        let mut logins = self.0.borrow_mut();
        // A proxy in front may send strangers' requests over one connection, so each must log in for itself.
        if !logs_in && (logins.is_empty() || request.is_from_trusted_proxy()) {
            return None;
        }
        let connection = request.connection();
        if connection.strong_count() == 0 {
            return logs_in.then(open);
        }
        let key = (connection.as_ptr().addr(), request.client_ip());
        if let Some(login) = logins.get(&key) {
            return Some(login.channel.clone());
        }
        let channel = logs_in.then(open)?;
        if logins.len() >= logins.capacity().min(MAX_LOGINS) {
            logins.retain(|_, login| login.connection.strong_count() > 0);
        }
        if logins.len() < MAX_LOGINS {
            logins.insert(key, Login { connection, channel: channel.clone() });
        }
        Some(channel)
    }
}

fn logs_in_connection(credentials: &[u8]) -> bool {
    let has_scheme = |scheme: &&str| {
        credentials.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme.as_bytes()))
    };
    ["NTLM", "Nego", "Kerberos"].iter().any(has_scheme)
}
