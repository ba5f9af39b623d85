use std::cell::Cell;
use std::rc::Rc;
use std::sync::mpsc;
use std::task::Poll;
use std::time::Duration;

use ringloop::flow::{self, Emitter, Handle, Promise};
use ringloop::{Done, Loop};

use crate::outcome;

type Outcome = Result<u64, &'static str>;

/// Ends with `result` after so many milliseconds.
fn after(millis: u64, result: Outcome) -> impl FnOnce(&mut Loop, Done<Outcome>) {
    move |lp, done| _ = lp.set_timeout(Duration::from_millis(millis), move |lp| done(lp, result))
}

fn never(_: &mut Loop, _: Done<Outcome>) {}

#[test]
fn join_gives_both_results_or_the_first_error_without_waiting() {
    assert_eq!(outcome(|lp, done| flow::join(lp, after(5, Ok(1)), after(0, Ok(2)), done)), Ok((1, 2)));
    assert_eq!(outcome(|lp, done| flow::join(lp, never, after(0, Err("second")), done)), Err("second"));
}

#[test]
fn parallel_keeps_the_order_and_the_limit() {
    let (running, most) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(0)));
    let seen = Rc::clone(&most);
    let step = move |lp: &mut Loop, item: u64, done: Done<Outcome>| {
        running.update(|count| count + 1);
        seen.update(|most| running.get().max(most));
        let running = Rc::clone(&running);
        lp.set_timeout(Duration::from_millis(10 - item), move |lp| {
            running.update(|count| count - 1);
            done(lp, Ok(item));
        });
    };
    assert_eq!(outcome(|lp, done| flow::parallel(lp, 0..10, 3, step, done)), Ok(Vec::from_iter(0..10)));
    assert_eq!(most.get(), 3);
}

#[test]
fn series_starts_nothing_after_an_error() {
    let (sender, started) = mpsc::channel();
    let step =
        move |lp: &mut Loop, item, done| after(0, sender.send(item).map_or(Ok(0), |()| item))(lp, done);
    assert_eq!(outcome(|lp, done| flow::series(lp, [Ok(1), Err("two"), Ok(3)], step, done)), Err("two"));
    assert_eq!(Vec::from_iter(started), [Ok(1), Err("two")]);
}

#[test]
fn no_steps_or_very_many_that_answer_at_once_are_fine() {
    for count in [0, 100_000] {
        let all = outcome(|lp, done| {
            flow::series(lp, 0..count, |lp, item, done| done(lp, Outcome::Ok(item)), done)
        });
        assert_eq!(all.unwrap().len() as u64, count);
    }
}

#[test]
fn an_error_skips_each_then_until_a_catch() {
    let result = outcome(|lp, done| {
        Promise::new(lp, after(1, Ok(1)))
            .then(|lp, _| Promise::new(lp, after(1, Err("failed"))))
            .then(|_, _| -> Outcome { panic!("it follows an error") })
            .catch(|_, error| Ok(error.len() as u64))
            .catch(|_, _| -> Outcome { panic!("it follows a success") })
            .finally(done);
    });
    assert_eq!(result, Ok(6));
}

#[test]
fn all_and_race_do_not_wait_for_what_they_do_not_need() {
    let all = |first, second| {
        outcome(|lp, done| Promise::all([Promise::new(lp, first), Promise::new(lp, second)]).finally(done))
    };
    assert_eq!(all(after(5, Ok(1)), after(0, Ok(2))), Ok(vec![1, 2]));
    assert_eq!(
        outcome(|lp, done| Promise::all([Promise::new(lp, never), Promise::settled(Err("no"))]).finally(done)),
        Err("no")
    );
    assert_eq!(
        outcome(|lp, done| Promise::race([Promise::new(lp, never), Promise::new(lp, after(1, Ok(2)))])
            .finally(done)),
        Ok(2)
    );
}

#[test]
fn a_task_awaits_promises_other_tasks_and_foreign_futures() {
    let task = async |handle: Handle| {
        let other = handle.spawn(async |handle: Handle| handle.call(after(1, Ok(40))).await);
        let (sender, answer) = mpsc::channel();
        let mut sender = Some(sender);
        let from_a_thread = std::future::poll_fn(move |context| {
            if let Some((sender, waker)) = sender.take().map(|sender| (sender, context.waker().clone())) {
                std::thread::spawn(move || sender.send(2).map(|()| waker.wake()));
                return Poll::Pending;
            }
            Poll::Ready(answer.recv().unwrap())
        });
        Ok(other.await? + from_a_thread.await)
    };
    assert_eq!(outcome::<Outcome, _>(|lp, done| lp.spawn(task, done)), Ok(42));
}

#[test]
fn a_task_that_nothing_can_wake_is_dropped_and_the_loop_ends() {
    let (sender, witness) = mpsc::channel::<()>();
    let task = async |handle: Handle| (handle.call(never).await, sender);
    ringloop::run(|lp| lp.spawn(task, |_, _| panic!("it cannot finish"))).unwrap();
    assert_eq!(witness.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}

#[test]
fn listeners_hear_events_in_order_until_they_are_off() {
    let (sender, heard) = mpsc::channel();
    let listener = |name| {
        let sender = sender.clone();
        move |_: &mut Loop, event: &u8| sender.send((name, *event)).unwrap()
    };
    ringloop::run(|lp| {
        let emitter = Emitter::new();
        let inner = emitter.clone();
        emitter.once(move |lp, _| inner.emit(lp, 2));
        let always = emitter.on(listener("on"));
        emitter.once(listener("once"));
        emitter.emit(lp, 1);
        assert!(emitter.off(always) && !emitter.off(always));
        emitter.emit(lp, 3);
    })
    .unwrap();
    assert_eq!(Vec::from_iter(heard.try_iter()), [("on", 1), ("once", 1), ("on", 2)]);
}
