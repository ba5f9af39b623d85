//! From a request to its site's router.

use std::rc::Rc;

use ringloop::Loop;
use ringloop::http::{HeaderPolicy, Request, Response, Router, StatusCode};

use crate::hosts::Hosts;
use crate::plan::Plan;
use crate::route::Handlers;

/// The sites on one address, as one loop serves them.
pub struct Dispatcher {
    sites: Hosts<Rc<ServedSite>>,
    /// The site of a request that names no host: the one for any host, or else the only one.
    presumed: Option<Rc<ServedSite>>,
}

struct ServedSite {
    name: String,
    router: Router,
}

impl Dispatcher {
    /// Makes one for each of the plan's ports.
    pub fn for_ports(plan: &Plan, handlers: &Handlers) -> Vec<Self> {
        let sites = plan
            .sites
            .iter()
            .map(|site| Rc::new(ServedSite { name: site.name.clone(), router: site.build(handlers) }));
        let sites = Vec::from_iter(sites);
        let mut dispatchers = Vec::new();
        for port in &plan.ports {
            let only = port.sites.values().min().filter(|&first| Some(first) == port.sites.values().max());
            dispatchers.push(Self {
                sites: Hosts::new(&port.sites, |site| Rc::clone(&sites[site])),
                presumed: port.sites.get(&None).or(only).map(|&site| Rc::clone(&sites[site])),
            });
        }
        dispatchers
    }

    #[inline]
    pub fn call(&self, lp: &mut Loop, request: Request<'_>, response: Response) {
        let Some(site) = self.sites.find(|| request.host()) else {
            return response.send_error(lp, StatusCode::MISDIRECTED_REQUEST, "no site here has that host");
        };
        tracing::debug!("the request is for {}", site.name);
        site.router.call(lp, request, response);
    }

    /// The headers for a refusal by the server itself, which may come before there is a whole request.
    pub fn header_policy_for(&self, request: Option<&Request<'_>>) -> Option<Rc<HeaderPolicy>> {
        let site = match request {
            Some(request) => self.sites.find(|| request.host()),
            None => self.presumed.as_ref(),
        };
        site?.router.header_policy_for(request)
    }
}
