//! The control socket's server, which `ringloop reload` and `ringloop status` talk to.

use std::io;
use std::rc::Rc;

use ringloop::Loop;
use ringloop::http::{Method, Request, Response, StatusCode};
use ringloop::net::Listener;

use super::state::Supervisor;
use crate::metrics::Status;

impl Supervisor {
    pub(super) fn serve_control(self: &Rc<Self>, lp: &mut Loop, listener: &Listener) -> io::Result<()> {
        self.server(Self::control).serve(lp, listener)
    }

    fn control(self: &Rc<Self>, lp: &mut Loop, request: &Request<'_>, response: Response) {
        match (request.method(), request.path()) {
            (&Method::GET, "/status") => self.send_full_status(lp, response, |status| status.to_string()),
            (&Method::GET, "/status.json") => {
                self.send_full_status(lp, response, |status| format!("{:#}\n", serde_json::json!(status)))
            }
            (&Method::POST, "/reload") => self.reload(
                lp,
                Box::new(|lp, outcome| match outcome {
                    Ok(summary) => response.send(lp, format!("Reloaded: {summary}\n")),
                    Err(error) => response.status(StatusCode::CONFLICT).send(lp, error),
                }),
            ),
            _ => response.send_status(lp, StatusCode::NOT_FOUND),
        }
    }

    fn send_full_status(self: &Rc<Self>, lp: &mut Loop, response: Response, show: fn(&Status) -> String) {
        let (this, plan) = (Rc::clone(self), self.plan());
        let send = move |lp: &mut Loop, found: io::Result<_>| {
            this.send_status(lp, response, found.unwrap_or_default(), show)
        };
        lp.offload(move || plan.certificates(), send);
    }
}
