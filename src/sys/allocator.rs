//! The C library's allocator.

/// Sets glibc's allocator up for a server, for the whole process. With another C library it does nothing.
///
/// Left alone, it tunes itself by the largest block that was ever freed. Until then it gives the memory of
/// streamed bodies back and faults it in again all the time; after that it keeps many megabytes for each thread.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(libc::M_MMAP_THRESHOLD, 1 << 20), (libc::M_TRIM_THRESHOLD, 8 << 20)] {
        // SAFETY: it takes only numbers, and locks what it changes.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}
