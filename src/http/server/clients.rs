//! Limits for each client, kept across all the loops of a process without a lock.
//!
//! No client is stored. Each has two cells of a fixed table, chosen by a secret hash, and is judged by the
//! one that shows less. So memory is bounded however many clients come, and a client is held to account
//! for others only if it shares both of its cells with them.

use std::hash::BuildHasher;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::connection_info::ConnectionInfo;
use super::forwarded::Trusted;
use super::request::Request;
use crate::reactor::Loop;

const CELLS_PER_ROW: usize = 1 << 17;
/// Connections past a client's limit that may wait to be told so. Further ones are just closed.
const MAX_STANDING: u32 = 64;

/// So many requests in a period. A client that has been quiet may make them all at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// How many.
    pub requests: NonZeroU32,
    /// In what time.
    pub period: Duration,
}

/// What one client may do, past which it gets 429. Give a clone to the [`Server`](super::Server) of each loop.
///
/// A client is an IPv4 address or an IPv6 /64. A trusted proxy's connections are not limited, and its
/// requests count against the clients that it names.
#[derive(Clone)]
pub struct ClientLimits {
    connections: Option<(NonZeroU32, Arc<Table>)>,
    /// A cell has the time at which its client will have its whole allowance again.
    rate: Option<(Rate, Arc<Table>)>,
    origin: Instant,
}

struct Table {
    cells: Box<[AtomicU64]>,
    hasher: std::hash::RandomState,
}

impl Table {
    fn new() -> Arc<Self> {
        let cells = (0..2 * CELLS_PER_ROW).map(|_| AtomicU64::new(0)).collect();
        Arc::new(Self { cells, hasher: Default::default() })
    }

    fn cells(&self, client: IpAddr) -> [&AtomicU64; 2] {
        let hash = match client {
            IpAddr::V4(address) => self.hasher.hash_one(address),
            IpAddr::V6(address) => self.hasher.hash_one(address.to_bits() >> 64),
        };
        [0, 1].map(|row| &self.cells[row * CELLS_PER_ROW + (hash >> (32 * row)) as usize % CELLS_PER_ROW])
    }
}

/// How a connection counts. A cell has those that are seated in its lower half, and the standing in its upper.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Seated = 0,
    Standing = 32,
}

/// Counts one connection while it lives.
struct Count(Arc<Table>, IpAddr, Place);

impl Count {
    fn take(table: &Arc<Table>, client: IpAddr, place: Place, limit: u32) -> Option<Box<Self>> {
        let [first, second] =
            table.cells(client).map(|cell| (cell.fetch_add(1 << place as u8, Relaxed) >> place as u8) as u32);
        let count = Box::new(Self(Arc::clone(table), client, place));
        (first.min(second) < limit).then_some(count)
    }
}

impl Drop for Count {
    fn drop(&mut self) {
        self.0.cells(self.1).iter().for_each(|cell| _ = cell.fetch_sub(1 << self.2 as u8, Relaxed));
    }
}

pub(super) enum Refusal {
    Connections,
    /// With the time until the next request is allowed.
    Rate(Duration),
}

impl ClientLimits {
    /// Limits the connections that a client has open, the rate of its requests, or both.
    pub fn new(connections: Option<NonZeroU32>, rate: Option<Rate>) -> Self {
        Self {
            connections: connections.map(|limit| (limit, Table::new())),
            rate: rate.map(|rate| (rate, Table::new())),
            origin: Instant::now(),
        }
    }

    /// Counts a connection against its client, and seats it if it can. `None` if it cannot even stand.
    pub(super) fn place(&self, connection: &dyn ConnectionInfo, trusted: &Trusted) -> Option<Place> {
        let mut place = Some(Place::Seated);
        let Some((limit, table)) = &self.connections else { return place };
        connection.with_peer(&mut |peer, held| {
            let had = held.as_ref().and_then(|held| held.downcast_ref::<Count>()).map(|count| count.2);
            let client = peer.ip().filter(|&ip| had != Some(Place::Seated) && !trusted.includes(Some(ip)));
            let Some(client) = client else { return };
            let stand =
                || had.is_none().then(|| Count::take(table, client, Place::Standing, MAX_STANDING))?;
            place = had;
            if let Some(count) = Count::take(table, client, Place::Seated, limit.get()).or_else(stand) {
                place = Some(count.2);
                *held = Some(count);
            }
        });
        place
    }

    pub(super) fn judge(&self, lp: &Loop, request: &Request<'_>) -> Option<Refusal> {
        let trusted = request.parts.listener.trusted.borrow();
        if self.place(&**request.parts.connection?, &trusted) != Some(Place::Seated) {
            return Some(Refusal::Connections);
        }
        let (rate, table) = self.rate.as_ref()?;
        let (now, period) = ((lp.now() - self.origin).as_nanos() as u64, rate.period.as_nanos() as u64);
        let (mut cells, cost) = (table.cells(request.client_ip()?), period / u64::from(rate.requests.get()));
        cells.sort_by_key(|cell| cell.load(Relaxed));
        let after = |restored: u64| restored.max(now) + cost;
        match cells[0].try_update(Relaxed, Relaxed, |restored| {
            Some(after(restored)).filter(|&next| next <= now + period)
        }) {
            Ok(restored) => {
                cells[1].fetch_max(after(restored), Relaxed);
                None
            }
            Err(restored) => Some(Refusal::Rate(Duration::from_nanos(after(restored) - now - period))),
        }
    }
}
