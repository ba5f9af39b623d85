//! The order of things: a zero delay still runs after the code that set it.

use std::time::Duration;

fn main() -> std::io::Result<()> {
    ringloop::run(|lp| {
        lp.set_timeout(Duration::ZERO, |_| println!("zero delay"));
        lp.defer(|_| println!("deferred"));

        let mut ticks = 0;
        lp.set_interval(Duration::from_millis(10), move |lp, interval| {
            ticks += 1;
            println!("tick {ticks}");
            if ticks == 3 {
                lp.clear_timer(interval);
            }
        });

        let never = lp.set_timeout(Duration::from_secs(60), |_| println!("never"));
        lp.clear_timer(never);
        println!("main");
    })?;
    println!("nothing is pending");
    Ok(())
}
