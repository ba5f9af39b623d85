use std::cell::RefCell;
use std::io;
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::time::{Duration, Instant};

use ringloop::{Builder, Lane, Loop, Signal, is_cancelled};

use crate::outcome;

const MS: Duration = Duration::from_millis(1);

#[derive(Clone, Default)]
struct Diary(Rc<RefCell<Vec<&'static str>>>);

impl Diary {
    fn note(&self, entry: &'static str) -> impl FnOnce(&mut Loop) + use<> {
        let this = self.clone();
        move |_| this.0.borrow_mut().push(entry)
    }

    fn of(main: impl FnOnce(&mut Loop, &Self)) -> Vec<&'static str> {
        let diary = Self::default();
        ringloop::run(|lp| main(lp, &diary)).unwrap();
        diary.0.take()
    }
}

#[test]
fn timers_fire_by_deadline_and_then_in_the_order_they_were_set() {
    let order = Diary::of(|lp, diary| {
        lp.set_timeout(500 * MS, diary.note("late"));
        lp.set_timeout(5 * MS, diary.note("first of two"));
        lp.set_timeout(5 * MS, diary.note("second of two"));
        lp.defer(diary.note("deferred"));
        diary.note("main")(lp);
    });
    assert_eq!(order, ["main", "deferred", "first of two", "second of two", "late"]);
}

#[test]
fn no_timer_is_early_and_no_cleared_one_fires() {
    let (fired, mut expected, mut chance) =
        (Rc::new(RefCell::new(Vec::new())), Vec::new(), fastrand::Rng::with_seed(1));
    ringloop::run(|lp| {
        for index in 0..5000 {
            let (fired, delay, set_at) =
                (Rc::clone(&fired), Duration::from_micros(chance.u64(..20_000)), Instant::now());
            let timer = lp.set_timeout(delay, move |_| {
                assert!(set_at.elapsed() >= delay);
                fired.borrow_mut().push(index);
            });
            if chance.u8(..4) == 0 {
                expected.push(index);
            } else {
                assert!(lp.clear_timer(timer) && !lp.clear_timer(timer));
            }
        }
    })
    .unwrap();
    fired.borrow_mut().sort_unstable();
    assert_eq!(fired.take(), expected);
}

#[test]
fn a_timer_can_clear_one_that_is_due_with_it() {
    let order = Diary::of(|lp, diary| {
        let victim = lp.insert(None);
        lp.set_timeout(Duration::ZERO, move |lp| {
            assert!(lp.remove(victim).flatten().is_some_and(|timer| lp.clear_timer(timer)))
        });
        let timer = lp.set_timeout(Duration::ZERO, diary.note("cleared"));
        lp.with(victim, |_, victim| *victim = Some(timer));
    });
    assert!(order.is_empty());
}

#[test]
fn an_endless_chain_of_callbacks_does_not_starve_other_events() {
    fn defer_for_ever(lp: &mut Loop) {
        lp.defer(defer_for_ever);
    }
    fn time_for_ever(lp: &mut Loop) {
        lp.set_timeout(Duration::ZERO, time_for_ever);
    }
    let answer = outcome(|lp, done| {
        defer_for_ever(lp);
        time_for_ever(lp);
        let finish = |lp: &mut Loop, answer| {
            done(lp, answer);
            lp.stop();
        };
        lp.offload(|| 42, finish)
    });
    assert_eq!(answer.unwrap(), 42);
}

#[test]
fn an_unref_timer_and_a_signal_watch_do_not_keep_the_loop_alive() {
    let order = Diary::of(|lp, diary| {
        let timer = lp.set_timeout(Duration::MAX, diary.note("never"));
        lp.unref_timer(timer);
        lp.on_signal(Signal::WindowChange, |_| ()).unwrap();
    });
    assert!(order.is_empty());
}

#[test]
fn a_signal_reaches_its_callback() {
    let signal = outcome(|lp, done| {
        let (alive, mut done) = (lp.set_timeout(crate::support::PATIENCE, |_| ()), Some(done));
        lp.on_signal(Signal::User2, move |lp| {
            lp.clear_timer(alive);
            done.take().unwrap()(lp, Signal::User2);
        })
        .unwrap();
        nix::sys::signal::raise(nix::sys::signal::SIGUSR2).unwrap();
    });
    assert_eq!(signal, Signal::User2);
}

#[test]
fn a_key_finds_nothing_once_its_value_is_gone() {
    ringloop::run(|lp| {
        let old = lp.insert(1);
        assert_eq!(lp.with(old, |lp, _| lp.remove(old)), Some(None));
        let new = lp.insert(2);
        assert_eq!((lp.with(old, |_, value| *value), lp.remove(new)), (None, Some(2)));
    })
    .unwrap();
}

#[test]
fn jobs_that_block_do_not_hold_up_each_other() {
    let (all_running, ended) = (Arc::new(Barrier::new(100)), Arc::new(AtomicUsize::new(0)));
    ringloop::run(|lp| {
        for _ in 0..100 {
            let (all_running, ended) = (Arc::clone(&all_running), Arc::clone(&ended));
            lp.offload(move || all_running.wait(), move |_, _| _ = ended.fetch_add(1, SeqCst));
        }
    })
    .unwrap();
    assert_eq!(ended.load(SeqCst), 100);
}

#[test]
fn a_job_that_panics_is_an_error() {
    let error = outcome(|lp, done| lp.offload::<()>(|| panic!("no luck"), done)).unwrap_err();
    assert!(error.to_string().contains("no luck"), "{error}");
}

#[test]
fn a_lane_queues_then_refuses_and_a_queued_job_can_be_cancelled() {
    let (results, seen) = mpsc::channel();
    ringloop::run(|lp| {
        let (lane, (release, held)) = (Lane::new(1, 2), mpsc::channel::<()>());
        let note = |name| {
            let results = results.clone();
            move |_: &mut Loop, result: io::Result<()>| results.send((name, result)).unwrap()
        };
        lp.offload_in(&lane, move || _ = held.recv(), note("running"));
        let cancelled = lp.offload_in(&lane, || panic!("it was cancelled"), note("cancelled"));
        lp.offload_in(&lane, || (), note("queued"));
        lp.offload_in(&lane, || (), note("refused"));
        assert!(lp.cancel(cancelled) && !lp.cancel(cancelled));
        lp.offload(|| (), move |_, _| drop(release));
    })
    .unwrap();
    let (names, results): (Vec<_>, Vec<_>) = seen.try_iter().unzip();
    assert_eq!(names, ["refused", "cancelled", "running", "queued"]);
    assert_eq!(results[0].as_ref().unwrap_err().kind(), io::ErrorKind::ResourceBusy);
    assert!(is_cancelled(results[1].as_ref().unwrap_err()) && results[2].is_ok() && results[3].is_ok());
}

#[test]
fn posts_from_other_threads_all_arrive_in_order_and_keep_the_loop_alive() {
    let (finished, counts) = mpsc::channel();
    let mut kept = None;
    ringloop::run(|lp| {
        kept = Some(lp.remote().background());
        for _ in 0..4 {
            let (remote, count, finished) = (lp.remote(), lp.insert(0), finished.clone());
            std::thread::spawn(move || {
                for expected in 0..5000 {
                    remote
                        .post(move |lp| {
                            assert_eq!(
                                lp.with(count, |_, count| std::mem::replace(count, expected + 1)),
                                Some(expected)
                            )
                        })
                        .unwrap();
                }
                remote.post(move |lp| finished.send(lp.remove(count)).unwrap()).unwrap();
            });
        }
    })
    .unwrap();
    assert_eq!(Vec::from_iter(counts.try_iter()), [Some(5000); 4]);
    assert!(kept.unwrap().post(|_| ()).is_err());
}

#[test]
fn a_panic_ends_the_loop_unless_it_is_to_survive() {
    let run = |builder: Builder| {
        let diary = Diary::default();
        let main = |lp: &mut Loop| {
            lp.defer(|_| panic!("expected"));
            lp.set_timeout(MS, diary.note("after"));
        };
        (std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| builder.run(main))).is_ok(), diary.0.take())
    };
    assert_eq!(run(Builder::new()), (false, vec![]));
    assert_eq!(run(Builder::new().survive_panics()), (true, vec!["after"]));
}

#[test]
fn a_thread_runs_one_loop_at_a_time() {
    let order = Diary::of(|lp, diary| {
        assert!(ringloop::run(|_| ()).unwrap_err().to_string().contains("already runs a loop"));
        lp.set_timeout(MS, diary.note("unharmed"));
    });
    assert_eq!(order, ["unharmed"]);
}

#[test]
fn when_one_of_several_loops_panics_the_others_stop() {
    let main = |lp: &mut Loop, index| {
        _ = lp.set_timeout(if index == 1 { MS } else { Duration::MAX }, |_| panic!("expected"))
    };
    assert!(std::panic::catch_unwind(|| ringloop::per_core(NonZeroUsize::new(3).unwrap(), main)).is_err());
}

#[test]
fn an_id_from_another_loop_reaches_nothing() {
    // Both loops do the same, each on a new thread, so their values take the same places.
    fn start(lp: &mut Loop) -> (ringloop::Key<&'static str>, ringloop::TimerId, ringloop::OpId) {
        let timer = lp.set_timeout(Duration::from_secs(60), |_| ());
        (lp.insert("own"), timer, lp.offload(|| (), |_, result| result.unwrap()))
    }
    let ids = std::sync::Mutex::new(Vec::new());
    let both_started = std::sync::Barrier::new(2);
    let main = |lp: &mut Loop, index| {
        let (own_key, own_timer, own_job) = start(lp);
        ids.lock().unwrap().push((index, (own_key, own_timer, own_job)));
        both_started.wait();
        let (key, timer, job) = ids.lock().unwrap().iter().find(|entry| entry.0 != index).unwrap().1;
        assert_eq!(lp.with(key, |_, value| *value), None);
        assert_eq!(lp.remove(key), None);
        assert!(!lp.clear_timer(timer));
        assert!(!lp.cancel(job));
        assert_eq!(lp.remove(own_key), Some("own"));
        assert!(lp.clear_timer(own_timer));
    };
    ringloop::Builder::new().stall_threshold(None).per_core(2.try_into().unwrap(), main).unwrap();
}
