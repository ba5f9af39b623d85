//! Signals as events. The handler writes a byte to a socket, and the loop receives it.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::unix::net::UnixStream;
use std::panic::Location;
use std::rc::Rc;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use signal_hook::{SigId, flag, low_level};

use super::{Loop, OpId, Site, Subscriber};
use crate::sys::{Completion, Fd, Op};

/// A signal that a program can watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// `SIGINT`, from Ctrl-C.
    Interrupt,
    /// `SIGTERM`, a request to stop.
    Terminate,
    /// `SIGHUP`: the terminal has gone, or a daemon should reload.
    Hangup,
    /// `SIGQUIT`.
    Quit,
    /// `SIGUSR1`.
    User1,
    /// `SIGUSR2`.
    User2,
    /// `SIGCHLD`: a child process has ended.
    Child,
    /// `SIGWINCH`: the terminal has a new size.
    WindowChange,
}

/// In the order of the variants.
const NUMBERS: [i32; 8] = {
    use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
    [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGCHLD, SIGWINCH]
};

/// A handler stays installed for good, so it acts out the default whenever nobody watches.
struct Disposition {
    installed: Once,
    watchers: AtomicUsize,
    unwatched: Arc<AtomicBool>,
}

static DISPOSITIONS: LazyLock<[Disposition; NUMBERS.len()]> = LazyLock::new(|| {
    NUMBERS.map(|_| Disposition { installed: Once::new(), watchers: 0.into(), unwatched: Arc::default() })
});

struct Watcher<F> {
    callback: RefCell<F>,
    site: Site,
    signal: Signal,
    registration: SigId,
    socket: Fd,
    /// `None` once cancelled.
    receive: Cell<Option<OpId>>,
}

impl<F: FnMut(&mut Loop) + 'static> Watcher<F> {
    fn listen(self: Rc<Self>, lp: &mut Loop) {
        let receive = lp.subscribe(Op::Receive { socket: self.socket.clone(), repeat: false }, self.clone());
        lp.set_awaited(receive, false);
        self.receive.set(Some(receive));
    }
}

impl<F: FnMut(&mut Loop) + 'static> Subscriber for Watcher<F> {
    fn complete(self: Rc<Self>, lp: &mut Loop, completion: Completion) {
        if self.receive.get().is_some() {
            Rc::clone(&self).listen(lp);
            if completion.result.is_ok() {
                lp.blame(self.site);
                self.callback.borrow_mut()(lp);
            }
        }
    }
}

impl<F> Drop for Watcher<F> {
    fn drop(&mut self) {
        low_level::unregister(self.registration);
        let disposition = &DISPOSITIONS[self.signal as usize];
        if disposition.watchers.fetch_sub(1, SeqCst) == 1 {
            disposition.unwatched.store(true, SeqCst);
        }
    }
}

impl Loop {
    /// Calls `callback` whenever the process gets `signal`, in place of the default action, until the
    /// watch is cancelled. Signals that come close together may be reported as one.
    ///
    /// A watch does not keep the loop alive.
    #[track_caller]
    pub fn on_signal(
        &mut self,
        signal: Signal,
        callback: impl FnMut(&mut Loop) + 'static,
    ) -> io::Result<OpId> {
        let (number, disposition) = (NUMBERS[signal as usize], &DISPOSITIONS[signal as usize]);
        let (ours, handlers) = UnixStream::pair()?;
        let registration = low_level::pipe::register(number, handlers)?;
        disposition.watchers.fetch_add(1, SeqCst);
        disposition.unwatched.store(false, SeqCst);
        disposition.installed.call_once(|| {
            flag::register_conditional_default(number, Arc::clone(&disposition.unwatched))
                .expect("a known signal");
        });
        let (callback, site, socket) = (RefCell::new(callback), Location::caller(), Fd::socket(ours));
        let watcher =
            Rc::new(Watcher { callback, site, signal, registration, socket, receive: Cell::new(None) });
        Rc::clone(&watcher).listen(self);
        Ok(self.cancellable(move |lp| _ = watcher.receive.take().map(|receive| lp.cancel(receive))))
    }
}
