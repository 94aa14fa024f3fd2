//! The signal that a write past `ulimit -f` raises. Each of the library's threads that writes files blocks it.

/// So that such a write of this thread's fails, and does not end the process.
#[allow(unsafe_code)]
pub(crate) fn block_file_size_signal() {
    #[cfg(unix)]
    // SAFETY: all zeroes is a valid signal set, and each call gets a pointer to a live one, or null.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&raw mut signals);
        libc::sigaddset(&raw mut signals, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const signals, std::ptr::null_mut());
    }
}
