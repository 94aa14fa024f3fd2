//! UDP sockets.

#[cfg(target_os = "linux")]
use super::sockopt::optional;
use super::{control, socket};
use crate::driver::{Interface, SocketOptions, UdpBinding, UdpCommand};
use socket2::{Domain, Socket, Type};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// That of every system. An option is set only if it differs, so that a system without it fails only those who ask.
const DEFAULT_MULTICAST_TTL: u8 = 1;

pub(super) fn bind(address: SocketAddr, binding: &UdpBinding, options: &SocketOptions) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    prepare(&socket, address, binding, options)?;
    if binding.broadcast {
        socket.set_broadcast(true)?;
    }
    if binding.is_shared {
        socket.set_reuse_address(true)?;
        // There the first option is not enough for two sockets to receive one broadcast.
        #[cfg(target_vendor = "apple")]
        socket.set_reuse_port(true)?;
    }
    if address.is_ipv4() { configure_v4(&socket, binding) } else { configure_v6(&socket, binding) }?;
    socket.bind(&address.into()).map_err(|error| socket::explain(error, address))?;
    Ok(socket)
}

/// What every UDP socket of the loop needs, whoever has bound it.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(super) fn prepare(
    socket: &Socket,
    address: SocketAddr,
    binding: &UdpBinding,
    options: &SocketOptions,
) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    // macOS sends no datagram that is larger than the buffer, which starts at 9 KiB.
    if cfg!(target_vendor = "apple") {
        socket.set_send_buffer_size(128 * 1024)?;
    }
    socket::configure(socket, options)?;
    #[cfg(target_os = "linux")]
    if binding.is_unfragmented {
        forbid_fragments(socket, address.is_ipv6())?;
    }
    if address.ip().to_canonical().is_unspecified() {
        control::ask_for_destinations(socket, address.is_ipv6());
    }
    Ok(())
}

/// An IPv6 socket can send over IPv4 too.
#[cfg(target_os = "linux")]
fn forbid_fragments(socket: &Socket, is_v6: bool) -> io::Result<()> {
    if is_v6 {
        optional(super::sockopt::set(socket, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE))?;
    }
    optional(super::sockopt::set(socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE))
}

fn configure_v4(socket: &Socket, binding: &UdpBinding) -> io::Result<()> {
    limit_reach_v4(socket, binding)?;
    match binding.multicast_interface {
        Interface::Any => Ok(()),
        interface => socket.set_multicast_if_v4(&v4(interface)?),
    }
}

fn limit_reach_v4(socket: &Socket, binding: &UdpBinding) -> io::Result<()> {
    binding.ttl.map_or(Ok(()), |hops| socket.set_ttl_v4(hops.into()))?;
    if binding.multicast_ttl != DEFAULT_MULTICAST_TTL {
        socket.set_multicast_ttl_v4(binding.multicast_ttl.into())?;
    }
    if !binding.multicast_loop {
        socket.set_multicast_loop_v4(false)?;
    }
    // Otherwise it would receive every group that any socket of the machine has joined.
    #[cfg(target_os = "linux")]
    optional(socket.set_multicast_all_v4(false))?;
    Ok(())
}

fn configure_v6(socket: &Socket, binding: &UdpBinding) -> io::Result<()> {
    socket.set_only_v6(binding.v6_only)?;
    // Linux has separate settings for what the socket sends over IPv4.
    if cfg!(target_os = "linux") && !binding.v6_only {
        // Only IPv6 allows zero hops.
        limit_reach_v4(socket, &UdpBinding { ttl: binding.ttl.map(|hops| hops.max(1)), ..*binding })?;
    }
    binding.ttl.map_or(Ok(()), |hops| socket.set_unicast_hops_v6(hops.into()))?;
    if binding.multicast_ttl != DEFAULT_MULTICAST_TTL {
        socket.set_multicast_hops_v6(binding.multicast_ttl.into())?;
    }
    if !binding.multicast_loop {
        socket.set_multicast_loop_v6(false)?;
    }
    #[cfg(target_os = "linux")]
    optional(socket.set_multicast_all_v6(false))?;
    match binding.multicast_interface {
        Interface::Any => Ok(()),
        interface => socket.set_multicast_if_v6(v6(interface)?),
    }
}

fn v4(interface: Interface) -> io::Result<Ipv4Addr> {
    match interface {
        Interface::Any => Ok(Ipv4Addr::UNSPECIFIED),
        Interface::Address(address) => Ok(address),
        Interface::Index(_) => Err(io::Error::new(ErrorKind::InvalidInput, "IPv4 names an interface by its address")),
    }
}

fn v6(interface: Interface) -> io::Result<u32> {
    match interface {
        Interface::Any => Ok(0),
        Interface::Index(index) => Ok(index),
        Interface::Address(_) => Err(io::Error::new(ErrorKind::InvalidInput, "IPv6 names an interface by its index")),
    }
}

pub(super) fn command(socket: &Socket, command: UdpCommand) -> io::Result<()> {
    match command {
        UdpCommand::Connect(peer) => socket.connect(&peer.into()),
        UdpCommand::Join(IpAddr::V4(group), interface) => socket.join_multicast_v4(&group, &v4(interface)?),
        UdpCommand::Join(IpAddr::V6(group), interface) => socket.join_multicast_v6(&group, v6(interface)?),
        UdpCommand::Leave(IpAddr::V4(group), interface) => socket.leave_multicast_v4(&group, &v4(interface)?),
        UdpCommand::Leave(IpAddr::V6(group), interface) => socket.leave_multicast_v6(&group, v6(interface)?),
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_socket_of_both_families_limits_its_ipv4_datagrams_too() {
        let Ok(socket) = Socket::new(Domain::IPV6, Type::DGRAM, None) else { return };
        let binding = UdpBinding { ttl: Some(3), multicast_ttl: 2, multicast_loop: false, ..UdpBinding::default() };
        configure_v6(&socket, &binding).unwrap();
        assert_eq!((socket.ttl_v4().unwrap(), socket.multicast_ttl_v4().unwrap()), (3, 2));
        assert!(!socket.multicast_loop_v4().unwrap());
    }

    #[test]
    fn ipv4_refuses_zero_hops() {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
        assert!(configure_v4(&socket, &UdpBinding { ttl: Some(0), ..UdpBinding::default() }).is_err());
    }
}
