//! `async` code on the loop.

use std::marker::PhantomData;
use std::panic::Location;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::Promise;
use crate::reactor::{Callback, Done, Key, Loop, Remote, Site, Stored, later};

/// A task's way to the loop that it runs on.
#[derive(Clone, Copy)]
pub struct Handle(PhantomData<Rc<()>>);

impl Handle {
    /// Turns any operation that takes a callback into a promise. It starts when the task next yields.
    #[track_caller]
    pub fn call<T, X>(&self, start: impl FnOnce(&mut Loop, Done<T>) -> X + 'static) -> Promise<T> {
        let (promise, done) = Promise::pending();
        later(|lp| drop(start(lp, done)));
        promise
    }

    /// Settles after `delay`.
    pub fn sleep(&self, delay: Duration) -> Promise<()> {
        self.call(move |lp, done| lp.set_timeout(delay, |lp| done(lp, ())))
    }

    /// Runs another task beside this one.
    #[track_caller]
    pub fn spawn<T>(&self, task: impl AsyncFnOnce(Handle) -> T + 'static) -> Promise<T> {
        let site = Location::caller();
        self.call(move |lp, done| lp.spawn_at(site, task, done))
    }
}

/// Polls the future, and says whether it has ended.
type Step = Box<dyn FnMut(&mut Loop, &mut Context<'_>) -> bool>;

/// The task is taken out while it is polled, so that one which panics is dropped.
type Slot = Option<Task>;

struct Task {
    step: Step,
    alarm: Arc<Alarm>,
    site: Site,
}

/// Wakes a task from any thread, and keeps the loop alive for that.
struct Alarm {
    remote: Remote,
    task: Key<Slot>,
    ringing: AtomicBool,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if !self.ringing.swap(true, Ordering::AcqRel) {
            let task = self.task;
            let _ = self.remote.post(move |lp| lp.poll_task(task));
        }
    }
}

impl Loop {
    /// Runs `task` on this loop, and then `done` with its value. It can await promises, and any future
    /// that does not need a particular runtime. A task that nothing can wake any more is dropped.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// ringloop::run(|lp| {
    ///     let task = async |handle: ringloop::flow::Handle| {
    ///         handle.sleep(Duration::from_millis(1)).await;
    ///         handle.call(|lp, done| ringloop::fs::metadata(lp, ".", done)).await
    ///     };
    ///     lp.spawn(task, |_, metadata| assert!(metadata.unwrap().is_dir()));
    /// })?;
    /// # std::io::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn spawn<T: 'static>(
        &mut self,
        task: impl AsyncFnOnce(Handle) -> T + 'static,
        done: impl Callback<T>,
    ) {
        self.spawn_at(Location::caller(), task, done);
    }

    fn spawn_at<T: 'static>(
        &mut self,
        site: Site,
        task: impl AsyncFnOnce(Handle) -> T + 'static,
        done: impl Callback<T>,
    ) {
        let mut future: Pin<Box<dyn Future<Output = T>>> =
            Box::pin(async move { task(Handle(PhantomData)).await });
        let mut done = Some(Stored::at(site, done));
        let step = move |lp: &mut Loop, context: &mut Context<'_>| match future.as_mut().poll(context) {
            Poll::Ready(value) => done.take().map(|done| done.call_soon(lp, value)).is_some(),
            Poll::Pending => false,
        };
        let key = self.insert(None);
        let alarm = Arc::new(Alarm { remote: self.remote(), task: key, ringing: AtomicBool::new(true) });
        self.with(key, |_, slot| *slot = Some(Task { step: Box::new(step), alarm, site }));
        self.defer(move |lp| lp.poll_task(key));
    }

    fn poll_task(&mut self, key: Key<Slot>) {
        let Some(mut task) = self.with(key, |_, slot| slot.take()).flatten() else { return };
        let mut ended = true;
        task.alarm.ringing.swap(false, Ordering::AcqRel);
        self.blame(task.site);
        self.shield(|lp| {
            ended = (task.step)(lp, &mut Context::from_waker(&Waker::from(Arc::clone(&task.alarm))))
        });
        let unreachable = Arc::get_mut(&mut task.alarm).is_some_and(|alarm| !*alarm.ringing.get_mut());
        if ended || unreachable {
            self.remove(key);
        } else {
            self.with(key, |_, slot| *slot = Some(task));
        }
    }
}
