//! The deadline table at its default timeouts, on a virtual clock.

use super::*;

struct Rig {
    table: Deadlines<Wait>,
    now: Instant,
    signs: Signs,
}

impl Rig {
    /// Makes a table with one connection for each wait, which is also its name.
    fn new(limits: Limits, waits: &[Wait]) -> Self {
        let now = Instant::now();
        let mut table = Deadlines::new(now, limits);
        for &wait in waits {
            table.add(now, wait, Kind::Connection, wait);
        }
        Self { table, now, signs: Signs::default() }
    }

    /// Sweeps for `seconds`, and returns who was late with the whole seconds that had passed.
    fn run(&mut self, seconds: u64) -> Vec<(Wait, u64)> {
        let began = self.now;
        let mut expired = Vec::new();
        while self.now - began < Duration::from_secs(seconds) {
            self.now += self.table.period();
            for (name, place, _) in self.table.sweep(self.now, |_, _| self.signs) {
                self.table.remove(place);
                expired.push((name, (self.now - began).as_secs()));
            }
        }
        expired
    }
}

#[test]
fn each_wait_ends_just_after_its_timeout() {
    use Wait::*;
    let waits =
        [Linger, Greeting, Head, Body, Send, Window, Idle, Response, Disk, Peer, Stream, Events, Endless];
    let expired = Rig::new(Limits::default(), &waits).run(86_400);
    assert_eq!(expired, Vec::from_iter(waits.into_iter().zip([11, 31, 31, 61, 61, 61, 76, 121, 121])));
}

#[test]
fn new_limits_leave_the_time_that_has_passed_as_it_is() {
    let brisk = Limits { linger_timeout: Duration::from_millis(200), ..Limits::default() };
    let mut rig = Rig::new(brisk, &[Wait::Body]);
    assert_eq!(rig.run(40), []);
    rig.table.set_limits(Limits::default());
    assert_eq!(rig.run(100), [(Wait::Body, 21)]);
}

#[test]
fn a_client_that_drains_the_kernels_buffer_is_not_late() {
    let mut rig = Rig::new(Limits::default(), &[Wait::Send, Wait::Idle, Wait::Body]);
    rig.signs.is_draining = true;
    assert_eq!(rig.run(3600), [(Wait::Body, 61)]);
    rig.signs.is_draining = false;
    assert_eq!(rig.run(100).len(), 2);
}

#[test]
fn a_stop_waits_only_for_requests_in_flight() {
    use Wait::*;
    let mut rig =
        Rig::new(Limits::default(), &[Greeting, Idle, Endless, Events, Head, Body, Response, Stream]);
    assert_eq!(rig.run(5), []);
    rig.table.begin_waiting_anew(rig.now);
    rig.table.begin_closing(rig.now);
    assert_eq!(rig.run(20), [(Greeting, 0), (Idle, 0), (Endless, 0), (Events, 1)]);
}

#[test]
fn a_transfer_is_shed_only_once_it_has_trickled_for_an_eighth_of_its_timeout() {
    let mut rig = Rig::new(Limits::default(), &[Wait::Send, Wait::Response, Wait::Endless]);
    rig.signs = Signs { is_draining: true, has_made_a_stride: true };
    rig.run(30);
    rig.signs.has_made_a_stride = false;
    rig.run(7);
    assert_eq!(rig.table.least_useful(rig.now, false), None);
    rig.run(1);
    assert_eq!(rig.table.least_useful(rig.now, false), Some(Wait::Send));
}

impl<T: Clone> Deadlines<T> {
    fn begin_waiting_anew(&mut self, now: Instant) {
        for place in Vec::from_iter(self.entries.iter().map(|(index, _)| index)) {
            self.begin_wait(now, Place(place as u32), self.entries[place].wait);
        }
    }
}
