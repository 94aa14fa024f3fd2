use listenfd::ListenFd;
use maypole::{Endpoint, Error, ListenOptions, ListenerId, Scope};
use socket2::SockRef;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::{env, io};

const FIRST_DESCRIPTOR: usize = 3;
/// Far more than any unit has. The count comes from the environment, and sizes a list.
const MOST_LISTENERS: usize = 4096;

/// A listening socket that was passed to the process at startup.
#[derive(Debug)]
pub struct PassedListener {
    name: String,
    socket: Socket,
}

#[derive(Debug)]
enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Socket {
    /// `Accept=yes` passes a connection, which `listenfd` takes for a listener.
    fn is_connected(&self) -> bool {
        let socket = match self {
            Self::Tcp(listener) => SockRef::from(listener),
            Self::Unix(listener) => SockRef::from(listener),
        };
        socket.peer_addr().is_ok()
    }
}

/// Takes the TCP and Unix listeners that were passed to this process through `LISTEN_FDS` and `LISTEN_PID`.
///
/// Fails if there are more than 4,096 descriptors, or if any of them is not such a listener.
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
    (0..passed.len())
        .map(|index| {
            Ok(PassedListener { socket: take(&mut passed, index)?, name: names.next().unwrap_or_default().into() })
        })
        .collect()
}

fn take(passed: &mut ListenFd, index: usize) -> io::Result<Socket> {
    let socket = match passed.take_tcp_listener(index) {
        Ok(listener) => listener.map(Socket::Tcp),
        Err(_) => passed.take_unix_listener(index).ok().flatten().map(Socket::Unix),
    };
    socket.filter(|socket| !socket.is_connected()).ok_or_else(|| {
        let descriptor = FIRST_DESCRIPTOR + index;
        let problem =
            format!("descriptor {descriptor} of LISTEN_FDS is no TCP or Unix listener; the unit needs ListenStream= and Accept=no");
        io::Error::new(io::ErrorKind::InvalidInput, problem)
    })
}

impl PassedListener {
    /// Returns the socket's `FileDescriptorName=`, or an empty string if it has none. The default is the name of its
    /// unit.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the socket's local address. A Unix socket with no file has an empty path.
    pub fn endpoint(&self) -> io::Result<Endpoint> {
        Ok(match &self.socket {
            Socket::Tcp(listener) => listener.local_addr()?.into(),
            Socket::Unix(listener) => Endpoint::unix(listener.local_addr()?.as_pathname().unwrap_or("".as_ref())),
        })
    }

    /// Adds the socket to the loop as a listener of the calling handler.
    ///
    /// After that listener closes, new clients wait until the program starts again.
    pub fn adopt(self, cx: &mut Scope, options: &ListenOptions) -> Result<ListenerId, Error> {
        match self.socket {
            Socket::Tcp(listener) => cx.adopt_listener(listener, options),
            Socket::Unix(listener) => cx.adopt_unix_listener(listener, options),
        }
    }
}
