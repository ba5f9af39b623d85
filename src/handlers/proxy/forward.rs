//! A request's way to an upstream.

use std::borrow::Cow;
use std::rc::Rc;
use std::time::Duration;

use super::fields;
use super::forwarding::Account;
use super::gather::{Gathered, gather};
use super::location::{PublicView, UpstreamNames};
use super::logins::{Channel, Logins};
use super::options::Options;
use super::relay::{Relay, whole_if_come};
use crate::http::{
    Body, CleanPath, Client, ClientRequest, Headers, Method, Request, Response, StatusCode, UpstreamGroup,
};
use crate::stream::Reader;
use crate::{Bytes, Loop, Notice};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A request that has passed through ringloop this often is going round in circles.
const MAX_PASSES: usize = 8;

/// One loop's proxy to one set of upstreams. Clones share its connections.
#[derive(Clone)]
pub struct Proxy(Rc<Route>);

struct Route {
    options: Options,
    shared: Channel,
    logins: Logins,
    names: Rc<UpstreamNames>,
}

impl Proxy {
    /// A proxy with no connections yet.
    ///
    /// # Panics
    /// If there are no upstreams.
    pub fn new(options: Options) -> Self {
        let group = UpstreamGroup::new(&options.upstreams, &options.health);
        Self(Rc::new(Route {
            shared: Channel { client: new_client(&options), group },
            logins: Logins::default(),
            names: Rc::new(UpstreamNames::new(&options)),
            options,
        }))
    }

    /// Passes a request on, with its path as it came, and passes the answer back.
    ///
    /// A program that routes by the path should first see that all its
    /// [`readings`](CleanPath::readings) lead here.
    pub fn forward(&self, lp: &mut Loop, request: Request<'_>, mut response: Response) {
        let Route { options, names, .. } = &*self.0;
        if fields::passes(&request) >= MAX_PASSES {
            static CIRCLE: Notice = Notice::new();
            if CIRCLE.is_due() {
                tracing::error!("the upstream {} seems to lead back to this proxy", options.upstreams[0]);
            }
            return response.send_status(lp, StatusCode::LOOP_DETECTED);
        }
        if fields::forwards_left(&request) == Some(0) {
            let is_trace = request.method() == Method::TRACE;
            let status = if is_trace { StatusCode::NOT_IMPLEMENTED } else { StatusCode::NO_CONTENT };
            return response.status(status).send(lp, ());
        }
        let (prefix, target) = split_target(request.target(), options.strip_segments);
        if !prefix.is_empty() && !stands_alone(&target) {
            let cause = "without its prefix, the path leads elsewhere";
            return response.send_error(lp, StatusCode::BAD_REQUEST, cause);
        }
        tracing::debug!("it goes upstream as {target}");

        let is_trusted = request.is_from_trusted_proxy();
        let account = Account::new(&request, is_trusted);
        let mut headers = fields::onward(&request, options.pass_host, is_trusted);
        account.write(&mut headers, request.authority(), &prefix);
        let private = self.0.private_channel(&request);
        if private.is_some() || headers.get("Authorization").is_some() || headers.get("Cookie").is_some() {
            response = response.personal();
        }
        let body = request.take_body();
        let gathers = body.as_ref().is_some_and(|body| self.0.must_gather(&request, body));
        if gathers {
            // We invite the body ourselves, and one with a length has no trailers.
            headers.remove("Expect");
            headers.remove("Trailer");
        }
        let onward = self.0.begin(private.as_ref().unwrap_or(&self.0.shared), &request, &target, headers);
        let view = PublicView {
            prefix: prefix.into(),
            is_secure: account.is_secure,
            shares_name: names.includes(request.authority(), account.is_secure),
        };
        let relay = Relay::new(response, Rc::clone(names), view, request.method() == Method::HEAD);
        match body {
            Some(body) if gathers => self.0.send_gathered(lp, relay, onward, body, request.method()),
            // By then a small body has come too. It can leave with the head, and be sent again.
            Some(body) => lp.defer(move |lp| relay.send(lp, onward.body(whole_if_come(body)))),
            None if request.values("Content-Length").next().is_some() => {
                relay.send(lp, onward.body(Bytes::new()))
            }
            None => relay.send(lp, onward),
        }
    }
}

impl Route {
    fn must_gather(&self, request: &Request<'_>, body: &Reader) -> bool {
        // HTTP/2 may end a GET with an empty frame, and few servers take one that is chunked.
        let streams = || {
            !is_usually_bodiless(request.method())
                && (!self.options.buffer || fields::is_grpc(request) || fields::upgrade(request).is_some())
        };
        body.length().is_none() && !streams()
    }

    fn private_channel(&self, request: &Request<'_>) -> Option<Channel> {
        let open = || Channel { client: new_client(&self.options), group: self.shared.group.sticky() };
        self.logins.channel(request, open)
    }

    /// Returns the upstream's request, less its body.
    fn begin(
        &self,
        channel: &Channel,
        request: &Request<'_>,
        target: &str,
        headers: Headers,
    ) -> ClientRequest {
        let Channel { client, group } = channel;
        let mut onward = client
            .request_to_group(group, request.method().clone(), target)
            .headers(headers)
            .connect_timeout(CONNECT_TIMEOUT.min(self.options.timeout))
            .idle_timeout(self.options.timeout)
            .streams_may_pause();
        // Only a response's `Date` is ours to write, and signatures cover a request's.
        for date in request.values("Date") {
            onward = onward.header("Date", date);
        }
        if fields::accepts_trailers(request) {
            onward = onward.accept_trailers();
        }
        match fields::upgrade(request) {
            Some(protocols) => onward.upgrade(protocols),
            None => onward,
        }
    }

    fn send_gathered(
        &self,
        lp: &mut Loop,
        relay: Rc<Relay>,
        onward: ClientRequest,
        body: Reader,
        method: &Method,
    ) {
        let may_be_absent = matches!(*method, Method::GET | Method::HEAD);
        gather(lp, body, &self.options.spool, move |lp, gathered| match gathered {
            Ok(Gathered { body, trailers }) => {
                let body = if may_be_absent && body.length() == Some(0) { Body::Empty } else { body };
                relay.send(lp, onward.headers(trailers.map_or_default(fields::digests)).body(body));
            }
            Err(refusal) => {
                if let Some(response) = relay.take_response() {
                    refusal.send(lp, response);
                }
            }
        });
    }
}

fn new_client(#[cfg_attr(not(feature = "tls"), expect(unused_variables))] options: &Options) -> Client {
    cfg_select! {
        feature = "tls" => Client::with_tls(options.tls.clone()),
        _ => Client::new(),
    }
}

fn is_usually_bodiless(method: &Method) -> bool {
    matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS | Method::DELETE | Method::TRACE)
}

/// Returns the first `segments` of the path, and a target made of the rest. Doubled slashes before the rest
/// are merged, since either part would otherwise start with what looks like a host.
fn split_target(target: &str, segments: usize) -> (String, Cow<'_, str>) {
    let mut prefix = String::new();
    if segments == 0 {
        return (prefix, target.into());
    }
    let mut rest = target;
    for _ in 0..segments {
        let segment;
        rest = rest.trim_start_matches('/');
        (segment, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        if !segment.is_empty() {
            prefix.extend(["/", segment]);
        }
    }
    let is_tidy = rest.starts_with('/') && !rest.starts_with("//");
    (prefix, if is_tidy { rest.into() } else { format!("/{}", rest.trim_start_matches('/')).into() })
}

/// Whether the rest of a path neither climbs into its prefix nor starts with what looks like a host.
fn stands_alone(target: &str) -> bool {
    !target.starts_with("/\\") && CleanPath::readings(target.split('?').next().unwrap_or_default()).is_ok()
}
