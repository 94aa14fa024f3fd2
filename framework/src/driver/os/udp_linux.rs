//! Datagrams in batches, with `recvmmsg` and `sendmmsg`.
//!
//! A run of datagrams of one size for one peer passes the kernel's network stack as one: with GSO on the way out, and
//! with GRO on the way in.

#![allow(unsafe_code)]

use super::control::Control;
use super::sockopt;
use crate::driver::datagrams::{Origin, Outgoing, Received, SEND_BATCH, SLOT};
use libc::{c_int, iovec, mmsghdr, sockaddr_in, sockaddr_in6};
use socket2::Socket;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, RawFd};
use std::{mem, ptr};

/// The most slots that one call fills.
const RECEIVE_BATCH: usize = 32;
const UDP_SEGMENT: c_int = 103;
const UDP_GRO: c_int = 104;
/// A run must fit in one datagram of either family.
const LONGEST_RUN: usize = 65_507;
/// The most routes whose limits a loop remembers. One that is forgotten costs one more failed call.
const MOST_LIMITS: usize = 1024;

#[repr(C)]
#[derive(Clone, Copy)]
union Address {
    v4: sockaddr_in,
    v6: sockaddr_in6,
}

impl Address {
    /// Returns its length.
    fn set(&mut self, address: SocketAddr) -> usize {
        match address {
            SocketAddr::V4(address) => {
                self.v4 = sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: address.port().to_be(),
                    sin_addr: libc::in_addr { s_addr: address.ip().to_bits().to_be() },
                    sin_zero: [0; 8],
                };
                size_of::<sockaddr_in>()
            }
            SocketAddr::V6(address) => {
                self.v6 = sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: address.port().to_be(),
                    sin6_flowinfo: address.flowinfo(),
                    sin6_addr: libc::in6_addr { s6_addr: address.ip().octets() },
                    sin6_scope_id: address.scope_id(),
                };
                size_of::<sockaddr_in6>()
            }
        }
    }

    fn get(&self) -> SocketAddr {
        // SAFETY: it began as zeroes, and both fields are plain integers, which any bytes are valid for.
        let (v4, v6) = unsafe { (self.v4, self.v6) };
        if c_int::from(v4.sin_family) == libc::AF_INET {
            return (v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into();
        }
        let port = u16::from_be(v6.sin6_port);
        SocketAddrV6::new(v6.sin6_addr.s6_addr.into(), port, v6.sin6_flowinfo, v6.sin6_scope_id).into()
    }
}

/// What the headers of one call point to.
struct Call<const N: usize> {
    headers: [mmsghdr; N],
    addresses: [Address; N],
    controls: [Control; N],
    slices: [iovec; N],
}

struct Calls {
    send: Call<SEND_BATCH>,
    receive: Call<RECEIVE_BATCH>,
}

/// The longest datagrams that may go as a run, on each route that has refused one.
#[derive(Default)]
struct SegmentLimits(BTreeMap<(RawFd, Option<IpAddr>), usize>);

impl SegmentLimits {
    /// The port plays no part, since the limit comes from the path to the host.
    fn key(socket: &Socket, datagram: &Outgoing<'_>) -> (RawFd, Option<IpAddr>) {
        (socket.as_raw_fd(), datagram.route.to.map(|to| to.ip()))
    }

    fn allows(&self, socket: &Socket, datagram: &Outgoing<'_>) -> bool {
        self.0.get(&Self::key(socket, datagram)).is_none_or(|&longest| datagram.bytes.len() <= longest)
    }

    fn set(&mut self, socket: &Socket, datagram: &Outgoing<'_>, longest: usize) {
        if self.0.len() == MOST_LIMITS {
            self.0.clear();
        }
        self.0.insert(Self::key(socket, datagram), longest);
    }

    fn forget(&mut self, socket: &Socket) {
        self.0.retain(|&(descriptor, _), _| descriptor != socket.as_raw_fd());
    }
}

#[derive(Default)]
pub(super) struct Batching {
    /// The kernel has shown that it knows GSO. An older one would send a run as one long datagram.
    has_gso: bool,
    limits: SegmentLimits,
    /// Kept, since clearing them for each call would cost more than a small batch.
    calls: Option<Box<Calls>>,
}

/// How many of the first datagrams can go as one run. The last of a run may be shorter, but not empty.
fn run_len(datagrams: &[Outgoing<'_>]) -> usize {
    let first = &datagrams[0];
    let segment = first.bytes.len();
    let mut len = 1;
    for next in &datagrams[1..] {
        if !(1..=segment).contains(&next.bytes.len()) || (len + 1) * segment > LONGEST_RUN || next.route != first.route
        {
            break;
        }
        len += 1;
        if next.bytes.len() < segment {
            break;
        }
    }
    len
}

fn count_or_error(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn made(calls: &mut Option<Box<Calls>>) -> &mut Calls {
    // SAFETY: they hold only integers and raw pointers, for which zeroes are valid.
    calls.get_or_insert_with(|| Box::new(unsafe { mem::zeroed() }))
}

impl Batching {
    /// Turns on what the kernel has for a new socket.
    pub fn prepare(&mut self, socket: &Socket) {
        let set = |option, value| sockopt::set(socket, libc::SOL_UDP, option, value).is_ok();
        set(UDP_GRO, 1);
        self.has_gso |= set(UDP_SEGMENT, 0);
        // A closed socket may have had its descriptor.
        self.limits.forget(socket);
    }

    pub fn send(&mut self, socket: &Socket, datagrams: &[Outgoing<'_>]) -> io::Result<usize> {
        let datagrams = &datagrams[..datagrams.len().min(SEND_BATCH)];
        let result = self.send_runs(socket, datagrams, self.has_gso);
        let Err(error) = &result else { return result };
        // The call fails only if its first run does.
        let run = &datagrams[..run_len(datagrams)];
        let first = &run[0];
        let was_run = self.has_gso && run.len() > 1 && self.limits.allows(socket, first);
        if !was_run || matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionRefused) {
            return result;
        }
        // A run cannot be sent in fragments, and some devices take none at all.
        let count = self.send_runs(socket, run, false)?;
        match error.raw_os_error() {
            Some(libc::EIO) => self.limits.set(socket, first, 0),
            Some(libc::EINVAL | libc::EMSGSIZE) => self.limits.set(socket, first, first.bytes.len() - 1),
            _ => {}
        }
        Ok(count)
    }

    fn send_runs(&mut self, socket: &Socket, datagrams: &[Outgoing<'_>], may_join: bool) -> io::Result<usize> {
        let Call { headers, addresses, controls, slices } = &mut made(&mut self.calls).send;
        for (slice, datagram) in slices.iter_mut().zip(datagrams) {
            *slice = iovec { iov_base: datagram.bytes.as_ptr().cast_mut().cast(), iov_len: datagram.bytes.len() };
        }
        let mut unplaced = &mut slices[..datagrams.len()];
        let mut runs = 0;
        for ((header, address), control) in headers.iter_mut().zip(addresses).zip(controls) {
            let rest = &datagrams[datagrams.len() - unplaced.len()..];
            let Some(first) = rest.first() else { break };
            let len = if may_join && self.limits.allows(socket, first) { run_len(rest) } else { 1 };
            let (run, later) = unplaced.split_at_mut(len);
            unplaced = later;
            runs += 1;

            control.len = 0;
            if run.len() > 1 {
                control.push(libc::SOL_UDP, UDP_SEGMENT, &(first.bytes.len() as u16).to_ne_bytes());
            }
            if let Some(source) = first.route.from {
                control.push_source(source);
            }
            let header = &mut header.msg_hdr;
            header.msg_namelen = first.route.to.map_or(0, |to| address.set(to)) as _;
            header.msg_name = if first.route.to.is_some() { ptr::from_mut(address).cast() } else { ptr::null_mut() };
            header.msg_controllen = control.len as _;
            header.msg_control = control.bytes.as_mut_ptr().cast();
            header.msg_iovlen = run.len() as _;
            header.msg_iov = run.as_mut_ptr();
        }
        // SAFETY: each of these headers points to live memory of the lengths that it gives, which the call only reads.
        let sent = count_or_error(unsafe { libc::sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), runs, 0) })?;
        #[allow(clippy::unnecessary_cast)] // With musl it is an `int`.
        Ok(headers[..sent].iter().map(|header| header.msg_hdr.msg_iovlen as usize).sum())
    }

    pub fn receive(&mut self, socket: &Socket, received: &mut Received, most: usize) -> io::Result<()> {
        received.reset(RECEIVE_BATCH);
        let most = most.min(RECEIVE_BATCH);
        let Call { headers, addresses, controls, slices } = &mut made(&mut self.calls).receive;
        let parts = addresses.iter_mut().zip(controls.iter_mut()).zip(slices).zip(received.buffer.chunks_mut(SLOT));
        for (header, (((address, control), slice), slot)) in headers[..most].iter_mut().zip(parts) {
            *slice = iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: slot.len() };
            let header = &mut header.msg_hdr;
            header.msg_namelen = size_of::<Address>() as _;
            header.msg_name = ptr::from_mut(address).cast();
            header.msg_controllen = control.bytes.len() as _;
            header.msg_control = control.bytes.as_mut_ptr().cast();
            header.msg_iovlen = 1;
            header.msg_iov = slice;
        }
        // SAFETY: each of these headers points to live memory of the lengths that it gives, which nothing else uses.
        let result = unsafe { libc::recvmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), most as _, 0, ptr::null_mut()) };
        let count = count_or_error(result)?;
        received.is_drained = count < most;

        for (slot, header) in headers[..count].iter().enumerate() {
            let control = &mut controls[slot];
            control.len = header.msg_hdr.msg_controllen as _;
            let origin = Origin { from: addresses[slot].get(), to: control.destination() };
            let segment =
                control.find(libc::SOL_UDP, UDP_GRO).and_then(|size| Some(u32::from_ne_bytes(*size.first_chunk()?)));
            let segment = segment.filter(|&size| size > 0).map_or(SLOT, |size| size as usize);
            let mut start = slot * SLOT;
            let end = start + header.msg_len as usize;
            while end - start > segment {
                received.datagrams.push((origin, start..start + segment));
                start += segment;
            }
            received.datagrams.push((origin, start..end));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::Route;
    use std::net::UdpSocket;

    #[test]
    fn a_run_has_one_peer_and_one_size_but_for_a_shorter_last() {
        let bytes = [0; 40_000];
        let run_of = |sizes: &[usize]| {
            let datagrams: Vec<_> =
                sizes.iter().map(|&size| Outgoing { route: Route::default(), bytes: &bytes[..size] }).collect();
            run_len(&datagrams)
        };
        assert_eq!(run_of(&[9, 9, 5, 5]), 3);
        assert_eq!(run_of(&[9, 9, 10]), 2);
        assert_eq!(run_of(&[9, 0]), 1);
        assert_eq!(run_of(&[0, 0]), 1);
        assert_eq!(run_of(&[40_000, 40_000]), 1);
        let plain = Outgoing { route: Route::default(), bytes: &bytes[..9] };
        let address = SocketAddr::from(([127, 0, 0, 1], 1));
        for route in [Route::to(address), Route { from: Some(address.ip()), ..Route::default() }] {
            assert_eq!(run_len(&[plain, Outgoing { route, ..plain }]), 1);
        }
    }

    fn bind(batching: &mut Batching, host: &str) -> Socket {
        let socket = UdpSocket::bind((host, 0)).unwrap().into();
        batching.prepare(&socket);
        socket
    }

    /// Sends two datagrams, and returns whether they arrive as one run.
    fn goes_as_run(batching: &mut Batching, from: &Socket, to: &Socket, size: usize) -> bool {
        let to = UdpSocket::from(to.try_clone().unwrap());
        let datagram = Outgoing { route: Route::to(to.local_addr().unwrap()), bytes: &[0; 100][..size] };
        assert_eq!(batching.send(from, &[datagram; 2]).unwrap(), 2);
        let is_run = to.recv(&mut [0; 200]).unwrap() == 2 * size;
        if !is_run {
            assert_eq!(to.recv(&mut [0; 200]).unwrap(), size);
        }
        is_run
    }

    #[test]
    fn a_refused_run_limits_only_its_socket_and_destination() {
        let batching = &mut Batching::default();
        let [sender, narrow, wide] = ["127.0.0.1", "127.0.0.1", "127.0.0.2"].map(|host| bind(batching, host));
        if !batching.has_gso {
            return;
        }
        // The kernel refuses a run that would have no checksums.
        sockopt::set(&sender, libc::SOL_SOCKET, libc::SO_NO_CHECK, 1).unwrap();
        assert!(!goes_as_run(batching, &sender, &narrow, 100));
        sockopt::set(&sender, libc::SOL_SOCKET, libc::SO_NO_CHECK, 0).unwrap();
        assert!(goes_as_run(batching, &sender, &wide, 100));
        assert!(goes_as_run(batching, &wide, &narrow, 100));

        let _later = bind(batching, "127.0.0.1");
        assert!(!goes_as_run(batching, &sender, &narrow, 100));
        assert!(goes_as_run(batching, &sender, &narrow, 99));

        // As for a new socket with the same descriptor.
        batching.prepare(&sender);
        assert!(goes_as_run(batching, &sender, &narrow, 100));
    }

    #[test]
    fn only_so_many_limits_are_remembered() {
        let socket = bind(&mut Batching::default(), "127.0.0.1");
        let mut limits = SegmentLimits::default();
        for host in 0..3 * MOST_LIMITS as u32 {
            let datagram = Outgoing { route: Route::to(((127 << 24 | host).to_be_bytes(), 1).into()), bytes: &[0] };
            limits.set(&socket, &datagram, 0);
            assert!(!limits.allows(&socket, &datagram));
            assert!(limits.0.len() <= MOST_LIMITS);
        }
    }
}
