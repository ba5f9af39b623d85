//! Scheduling of helper threads.

/// Tells the scheduler that waking this thread should not push a loop thread off its core.
pub(super) fn become_background_thread() {
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: the pointer is to a live `sched_param`. A refusal only costs latency, so it is ignored.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &raw const parameters) };
}
