//! Several operations with one callback.

use std::cell::{Cell, RefCell};
use std::panic::Location;
use std::rc::Rc;

use crate::reactor::{Callback, Done, Loop, Site, Stored};

/// Starts two operations, and calls `done` with both results, or with the first error as soon as it comes.
///
/// ```no_run
/// use ringloop::{flow, fs};
///
/// ringloop::run(|lp| {
///     flow::join(
///         lp,
///         |lp, done| fs::read_file(lp, "a.txt", done),
///         |lp, done| fs::read_file(lp, "b.txt", done),
///         |_, files| match files {
///             Ok((a, b)) => println!("{} bytes", a.len() + b.len()),
///             Err(error) => eprintln!("{error}"),
///         },
///     );
/// })?;
/// # std::io::Result::Ok(())
/// ```
#[track_caller]
pub fn join<A: 'static, B: 'static, E: 'static, X, Y>(
    lp: &mut Loop,
    first: impl FnOnce(&mut Loop, Done<Result<A, E>>) -> X,
    second: impl FnOnce(&mut Loop, Done<Result<B, E>>) -> Y,
    done: impl Callback<Result<(A, B), E>>,
) {
    let pair = Rc::new(Pair { values: RefCell::new((None, None)), done: Cell::new(Some(Stored::new(done))) });
    let same = Rc::clone(&pair);
    first(lp, Box::new(move |lp, a| pair.note(lp, a.map(|a| pair.values.borrow_mut().0 = Some(a)))));
    second(lp, Box::new(move |lp, b| same.note(lp, b.map(|b| same.values.borrow_mut().1 = Some(b)))));
}

/// Where a combinator keeps its callback until the first outcome.
type Ending<T, E> = Cell<Option<Stored<Result<T, E>>>>;

fn end<T, E>(lp: &mut Loop, done: &Ending<T, E>, result: Result<T, E>) {
    if let Some(done) = done.take() {
        done.call_soon(lp, result);
    }
}

struct Pair<A: 'static, B: 'static, E: 'static> {
    values: RefCell<(Option<A>, Option<B>)>,
    done: Ending<(A, B), E>,
}

impl<A, B, E> Pair<A, B, E> {
    fn note(&self, lp: &mut Loop, outcome: Result<(), E>) {
        match (outcome, self.values.take()) {
            (Err(error), _) => end(lp, &self.done, Err(error)),
            (_, (Some(a), Some(b))) => end(lp, &self.done, Ok((a, b))),
            (_, values) => _ = self.values.replace(values),
        }
    }
}

/// Runs `step` for each item, `limit` at a time, and calls `done` with the results in the items' order.
///
/// The first error goes to `done` at once. No more are started, and those under way are left to end.
#[track_caller]
pub fn parallel<I: IntoIterator<IntoIter: 'static>, T: 'static, E: 'static, X>(
    lp: &mut Loop,
    items: I,
    limit: usize,
    mut step: impl FnMut(&mut Loop, I::Item, Done<Result<T, E>>) -> X + 'static,
    done: impl Callback<Result<Vec<T>, E>>,
) {
    let mut items = items.into_iter().fuse();
    let start = move |lp: &mut Loop, done| items.next().map(|item| drop(step(lp, item, done))).is_some();
    let batch = Batch {
        start: RefCell::new(Box::new(start)),
        site: Location::caller(),
        results: RefCell::default(),
        running: Cell::new(0),
        limit: limit.max(1),
        failed: Cell::new(false),
        done: Cell::new(Some(Stored::new(done))),
    };
    Rc::new(batch).fill(lp);
}

/// Runs `step` for each item, one after another: [`parallel`] with a limit of one.
#[track_caller]
pub fn series<I: IntoIterator<IntoIter: 'static>, T: 'static, E: 'static, X>(
    lp: &mut Loop,
    items: I,
    step: impl FnMut(&mut Loop, I::Item, Done<Result<T, E>>) -> X + 'static,
    done: impl Callback<Result<Vec<T>, E>>,
) {
    parallel(lp, items, 1, step, done);
}

/// Starts the next item, if there is one.
type Start<T, E> = Box<dyn FnMut(&mut Loop, Done<Result<T, E>>) -> bool>;

struct Batch<T: 'static, E: 'static> {
    start: RefCell<Start<T, E>>,
    site: Site,
    results: RefCell<Vec<Option<T>>>,
    running: Cell<usize>,
    limit: usize,
    failed: Cell<bool>,
    done: Ending<Vec<T>, E>,
}

impl<T, E> Batch<T, E> {
    fn fill(self: Rc<Self>, lp: &mut Loop) {
        while self.running.get() < self.limit && !self.failed.get() {
            let (this, index) = (Rc::clone(&self), self.results.borrow().len());
            // Deferred, so that a step which calls back at once can neither re-enter nor grow the stack.
            let done =
                Box::new(move |lp: &mut Loop, result| lp.defer(move |lp| this.note(lp, index, result)));
            lp.blame(self.site);
            if !self.start.borrow_mut()(lp, done) {
                break;
            }
            self.results.borrow_mut().push(None);
            self.running.update(|running| running + 1);
        }
        if self.running.get() == 0 {
            end(lp, &self.done, Ok(self.results.take().into_iter().flatten().collect()));
        }
    }

    fn note(self: Rc<Self>, lp: &mut Loop, index: usize, result: Result<T, E>) {
        self.running.update(|running| running - 1);
        match result {
            Ok(value) => self.results.borrow_mut()[index] = Some(value),
            Err(error) => {
                self.failed.set(true);
                end(lp, &self.done, Err(error));
            }
        }
        self.fill(lp);
    }
}
