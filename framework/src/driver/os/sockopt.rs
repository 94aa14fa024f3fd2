//! Socket options that `socket2` lacks, or that a system may.

#![allow(unsafe_code)]

use socket2::Socket;
use std::io;

/// For an option that a socket works without. Old kernels, emulators and sandboxes lack some.
pub(super) fn optional(result: io::Result<()>) -> io::Result<()> {
    #[cfg(unix)]
    const UNKNOWN: &[i32] = &[libc::ENOPROTOOPT, libc::EOPNOTSUPP, libc::ENOSYS, libc::EINVAL];
    #[cfg(windows)]
    const UNKNOWN: &[i32] = {
        use windows_sys::Win32::Networking::WinSock::{WSAEINVAL, WSAENOPROTOOPT, WSAEOPNOTSUPP};
        &[WSAENOPROTOOPT, WSAEOPNOTSUPP, WSAEINVAL]
    };
    match result {
        Err(error) if error.raw_os_error().is_some_and(|code| UNKNOWN.contains(&code)) => {
            log::debug!("a socket goes without an option that this system lacks: {error}");
            Ok(())
        }
        result => result,
    }
}

/// Sets an option that takes an integer.
#[cfg(unix)]
pub(super) fn set(socket: &Socket, level: i32, option: i32, value: i32) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    // SAFETY: the socket is open, and the call reads no more than the length that it is given.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), 4) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Sets an option that takes an integer.
#[cfg(windows)]
pub(super) fn set(socket: &Socket, level: i32, option: i32, value: i32) -> io::Result<()> {
    use std::os::windows::io::AsRawSocket;
    use windows_sys::Win32::Networking::WinSock::setsockopt;
    // SAFETY: the socket is open, and the call reads no more than the length that it is given.
    let result = unsafe { setsockopt(socket.as_raw_socket() as _, level, option, (&raw const value).cast(), 4) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A `WSAIoctl` that takes and gives plain bytes.
#[cfg(windows)]
pub(super) fn ioctl(socket: &Socket, code: u32, input: &[u8], output: &mut [u8]) -> io::Result<()> {
    use std::os::windows::io::AsRawSocket;
    use windows_sys::Win32::Networking::WinSock::WSAIoctl;
    let mut written = 0;
    // SAFETY: the socket is open, the buffers are of these lengths, and without an `OVERLAPPED` neither is kept.
    let result = unsafe {
        WSAIoctl(
            socket.as_raw_socket() as _,
            code,
            input.as_ptr().cast(),
            input.len() as u32,
            if output.is_empty() { std::ptr::null_mut() } else { output.as_mut_ptr().cast() },
            output.len() as u32,
            &raw mut written,
            std::ptr::null_mut(),
            None,
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
