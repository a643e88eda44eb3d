//! Tunes glibc's `malloc` for the processes that want that.

/// Makes it keep up to 4 MiB that was freed. Otherwise each piece of a stream gets fresh pages, and gives them back.
///
/// Freeing a mapped block raises that limit to twice its size. Unlike `mallopt`, this lets larger blocks raise it further.
pub fn keep_freed_memory() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(2 << 20)));
}

/// Makes all threads allocate from one arena. Setting one up for each takes a tenth of an embedded cluster's start and end.
#[allow(unsafe_code)]
pub fn share_one_arena() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes only numbers.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}
