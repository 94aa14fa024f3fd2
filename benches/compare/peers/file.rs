//! Sends each client a file with the least that the kernel allows. This is a floor and no server: it has one client at
//! a time.

use crate::linux::protocols::FILE;
use std::fs::File;
use std::net::TcpListener;
use std::os::fd::AsRawFd;

#[allow(unsafe_code)]
pub fn sendfile(listener: TcpListener) {
    listener.set_nonblocking(false).unwrap();
    for client in listener.incoming().flatten() {
        let file = File::open(FILE).unwrap();
        // SAFETY: both descriptors are open, and a null offset stands for the file's own.
        while unsafe { libc::sendfile(client.as_raw_fd(), file.as_raw_fd(), std::ptr::null_mut(), 1 << 30) } > 0 {}
    }
}
