//! An answer's way back to the client.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use super::fields;
use super::location::{PublicView, UpstreamNames};
use crate::http::{Body, ClientRequest, ClientResponse, Headers, Reply, Response, StatusCode, decimal};
use crate::stream::Reader;
use crate::{Loop, is_shortage};

/// One request, while it waits for the head of an answer.
pub(super) struct Relay {
    response: RefCell<Option<Response>>,
    names: Rc<UpstreamNames>,
    view: PublicView,
    head_only: bool,
}

/// Returns a body as bytes if all of it has come, so that it can leave together with its head.
pub(super) fn whole_if_come(body: Reader) -> Body {
    body.take_whole().map_or(Body::Stream(body), Body::Bytes)
}

impl Relay {
    pub fn new(response: Response, names: Rc<UpstreamNames>, view: PublicView, head_only: bool) -> Rc<Self> {
        Rc::new(Self { response: RefCell::new(Some(response)), names, view, head_only })
    }

    pub fn take_response(&self) -> Option<Response> {
        self.response.take()
    }

    pub fn send(self: Rc<Self>, lp: &mut Loop, onward: ClientRequest) {
        let on_interim = Rc::clone(&self);
        let on_answer = Rc::clone(&self);
        let call = onward
            .on_interim(move |lp, status, headers| on_interim.pass_interim(lp, status, headers))
            .send(lp, move |lp, answer| on_answer.answered(lp, answer));
        if let Some(response) = &*self.response.borrow() {
            response.cancel_if_abandoned(lp, call);
        }
    }

    fn pass_interim(&self, lp: &mut Loop, status: StatusCode, mut headers: Headers) {
        fields::strip_hop_fields(&mut headers);
        if let Some(response) = &*self.response.borrow() {
            response.send_interim(lp, status, &headers);
        }
    }

    fn answered(&self, lp: &mut Loop, answer: io::Result<ClientResponse>) {
        let Some(response) = self.take_response() else { return };
        match answer {
            Ok(answer) => self.pass_back(lp, answer, response),
            // The client left, or its own body was at fault.
            Err(_) if response.is_closed() => {}
            Err(error) if is_shortage(&error) => crate::handlers::fail(lp, response, &error),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                response.send_status(lp, StatusCode::GATEWAY_TIMEOUT)
            }
            Err(_) => response.send_status(lp, StatusCode::BAD_GATEWAY),
        }
    }

    fn pass_back(&self, lp: &mut Loop, answer: ClientResponse, response: Response) {
        let ClientResponse { status, reason, mut headers, body, tunnel, url, .. } = answer;
        if let Some(field) = fields::internal_redirect(&headers) {
            let url = url.split('?').next().unwrap_or_default();
            tracing::error!(
                "{url} answered with {field}, which is not followed; have the application send the file itself"
            );
            return response.send_status(lp, StatusCode::BAD_GATEWAY);
        }
        if let Some(tunnel) = tunnel {
            let protocol = String::from_utf8_lossy(headers.get("Upgrade").unwrap_or_default()).into_owned();
            fields::strip_hop_fields(&mut headers);
            if let Some(input) = response.headers(&headers).switch_protocols(lp, &protocol, body) {
                input.pipe(lp, tunnel, |_, _| ());
            }
            return;
        }
        let body = whole_if_come(body);
        let length =
            if self.head_only { headers.get("Content-Length").and_then(decimal) } else { body.length() };
        fields::strip_hop_fields(&mut headers);
        self.names.rewrite(&mut headers, &self.view);
        let mut reply = Reply::new(status, body);
        reply.reason = reason;
        reply.headers = headers;
        reply.length = length;
        response.reply(lp, reply);
    }
}
