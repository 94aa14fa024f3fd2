//! UDP echoes on `recvmmsg` and `sendmmsg`. They are floors and no servers: they wait in `recvmmsg`, and ignore errors.
//! Each has its port for TCP too, which only tells that it has started.

#![allow(unsafe_code)]

use super::READ_SIZE;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::AsRawFd;
use std::{mem, ptr};

const BATCH: usize = 32;

/// The control message that has the kernel cut one send into datagrams of `size`.
#[repr(C)]
struct Segment {
    header: libc::cmsghdr,
    size: u16,
}

/// What the two system calls read and write. Each header points into the other fields, so this must not move while they do.
struct Batch {
    headers: [libc::mmsghdr; BATCH],
    senders: [libc::sockaddr_in; BATCH],
    slices: [libc::iovec; BATCH],
    segments: [Segment; BATCH],
}

impl Batch {
    /// Waits for a datagram, and returns how many there were. Each header then describes its datagram's echo.
    fn receive(&mut self, socket: &UdpSocket, buffers: &mut [u8]) -> usize {
        for (index, buffer) in buffers.chunks_mut(READ_SIZE).enumerate() {
            self.slices[index] = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
            let header = &mut self.headers[index].msg_hdr;
            header.msg_name = (&raw mut self.senders[index]).cast();
            header.msg_namelen = size_of::<libc::sockaddr_in>() as _;
            header.msg_iov = &raw mut self.slices[index];
            header.msg_iovlen = 1;
            header.msg_controllen = 0;
        }
        let headers = self.headers.as_mut_ptr();
        // SAFETY: each header points to an address and a buffer of the sizes that it states.
        let count = unsafe {
            libc::recvmmsg(socket.as_raw_fd(), headers, BATCH as _, libc::MSG_WAITFORONE as _, ptr::null_mut())
        };
        let count = count.max(0) as usize;
        for (slice, header) in self.slices.iter_mut().zip(&self.headers).take(count) {
            slice.iov_len = header.msg_len as usize;
        }
        count
    }

    /// Gives each run of equally long datagrams from one sender a single header. Returns how many headers are left.
    fn join_runs(&mut self, count: usize) -> usize {
        let mut runs = 0;
        let mut first = 0;
        for index in 0..count {
            let size = self.slices[first].iov_len;
            let is_alike =
                self.senders[index].sin_port == self.senders[first].sin_port && self.slices[index].iov_len == size;
            if index > 0 && is_alike {
                let segment = &mut self.segments[first];
                segment.header.cmsg_level = libc::SOL_UDP;
                segment.header.cmsg_type = libc::UDP_SEGMENT;
                segment.header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<u16>()) as _;
                segment.size = size as u16;
                let header = &mut self.headers[runs - 1].msg_hdr;
                header.msg_control = ptr::from_mut(segment).cast();
                header.msg_controllen = size_of::<Segment>() as _;
                header.msg_iovlen += 1;
            } else {
                self.headers[runs] = self.headers[index];
                runs += 1;
                first = index;
            }
        }
        runs
    }
}

fn echo(listener: &TcpListener, joins_runs: bool) {
    let socket = UdpSocket::bind(listener.local_addr().unwrap()).unwrap();
    let mut buffers = vec![0; BATCH * READ_SIZE];
    // SAFETY: it has only integers and raw pointers.
    let mut batch: Batch = unsafe { mem::zeroed() };
    loop {
        let mut count = batch.receive(&socket, &mut buffers);
        if joins_runs {
            count = batch.join_runs(count);
        }
        // SAFETY: that many headers point into the batch and the buffers, and neither has moved.
        unsafe { libc::sendmmsg(socket.as_raw_fd(), batch.headers.as_mut_ptr(), count as _, 0) };
    }
}

pub fn batched(listener: TcpListener) {
    echo(&listener, false);
}

/// With GSO.
pub fn segmented(listener: TcpListener) {
    echo(&listener, true);
}
