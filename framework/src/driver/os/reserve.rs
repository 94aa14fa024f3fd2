//! Keeps `accept` from the last descriptors.

use super::shortage::is_out_of_descriptors;
use super::system::descriptor_limit;
use crate::driver::system::descriptor_reserve;
use socket2::Socket;
use std::io;
use std::iter::successors;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// A new descriptor gets the lowest free number. So one from this number on shows that the process is near its limit,
/// unless that has been raised.
static NEAR: AtomicUsize = AtomicUsize::new(0);
/// Only a process that has come near pays for a check before each accept.
static HAS_COME_NEAR: AtomicBool = AtomicBool::new(false);

pub(super) fn accept<T>(
    listener: &Socket,
    accept: impl FnOnce() -> io::Result<(Socket, T)>,
) -> io::Result<(Socket, T)> {
    if HAS_COME_NEAR.load(Relaxed) && !has_room(listener) {
        return Err(io::Error::from_raw_os_error(libc::EMFILE));
    }
    let accepted = accept();
    let is_near = match &accepted {
        Ok((socket, _)) => is_near(socket.as_raw_fd() as usize),
        Err(error) => is_out_of_descriptors(error),
    };
    if is_near {
        HAS_COME_NEAR.store(true, Relaxed);
    }
    accepted
}

fn is_near(number: usize) -> bool {
    if number < NEAR.load(Relaxed) {
        return false;
    }
    let near = descriptor_limit() / 4 * 3;
    NEAR.store(near, Relaxed);
    number >= near
}

/// Whether more descriptors are free than the reserve.
fn has_room(listener: &Socket) -> bool {
    let limit = descriptor_limit();
    let needed = descriptor_reserve(limit) + 1;
    let Ok(end) = RawFd::try_from(limit) else { return true };
    are_free(end - needed as RawFd..end) || free_numbers(listener).nth(needed - 1).is_some()
}

/// It takes one system call, where `free_numbers` takes two for each.
#[expect(unsafe_code)]
fn are_free(numbers: Range<RawFd>) -> bool {
    let mut entries = Vec::from_iter(numbers.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }));
    // SAFETY: the pointer and the length are those of `entries`. Polling has no effect on a descriptor.
    unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as libc::nfds_t, 0) };
    entries.iter().all(|entry| entry.revents == libc::POLLNVAL)
}

/// It holds only one at a time, since other threads may need the rest.
fn free_numbers(any: &Socket) -> impl Iterator<Item = RawFd> {
    let first_from = move |least| rustix::io::fcntl_dupfd_cloexec(any, least).ok().map(|copy| copy.as_raw_fd());
    successors(first_from(0), move |number| first_from(number + 1))
}
