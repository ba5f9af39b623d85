//! `[limits]`: sizes, counts and times.

use std::num::NonZeroU32;
use std::time::Duration;

use ringloop::http::{self, ClientLimits};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::{Rate, Size, Time};

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Open connections, for the whole process.
    pub connections: u32,
    /// Open connections of one client. By default there is no limit.
    pub client_connections: Option<NonZeroU32>,
    /// Requests of one client, such as "100/s" or "600/min". By default there is no limit.
    pub client_rate: Option<Rate>,
    /// A request's first line.
    pub request_line: Size,
    /// A request's first line and header fields.
    pub head: Size,
    /// The number of header fields in a request.
    pub header_fields: u16,
    /// A request's body.
    pub body: Size,
    /// For the whole head of a request to arrive.
    pub head_timeout: Time,
    /// Between two pieces of a request's body.
    pub body_timeout: Time,
    /// For an answer to begin, as from a slow disk.
    pub response_timeout: Time,
    /// For the client to take more of a response.
    pub send_timeout: Time,
    /// Between two requests on a connection.
    pub idle_timeout: Time,
    /// For the client to close after the last response.
    pub linger_timeout: Time,
    /// On a stop, for how long to go on accepting while /healthz fails, if something is polling it.
    pub stop_notice: Time,
    /// On a stop, for the requests in flight to finish.
    pub stop_timeout: Time,
}

impl Default for Limits {
    fn default() -> Self {
        let http = http::Limits::default();
        Self {
            connections: http.connections as u32,
            client_connections: None,
            client_rate: None,
            request_line: Size(http.request_line_bytes as u64),
            head: Size(http.head_bytes as u64),
            header_fields: http.header_fields as u16,
            body: Size(http.body_bytes),
            head_timeout: Time(http.head_timeout),
            body_timeout: Time(http.body_timeout),
            response_timeout: Time(http.response_timeout),
            send_timeout: Time(http.send_timeout),
            idle_timeout: Time(http.idle_timeout),
            linger_timeout: Time(http.linger_timeout),
            stop_notice: Time(Duration::from_secs(5)),
            stop_timeout: Time(Duration::from_secs(30)),
        }
    }
}

impl Limits {
    pub fn for_server(&self) -> Result<http::Limits, String> {
        let mut http = http::Limits::default();
        let within = |name: &str, value: u64, least: u64, most: u64| match (least..=most).contains(&value) {
            true => Ok(value as usize),
            false => Err(format!("`{name}` must be between {least} and {most}")),
        };
        let time = |name: &str, time: Time| {
            Some(time.0).filter(|time| !time.is_zero()).ok_or(format!("`{name}` cannot be zero"))
        };
        http.connections = within("connections", self.connections.into(), 1, u32::MAX.into())?;
        http.request_line_bytes = within("request_line", self.request_line.0, 64, 16 << 20)?;
        http.head_bytes = within("head", self.head.0, 256, 16 << 20)?;
        http.header_fields = within("header_fields", self.header_fields.into(), 1, u16::MAX.into())?;
        http.body_bytes = self.body.0;
        http.head_timeout = time("head_timeout", self.head_timeout)?;
        http.body_timeout = time("body_timeout", self.body_timeout)?;
        http.response_timeout = time("response_timeout", self.response_timeout)?;
        http.send_timeout = time("send_timeout", self.send_timeout)?;
        http.idle_timeout = time("idle_timeout", self.idle_timeout)?;
        http.linger_timeout = time("linger_timeout", self.linger_timeout)?;
        Ok(http)
    }

    /// The limits for each client. What has been counted stands through a reload that leaves them as they are.
    pub fn for_clients(&self, running: Option<(&Self, &Option<ClientLimits>)>) -> Option<ClientLimits> {
        let of = |limits: &Self| (limits.client_connections, limits.client_rate.map(|rate| rate.0));
        match (of(self), running) {
            ((None, None), _) => None,
            (wanted, Some((limits, counted))) if wanted == of(limits) => counted.clone(),
            ((connections, rate), _) => Some(ClientLimits::new(connections, rate)),
        }
    }
}
