//! Telling systemd how the service is. Outside a notify service, nothing is sent.

use ringloop::{Lane, Loop};
use sd_notify::NotifyState;

pub enum News {
    Ready(String),
    Reloading,
    Stopping,
    Alive,
}

/// A send can block, so each is offloaded, in a lane that keeps them in order.
#[derive(Clone)]
pub struct Systemd(Option<Lane>);

impl Systemd {
    pub fn new() -> Self {
        Self(std::env::var_os("NOTIFY_SOCKET").map(|_| Lane::new(1, 1024)))
    }

    pub fn tell(&self, lp: &mut Loop, news: News) {
        let Some(lane) = &self.0 else { return };
        let send = move || match &news {
            News::Ready(status) => sd_notify::notify(&[NotifyState::Ready, NotifyState::Status(status)]),
            News::Reloading => {
                sd_notify::notify(&[NotifyState::Reloading, NotifyState::monotonic_usec_now()?])
            }
            News::Stopping => sd_notify::notify(&[
                NotifyState::Stopping,
                NotifyState::Status("Finishing the requests in flight"),
            ]),
            News::Alive => sd_notify::notify(&[NotifyState::Watchdog]),
        };
        lp.offload_in(lane, send, |_, sent| {
            if let Err(error) = sent.flatten() {
                tracing::warn!("cannot notify systemd: {error}");
            }
        });
    }
}
