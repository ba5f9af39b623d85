//! Starting loops: one on this thread, or one for each core.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::panic::{self, Location};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::event_loop::{DropQueue, Message};
use super::guard::{self, Guard, Reporter};
use super::jobs::Jobs;
use super::mailbox::Inbox;
use super::{Loop, Remote, Site, Stall};
use crate::sys::{Backend, Driver, Slots};

/// Runs `main` on a new loop, and then the loop until nothing is pending.
///
/// ```
/// use std::time::Duration;
///
/// ringloop::run(|lp| {
///     lp.set_timeout(Duration::from_millis(5), |_| println!("second"));
///     println!("first");
/// })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
/// If this thread already runs a loop, or the process is out of descriptors or threads.
///
/// # Panics
/// If a callback does, once the loop has cancelled and reaped what was in flight.
#[track_caller]
pub fn run(main: impl FnOnce(&mut Loop)) -> io::Result<()> {
    Builder::new().run(main)
}

/// Runs `count` loops, each on a thread of its own, until all have ended. See [`Builder::per_core`].
#[track_caller]
pub fn per_core(count: NonZeroUsize, main: impl Fn(&mut Loop, usize) + Sync) -> io::Result<()> {
    Builder::new().per_core(count, main)
}

/// Settings for loops, where the defaults of [`run`] do not fit.
#[derive(Clone)]
pub struct Builder {
    stall_threshold: Option<Duration>,
    on_stall: Reporter,
    survives_panics: bool,
    backend: Backend,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Builder {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            stall_threshold: Some(Duration::from_millis(100)),
            on_stall: Arc::new(guard::log),
            survives_panics: false,
            backend: Backend::Auto,
        }
    }

    /// Chooses between io_uring and epoll. By default, epoll is used only where io_uring is refused.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = backend;
        self
    }

    /// How long a callback may run before it is reported: 100 ms by default. `None` turns the guard off.
    pub fn stall_threshold(mut self, threshold: Option<Duration>) -> Self {
        self.stall_threshold = threshold;
        self
    }

    /// Takes the stall reports, on the guard's own thread. By default they are `tracing` warnings, or go
    /// to standard error in a program that has no subscriber.
    pub fn on_stall(mut self, report: impl Fn(&Stall) + Send + Sync + 'static) -> Self {
        self.on_stall = Arc::new(report);
        self
    }

    /// Goes on after a callback panics. What the callback owned is dropped, so its request gets a 500.
    pub fn survive_panics(mut self) -> Self {
        self.survives_panics = true;
        self
    }

    /// As [`run`], with these settings.
    #[track_caller]
    pub fn run(&self, main: impl FnOnce(&mut Loop)) -> io::Result<()> {
        Self::drive(self.build()?, Location::caller(), main)
    }

    /// Runs `count` loops, each on a thread of its own, until all have ended. `main` gets each loop and
    /// its index, once all of them exist. If one loop fails or panics, the others stop.
    ///
    /// The threads are not pinned: the scheduler spreads busy threads by itself, and under a CPU quota
    /// every pinned process would crowd onto the same first cores.
    #[track_caller]
    pub fn per_core(&self, count: NonZeroUsize, main: impl Fn(&mut Loop, usize) + Sync) -> io::Result<()> {
        let site = Location::caller();
        // The remotes of all the loops, or nothing if one of them could not be built.
        let all = OnceLock::<Option<Vec<Remote>>>::new();
        let work = |index, built: mpsc::Sender<Remote>| {
            let mut lp = self.build()?;
            let _ = built.send(lp.remote().background());
            drop(built);
            let Some(all) = all.wait() else { return Ok(()) };
            let ended =
                panic::catch_unwind(panic::AssertUnwindSafe(|| Self::drive(lp, site, |lp| main(lp, index))));
            if !matches!(ended, Ok(Ok(()))) {
                all.iter().for_each(|remote| drop(remote.post(Loop::stop)));
            }
            ended.unwrap_or_else(|panic| panic::resume_unwind(panic))
        };
        thread::scope(|scope| {
            let (built, remotes) = mpsc::channel();
            let spawn = |index| {
                let (built, work) = (built.clone(), &work);
                thread::Builder::new()
                    .name(format!("loop-{index}"))
                    .spawn_scoped(scope, move || work(index, built))
            };
            let threads: Vec<_> = (0..count.get()).map(spawn).collect();
            drop(built);
            all.get_or_init(|| Some(Vec::from_iter(remotes)).filter(|remotes| remotes.len() == count.get()));
            threads
                .into_iter()
                .try_for_each(|thread| thread?.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
        })
    }

    fn build(&self) -> io::Result<Loop> {
        // First, since it is what refuses a second loop on this thread.
        let driver = Driver::new(self.backend)?;
        let inbox = Inbox::new()?;
        let results = inbox.mailbox();
        let mut lp = Loop {
            dropped: DropQueue::open(),
            deferred: VecDeque::new(),
            starved: VecDeque::new(),
            timers: Default::default(),
            store: Default::default(),
            jobs: Jobs::new(move |tickets| _ = results.send(Message::JobsEnded(tickets)))?,
            cancel_hooks: Slots::default(),
            inbox,
            driver,
            guard: Guard::start(self.stall_threshold, Arc::clone(&self.on_stall))?,
            now: Instant::now(),
            lag: Duration::ZERO,
            turns: 0,
            stopping: false,
            survives_panics: self.survives_panics,
        };
        lp.watch_inbox();
        Ok(lp)
    }

    fn drive(mut lp: Loop, site: Site, main: impl FnOnce(&mut Loop)) -> io::Result<()> {
        lp.guard.resume();
        lp.blame(site);
        lp.dispatch(main);
        let ended = lp.run();
        lp.guard.rest();
        ended
    }
}
