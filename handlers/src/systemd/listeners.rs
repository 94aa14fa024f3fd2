use listenfd::ListenFd;
use maypole::{Endpoint, Error, ErrorKind, ListenOptions, ListenerId, Scope};
use socket2::{SockRef, Socket};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::UnixListener;
use std::{env, io};

const FIRST_DESCRIPTOR: usize = 3;
/// Far more than any unit has. The count comes from the environment, and sizes a list.
const MOST_LISTENERS: usize = 4096;

/// A socket that was passed to the process at startup.
#[derive(Debug)]
pub struct PassedListener {
    name: String,
    descriptor: usize,
    socket: PassedSocket,
}

/// The kinds of socket that a loop can serve.
#[derive(Debug)]
#[non_exhaustive]
pub enum PassedSocket {
    /// From `ListenStream=` with a port.
    Tcp(TcpListener),
    /// From `ListenStream=` with a path or an abstract name.
    Unix(UnixListener),
    /// From `ListenDatagram=` with a port. Give it to [`Scope::adopt_udp`], or to `adopt_quic_listener`.
    Udp(UdpSocket),
    /// One TCP client, from `Accept=yes`. Give it to [`Scope::adopt`].
    Connection(TcpStream),
}

/// Takes the sockets that were passed to this process through `LISTEN_FDS` and `LISTEN_PID`.
///
/// Fails if there are more than 4,096 descriptors, or if any of them is not a [`PassedSocket`].
///
/// This removes both variables from the environment, so call it before starting any thread.
pub fn take_listeners() -> io::Result<Vec<PassedListener>> {
    let is_ours = env::var("LISTEN_PID").is_ok_and(|pid| pid.parse() == Ok(std::process::id()));
    let Some(count) = env::var("LISTEN_FDS").ok().filter(|_| is_ours) else { return Ok(Vec::new()) };
    if !count.parse().is_ok_and(|count: usize| count <= MOST_LISTENERS) {
        let problem = format!("LISTEN_FDS is {count:?}, and not a number from 0 to {MOST_LISTENERS}");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
    }
    let names = env::var("LISTEN_FDNAMES").unwrap_or_default();
    let mut names = names.split(':');
    let mut passed = ListenFd::from_env();
    let mut all = Vec::new();
    for index in 0..passed.len() {
        let descriptor = FIRST_DESCRIPTOR + index;
        let Some(socket) = take(&mut passed, index) else {
            let problem = format!(
                "descriptor {descriptor} of LISTEN_FDS is neither a TCP or UDP socket nor a Unix stream listener"
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        };
        all.push(PassedListener { name: names.next().unwrap_or_default().into(), descriptor, socket });
    }
    Ok(all)
}

fn take(passed: &mut ListenFd, index: usize) -> Option<PassedSocket> {
    // `listenfd` takes a connection for a listener.
    if let Ok(Some(listener)) = passed.take_tcp_listener(index) {
        return Some(if is_listening((&listener).into()) {
            PassedSocket::Tcp(listener)
        } else {
            PassedSocket::Connection(Socket::from(listener).into())
        });
    }
    if let Ok(Some(socket)) = passed.take_udp_socket(index) {
        return Some(PassedSocket::Udp(socket));
    }
    let listener = passed.take_unix_listener(index).ok()??;
    is_listening((&listener).into()).then_some(PassedSocket::Unix(listener))
}

/// A connection that has been reset has no peer either, so this asks the system where that can tell.
fn is_listening(socket: SockRef<'_>) -> bool {
    #[cfg(target_os = "linux")]
    if let Ok(is_listener) = socket.is_listener() {
        return is_listener;
    }
    socket.peer_addr().is_err()
}

impl PassedListener {
    /// Returns the socket's `FileDescriptorName=`, or an empty string if it has none. The default is the name of its
    /// unit.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the socket, to look at its kind.
    pub fn socket(&self) -> &PassedSocket {
        &self.socket
    }

    /// Returns the socket, for the kinds that [`adopt`](Self::adopt) does not take.
    pub fn into_socket(self) -> PassedSocket {
        self.socket
    }

    /// Returns the socket's local address. A Unix socket with no file has an empty path.
    pub fn endpoint(&self) -> io::Result<Endpoint> {
        Ok(match &self.socket {
            PassedSocket::Tcp(listener) => listener.local_addr()?.into(),
            PassedSocket::Unix(listener) => Endpoint::unix(listener.local_addr()?.as_pathname().unwrap_or("".as_ref())),
            PassedSocket::Udp(socket) => socket.local_addr()?.into(),
            PassedSocket::Connection(socket) => socket.local_addr()?.into(),
        })
    }

    /// Adds a TCP or Unix listener to the loop, for the calling handler. Fails for any other kind of socket.
    ///
    /// After that listener closes, new clients wait until the program starts again.
    pub fn adopt(self, cx: &mut Scope, options: &ListenOptions) -> Result<ListenerId, Error> {
        let problem = match self.socket {
            PassedSocket::Tcp(listener) => return cx.adopt_listener(listener, options),
            PassedSocket::Unix(listener) => return cx.adopt_unix_listener(listener, options),
            PassedSocket::Udp(_) => "a UDP socket; the unit needs ListenStream=",
            PassedSocket::Connection(_) => "one client's connection; the unit needs Accept=no",
        };
        let message = format_args!("descriptor {} of LISTEN_FDS is no listener, but {problem}", self.descriptor);
        Err(Error::new(ErrorKind::Io(io::ErrorKind::InvalidInput), message))
    }
}
