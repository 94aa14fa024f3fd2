//! Keeps `accept` from the last descriptors. A new descriptor gets the lowest free number, which shows how full the
//! process is.

use super::socket::is_out_of_descriptors;
use super::system::descriptor_limit;
use crate::driver::system::descriptors_for_clients;
use socket2::Socket;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// A descriptor from this number on is near the reserve, unless the limit has been raised.
static NEAR: AtomicUsize = AtomicUsize::new(0);
/// Only a process that has come near pays for a check before each accept.
static HAS_COME_NEAR: AtomicBool = AtomicBool::new(false);

pub(super) fn accept<T>(
    listener: &Socket,
    accept: impl FnOnce() -> io::Result<(Socket, T)>,
) -> io::Result<(Socket, T)> {
    if HAS_COME_NEAR.load(Relaxed) && number_of(&listener.try_clone()?) >= descriptors_for_clients(descriptor_limit()) {
        return Err(io::Error::from_raw_os_error(libc::EMFILE));
    }
    let accepted = accept();
    let is_near = match &accepted {
        Ok((socket, _)) => is_near(number_of(socket)),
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
    let near = descriptors_for_clients(descriptor_limit()) / 4 * 3;
    NEAR.store(near, Relaxed);
    number >= near
}

fn number_of(socket: &Socket) -> usize {
    socket.as_raw_fd() as usize
}
