//! A long computation clogs the loop, and the guard says where it is. Offloaded, the same work does not.

use std::time::{Duration, Instant};

use ringloop::{Key, Loop};

/// Counts primes for 300 ms.
fn crunch() -> usize {
    let began = Instant::now();
    let is_prime = |number: &u64| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor));
    (2..).take_while(|_| began.elapsed() < Duration::from_millis(300)).filter(is_prime).count()
}

fn report(lp: &mut Loop, how: &str, ticks: Key<u32>, primes: usize) {
    lp.with(ticks, |_, ticks| {
        println!("{how}: {} ticks while {primes} primes were found", std::mem::take(ticks))
    });
}

fn main() -> std::io::Result<()> {
    ringloop::run(|lp| {
        let ticks = lp.insert(0);
        let ticker = lp
            .set_interval(Duration::from_millis(10), move |lp, _| _ = lp.with(ticks, |_, ticks| *ticks += 1));
        lp.unref_timer(ticker);

        lp.defer(move |lp| report(lp, "on the loop", ticks, crunch()));
        lp.defer(move |lp| {
            _ = lp.offload(crunch, move |lp, primes| report(lp, "offloaded", ticks, primes.unwrap_or(0)))
        });
    })
}
