//! The C library's allocator.

/// Sets glibc's allocator up for a server, for the whole process. With another C library it does nothing.
///
/// Left alone, it tunes itself by the largest block that was ever freed. Until then it gives the memory of
/// streamed bodies back and faults it in again all the time; after that it keeps many megabytes for each thread.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(libc::M_MMAP_THRESHOLD, 1 << 20), (libc::M_TRIM_THRESHOLD, 2 << 20)] {
        // SAFETY: it takes only numbers, and locks what it changes.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}

/// Gives the memory that the process has freed back to the system, which glibc otherwise does only for the end of a
/// heap. It blocks, and may hold up other threads that allocate, so call it off the loop and when all is quiet.
pub fn trim_allocator() {
    // SAFETY: it takes only a number, and locks what it changes.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
