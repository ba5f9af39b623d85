//! A value that is still to come.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use crate::reactor::{Callback, Done, Loop, Stored, later};

/// The result of an operation that is under way. Chain on it with [`then`](Self::then), or `await` it in
/// a task. The operation runs whether or not anybody waits.
///
/// ```
/// use ringloop::flow::Promise;
/// use ringloop::fs;
///
/// ringloop::run(|lp| {
///     Promise::new(lp, |lp, done| fs::read_to_string(lp, "no-such-file", done))
///         .catch(|_, _| Ok("default".to_owned()))
///         .then(|_, text| Ok(text.len()))
///         .finally(|_, length: std::io::Result<_>| assert_eq!(length.unwrap(), 7));
/// })?;
/// # std::io::Result::Ok(())
/// ```
#[must_use = "the result, and any error, is lost unless something waits for it"]
pub struct Promise<T: 'static>(Rc<RefCell<State<T>>>);

enum State<T: 'static> {
    Pending,
    Chained(Stored<T>),
    Awaited(Waker),
    Settled(T),
    /// Its value was taken, or its callback was dropped uncalled.
    Over,
}

struct Resolver<T: 'static>(Rc<RefCell<State<T>>>);

impl<T> Resolver<T> {
    fn resolve(self, value: T) {
        match self.0.replace(State::Over) {
            State::Chained(next) => later(|lp| next.call(lp, value)),
            waiting => {
                self.0.replace(State::Settled(value));
                if let State::Awaited(task) = waiting {
                    task.wake();
                }
            }
        }
    }
}

impl<T> Drop for Resolver<T> {
    fn drop(&mut self) {
        match self.0.replace(State::Over) {
            State::Settled(value) => _ = self.0.replace(State::Settled(value)),
            State::Awaited(task) => task.wake(),
            _ => {}
        }
    }
}

impl<T> Promise<T> {
    /// Starts an operation that takes a callback, and promises what that is called with.
    pub fn new<X>(lp: &mut Loop, start: impl FnOnce(&mut Loop, Done<T>) -> X) -> Self {
        let (promise, done) = Self::pending();
        start(lp, done);
        promise
    }

    /// A promise, and the callback that settles it.
    pub fn pending() -> (Self, Done<T>) {
        let (promise, resolver) = Self::with_resolver();
        (promise, Box::new(|_, value| resolver.resolve(value)))
    }

    /// A promise that has its value already.
    pub fn settled(value: T) -> Self {
        Self(Rc::new(RefCell::new(State::Settled(value))))
    }

    fn with_resolver() -> (Self, Resolver<T>) {
        let state = Rc::new(RefCell::new(State::Pending));
        (Self(Rc::clone(&state)), Resolver(state))
    }

    /// Ends a chain: calls `done` with the value, and never inside this call.
    #[track_caller]
    pub fn finally(self, done: impl Callback<T>) {
        let done = Stored::new(done);
        match self.0.replace(State::Over) {
            State::Settled(value) => later(|lp| done.call(lp, value)),
            State::Over => {}
            _ => _ = self.0.replace(State::Chained(done)),
        }
    }

    /// The value of whichever settles first. With no promises, it never settles.
    pub fn race(promises: impl IntoIterator<Item = Self>) -> Self {
        let (winner, resolver) = Self::with_resolver();
        let resolver = Rc::new(Cell::new(Some(resolver)));
        for promise in promises {
            let resolver = Rc::clone(&resolver);
            promise.finally(move |_, value| _ = resolver.take().map(|resolver| resolver.resolve(value)));
        }
        winner
    }

    #[track_caller]
    fn chain<U>(self, step: impl FnOnce(&mut Loop, T) -> Promise<U> + 'static) -> Promise<U> {
        let (next, resolver) = Promise::with_resolver();
        self.finally(|lp, value| step(lp, value).finally(|_, value| resolver.resolve(value)));
        next
    }
}

impl<T, E> Promise<Result<T, E>> {
    /// Goes on with a success. `step` returns a `Result` or another promise. An error passes by.
    #[track_caller]
    pub fn then<U, R: Thenable<U, E>>(
        self,
        step: impl FnOnce(&mut Loop, T) -> R + 'static,
    ) -> Promise<Result<U, E>> {
        self.chain(|lp, result| match result {
            Ok(value) => step(lp, value).into_promise(),
            Err(error) => Promise::settled(Err(error)),
        })
    }

    /// Recovers from an error. `step` returns a `Result` or another promise. A success passes by.
    #[track_caller]
    pub fn catch<R: Thenable<T, E>>(self, step: impl FnOnce(&mut Loop, E) -> R + 'static) -> Self {
        self.chain(|lp, result| match result {
            Ok(value) => Self::settled(Ok(value)),
            Err(error) => step(lp, error).into_promise(),
        })
    }

    /// All the values in order, or the first error as soon as it comes.
    pub fn all(promises: impl IntoIterator<Item = Self>) -> Promise<Result<Vec<T>, E>> {
        let (promises, (all, done)) = (Vec::from_iter(promises), Promise::pending());
        later(|lp| super::parallel(lp, promises, usize::MAX, |_, promise, done| promise.finally(done), done));
        all
    }
}

impl<T> Future for Promise<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        match self.0.replace(State::Over) {
            State::Settled(value) => return Poll::Ready(value),
            State::Over => {}
            _ => _ = self.0.replace(State::Awaited(context.waker().clone())),
        }
        Poll::Pending
    }
}

/// What a step of a promise chain may return: a `Result`, or a promise of one.
pub trait Thenable<T: 'static, E: 'static> {
    /// The same, as a promise.
    fn into_promise(self) -> Promise<Result<T, E>>;
}

impl<T: 'static, E: 'static> Thenable<T, E> for Result<T, E> {
    fn into_promise(self) -> Promise<Self> {
        Promise::settled(self)
    }
}

impl<T, E> Thenable<T, E> for Promise<Result<T, E>> {
    fn into_promise(self) -> Self {
        self
    }
}
