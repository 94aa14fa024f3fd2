//! Stream sockets, and where the platforms differ about them.

use super::inject::{self, Call};
use super::sockopt::optional;
use crate::driver::{Binding, Keepalive, SocketOptions};
use socket2::{SockAddr, Socket, TcpKeepalive, Type};
use std::io::{self, ErrorKind, IoSlice};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr};
use std::sync::Once;
use std::time::Duration;

/// A host written in C does not ignore SIGPIPE. Apple's older systems need a socket option too: see `prepare`.
#[cfg(unix)]
const SEND_FLAGS: i32 = libc::MSG_NOSIGNAL;
#[cfg(windows)]
const SEND_FLAGS: i32 = 0;

pub(super) fn listen(address: SocketAddr, binding: Binding, options: &SocketOptions) -> io::Result<Socket> {
    let socket = open(&address.into(), options)?;
    // Windows rebinds at once anyway, and there the option would let a second server steal the port.
    if cfg!(unix) {
        optional(socket.set_reuse_address(true))?;
    }
    if address.is_ipv6() {
        socket.set_only_v6(binding.v6_only)?;
    }
    socket.bind(&address.into()).map_err(|error| explain(error, address))?;
    socket.listen(match binding.backlog {
        // Windows stops at 200 unless the number is negated, which its headers call `SOMAXCONN_HINT`.
        backlog @ 201.. if cfg!(windows) => -(backlog.min(65_535) as i32),
        backlog => backlog.try_into().unwrap_or(i32::MAX),
    })?;
    Ok(socket)
}

/// Adds the likely cause to an error about `address`, where the OS's own words do not lead to it.
pub(super) fn explain(error: io::Error, address: SocketAddr) -> io::Error {
    let hint = match address {
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => {
            format!("a link-local address needs its interface, as in [{}%eth0]", v6.ip())
        }
        _ if cfg!(target_os = "macos")
            && error.kind() == ErrorKind::AddrInUse
            && [5000, 7000].contains(&address.port()) =>
        {
            "AirPlay Receiver has this port unless it is turned off".into()
        }
        _ => return error,
    };
    io::Error::new(error.kind(), format!("{error}; {hint}"))
}

pub(super) fn accept(
    listener: &Socket,
    adopted: bool,
    options: &SocketOptions,
) -> io::Result<(Socket, Option<SocketAddr>)> {
    let left = |error| io::Error::new(ErrorKind::ConnectionAborted, error);
    let accept = || inject::before(Call::Accept).and_then(|()| accept_raw(listener));
    #[cfg(unix)]
    let accept = || super::reserve::accept(listener, accept);
    let (socket, peer) =
        accept().map_err(|error| if is_connection_error(&error, listener) { left(error) } else { error })?;
    // Only Linux is known to pass every option down from the listener.
    if adopted || !cfg!(target_os = "linux") {
        set_no_inherit(&socket).and_then(|()| socket.set_nonblocking(true)).map_err(left)?;
        unless_peer_has_closed(set_stream_options(&socket, options)).map_err(left)?;
    }
    Ok((socket, peer.as_socket()))
}

/// macOS refuses options once the peer has closed. What that sent is still to be served, and needs none of them.
pub(super) fn unless_peer_has_closed(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::InvalidInput { Ok(()) } else { Err(error) })
}

/// Whether an error from `accept` is about the one connection, and not about the listener or the process.
fn is_connection_error(error: &io::Error, listener: &Socket) -> bool {
    use ErrorKind::{ConnectionReset, HostUnreachable, NetworkDown, NetworkUnreachable, NotConnected, TimedOut};
    #[cfg(target_os = "linux")]
    const OTHERS: &[i32] = &[libc::EPROTO, libc::ENOPROTOOPT, libc::EHOSTDOWN, libc::ENONET, libc::EOPNOTSUPP];
    #[cfg(not(target_os = "linux"))]
    const OTHERS: &[i32] = &[];
    // A socket of another type gives one of these for ever.
    let is_other =
        error.raw_os_error().is_some_and(|code| OTHERS.contains(&code)) && listener.r#type().ok() == Some(Type::STREAM);
    is_other
        || matches!(
            error.kind(),
            ConnectionReset | NotConnected | TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown
        )
}

pub(super) fn shutdown_write(socket: &Socket) -> io::Result<()> {
    let Err(error) = inject::before(Call::Shutdown).and_then(|()| socket.shutdown(Shutdown::Write)) else {
        return Ok(());
    };
    match socket.take_error()? {
        // After a reset the call itself says only "not connected"; the socket knows why.
        Some(cause) => Err(cause),
        // macOS says that too once the peer has closed properly.
        None if error.kind() == ErrorKind::NotConnected => Ok(()),
        None => Err(error),
    }
}

#[cfg(target_os = "linux")]
fn accept_raw(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)
}

/// Not `Socket::accept`, in which a client's failure to take an option would look like the listener's.
#[cfg(not(target_os = "linux"))]
fn accept_raw(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    listener.accept_raw()
}

#[cfg(unix)]
fn set_no_inherit(socket: &Socket) -> io::Result<()> {
    socket.set_cloexec(true)
}

#[cfg(windows)]
fn set_no_inherit(socket: &Socket) -> io::Result<()> {
    socket.set_no_inherit(true)
}

pub(super) fn connect(to: SocketAddr, from: Option<SocketAddr>, options: &SocketOptions) -> io::Result<Socket> {
    let socket = open(&to.into(), options)?;
    if let Some(from) = from {
        socket.bind(&from.into())?;
    }
    #[cfg(windows)]
    if to.ip().to_canonical().is_loopback() {
        send_one_syn(&socket);
    }
    match socket.connect(&to.into()) {
        Err(error) if !is_in_progress(&error) => Err(explain(error, to)),
        _ => Ok(socket),
    }
}

/// Windows answers a refusal by trying again for two seconds, which on loopback cannot help.
#[cfg(windows)]
fn send_one_syn(socket: &Socket) {
    // `TCP_INITIAL_RTO_PARAMETERS`: no round-trip time of our own, and no retransmissions.
    const PARAMETERS: [u8; 4] = [0xff, 0xff, 0xfe, 0];
    // Without it a refusal only comes later.
    let _ = super::sockopt::ioctl(
        socket,
        windows_sys::Win32::Networking::WinSock::SIO_TCP_INITIAL_RTO,
        &PARAMETERS,
        &mut [],
    );
}

#[cfg(unix)]
fn is_in_progress(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINPROGRESS | libc::EINTR))
}

#[cfg(windows)]
fn is_in_progress(error: &io::Error) -> bool {
    error.kind() == ErrorKind::WouldBlock
}

pub(super) fn is_connected(socket: &Socket) -> io::Result<bool> {
    let is_not_yet = |error: &io::Error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::NotConnected);
    // A server that has answered and then reset was reached. The reads will give its answer, and then the error.
    match socket.peek(&mut [MaybeUninit::uninit()]) {
        Ok(1..) => return Ok(true),
        Err(error) if !is_not_yet(&error) => return Err(error),
        _ => {}
    }
    if let Some(error) = socket.take_error()? {
        return Err(error);
    }
    // Asking for the peer's address would not do: Windows answers while it is still connecting.
    match socket.send_with_flags(&[], SEND_FLAGS) {
        Err(error) if is_not_yet(&error) => Ok(false),
        result => result.and_then(|_| refuse_itself(socket)).map(|()| true),
    }
}

/// If nothing listens on a local port, the system may pick that one for the source. The socket then hears itself.
fn refuse_itself(socket: &Socket) -> io::Result<()> {
    let ends = socket.local_addr().and_then(|local| Ok((local.as_socket(), socket.peer_addr()?.as_socket())));
    if !matches!(ends, Ok((Some(local), Some(peer))) if local == peer) {
        return Ok(());
    }
    // Otherwise it would keep the port from its server for a minute.
    reset_on_close(socket);
    Err(ErrorKind::ConnectionRefused.into())
}

pub(super) fn open(address: &SockAddr, options: &SocketOptions) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    prepare(&socket, options)?;
    Ok(socket)
}

/// What every socket of the loop needs, whoever made it.
pub(super) fn prepare(socket: &Socket, options: &SocketOptions) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    set_stream_options(socket, options)
}

fn set_stream_options(socket: &Socket, options: &SocketOptions) -> io::Result<()> {
    // Otherwise a peer's urgent byte is lost, or waits unread and keeps a level-triggered poller firing.
    optional(socket.set_out_of_band_inline(true))?;
    #[cfg(target_vendor = "apple")]
    socket.set_nosigpipe(true)?;
    configure(socket, options)
}

pub(super) fn configure(socket: &Socket, options: &SocketOptions) -> io::Result<()> {
    inject::before(Call::Configure)?;
    let fitted = |size: usize| size.min(i32::MAX as usize);
    optional(options.nodelay.map_or(Ok(()), |nodelay| socket.set_tcp_nodelay(nodelay)))?;
    optional(options.send_buffer.map_or(Ok(()), |size| socket.set_send_buffer_size(fitted(size))))?;
    optional(options.receive_buffer.map_or(Ok(()), |size| socket.set_recv_buffer_size(fitted(size))))?;
    if let Some(timeout) = options.delivery_timeout {
        // The stream works without it, and a warning for each would let peers flood the log.
        static WARNING: Once = Once::new();
        let result = set_delivery_timeout(socket, Some(timeout).filter(|&timeout| timeout != Duration::MAX));
        if let Err(error) = unless_peer_has_closed(result) {
            WARNING.call_once(|| log::warn!("`delivery_timeout` has no effect on this system: {error}"));
        }
    }
    optional(options.keepalive.map_or(Ok(()), |idle| set_keepalive(socket, Keepalive::after(idle))))
}

/// A lower `TCP_RTO_MAX_MS` would find a dead peer as soon while data is unacknowledged. But Linux then drops a closed
/// socket whose live peer has not read for 25 s, with the rest of its reply.
fn set_keepalive(socket: &Socket, keepalive: Option<Keepalive>) -> io::Result<()> {
    let Some(Keepalive { idle, interval }) = keepalive else { return socket.set_keepalive(false) };
    // Windows sets both times at once, and would take a missing interval for zero.
    let times = TcpKeepalive::new().with_time(idle).with_interval(interval);
    // Older systems and emulators have a fixed count.
    socket
        .set_tcp_keepalive(&times.clone().with_retries(Keepalive::PROBES))
        .or_else(|_| socket.set_tcp_keepalive(&times))
}

#[cfg(target_os = "linux")]
fn set_delivery_timeout(socket: &Socket, timeout: Option<Duration>) -> io::Result<()> {
    // Zero would mean the OS's own time.
    let longest = Duration::from_millis(i32::MAX as u64);
    socket.set_tcp_user_timeout(timeout.map(|timeout| timeout.clamp(Duration::from_millis(1), longest)))
}

/// These systems count whole seconds, with zero for their own time.
#[cfg(not(target_os = "linux"))]
fn set_delivery_timeout(socket: &Socket, timeout: Option<Duration>) -> io::Result<()> {
    const IPPROTO_TCP: i32 = 6;
    const TCP_RXT_CONNDROPTIME: i32 = 0x80;
    const TCP_MAXRT: i32 = 5;
    let seconds = timeout.map_or(0, |timeout| timeout.as_millis().div_ceil(1000).clamp(1, 86_400) as i32);
    if cfg!(target_vendor = "apple") {
        super::sockopt::set(socket, IPPROTO_TCP, TCP_RXT_CONNDROPTIME, seconds)
    } else if cfg!(windows) {
        super::sockopt::set(socket, IPPROTO_TCP, TCP_MAXRT, seconds)
    } else {
        Err(ErrorKind::Unsupported.into())
    }
}

pub(super) fn reset_on_close(socket: &Socket) {
    // This fails only on a connection that is gone already.
    let _ = socket.set_linger(Some(Duration::ZERO));
}

// On Linux the two calls that every echo makes are inlined system calls, which saves a mispredicted return each.

#[cfg(target_os = "linux")]
#[inline(always)]
pub(super) fn read(socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(rustix::net::recv(socket, buffer, rustix::net::RecvFlags::empty())?.0)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn read(mut socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
    io::Read::read(&mut socket, buffer)
}

#[inline(always)]
pub(super) fn write(socket: &Socket, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    inject::before(Call::Send)?;
    match slices {
        #[cfg(target_os = "linux")]
        [only] => Ok(rustix::net::send(socket, only, rustix::net::SendFlags::NOSIGNAL)?),
        _ => socket.send_vectored_with_flags(slices, SEND_FLAGS).map_err(name_write_error),
    }
}

fn name_write_error(error: io::Error) -> io::Error {
    // What macOS says to a write that meets the connection while it is being torn down.
    #[cfg(target_vendor = "apple")]
    if error.raw_os_error() == Some(libc::EPROTOTYPE) {
        return ErrorKind::ConnectionReset.into();
    }
    error
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub(super) fn unsent(socket: &Socket) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open, and this request writes one `int`, or nothing if it fails.
    unsafe { libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(socket), libc::TIOCOUTQ, &raw mut bytes) };
    bytes.try_into().unwrap_or(0)
}

#[cfg(target_vendor = "apple")]
#[allow(unsafe_code)]
pub(super) fn unsent(socket: &Socket) -> usize {
    let (mut bytes, mut size): (libc::c_int, _) = (0, size_of::<libc::c_int>() as libc::socklen_t);
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(socket);
    // SAFETY: the descriptor is open, and the call writes at most `size` bytes.
    unsafe { libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_NWRITE, (&raw mut bytes).cast(), &raw mut size) };
    bytes.try_into().unwrap_or(0)
}

#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
pub(super) fn unsent(_: &Socket) -> usize {
    0
}
