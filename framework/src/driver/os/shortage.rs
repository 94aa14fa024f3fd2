//! The errors that say that the OS has run out of something.

use std::io;

/// Whether a send failed only because the OS had no memory for it just then.
pub(crate) fn is_out_of_buffers(error: &io::Error) -> bool {
    #[cfg(unix)]
    const CODES: &[i32] = &[libc::ENOBUFS, libc::ENOMEM];
    #[cfg(windows)]
    const CODES: &[i32] = &[windows_sys::Win32::Networking::WinSock::WSAENOBUFS];
    error.raw_os_error().is_some_and(|code| CODES.contains(&code))
}

/// What a simulated host says for it, on every platform.
pub(crate) const NO_DESCRIPTORS: &str = "Too many open files";

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    #[cfg(unix)]
    const CODES: &[i32] = &[libc::EMFILE, libc::ENFILE];
    #[cfg(windows)]
    const CODES: &[i32] = &[windows_sys::Win32::Networking::WinSock::WSAEMFILE];
    error.raw_os_error().map_or_else(|| error.to_string() == NO_DESCRIPTORS, |code| CODES.contains(&code))
}
