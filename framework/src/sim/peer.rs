//! The far ends of connections, worked by a test's own lines.

use super::Sim;
use crate::base::endpoint::{Endpoint, Place};
use crate::driver::CloseMode;
use crate::driver::Route;
use crate::driver::sim::{SocketId, World};
use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::{fmt, io};

/// # Scripted peers
impl Sim {
    /// Connects a scripted client from the tester, as in `sim.connect("server:7000")`.
    ///
    /// Unlike another host, it also reaches a listener that is bound to loopback.
    ///
    /// # Panics
    /// If `to` is not the address of a host.
    #[track_caller]
    pub fn connect(&mut self, to: impl Into<Endpoint>) -> Peer {
        self.connect_script(None, to.into())
    }

    /// Like [`connect`](Self::connect), but from the address `from`, which is added to the tester's addresses. Port 0
    /// picks a free port.
    ///
    /// # Panics
    /// Also if `from` is in use, or is another host's.
    #[track_caller]
    pub fn connect_from(&mut self, from: SocketAddr, to: impl Into<Endpoint>) -> Peer {
        self.connect_script(Some(from), to.into())
    }

    #[track_caller]
    fn connect_script(&mut self, from: Option<SocketAddr>, to: Endpoint) -> Peer {
        let mut world = self.world.borrow_mut();
        let connected = address_of(&world, &to).and_then(|to| world.connect_script(from, to));
        match connected {
            Ok(id) => Peer(Scripted { world: self.world.clone(), id }),
            Err(error) => panic!("cannot connect to {to}: {error}"),
        }
    }

    /// Listens on `tester:port`, for testing a handler that connects.
    ///
    /// # Panics
    /// If the port is taken.
    #[track_caller]
    pub fn listen(&mut self, port: u16) -> PeerListener {
        match self.world.borrow_mut().listen_for_script(port) {
            Ok(id) => PeerListener(Scripted { world: self.world.clone(), id }),
            Err(error) => panic!("cannot listen on tester:{port}: {error}"),
        }
    }

    /// Opens a scripted UDP socket on `tester:port`. Port 0 takes any that is free.
    ///
    /// # Panics
    /// If the port is taken.
    #[track_caller]
    pub fn bind_udp(&mut self, port: u16) -> UdpPeer {
        match self.world.borrow_mut().bind_for_script(port) {
            Ok(id) => UdpPeer(Scripted { world: self.world.clone(), id }),
            Err(error) => panic!("cannot bind UDP to tester:{port}: {error}"),
        }
    }
}

fn address_of(world: &World, to: &Endpoint) -> io::Result<SocketAddr> {
    let addresses = match &to.0 {
        Place::Addresses(addresses) => addresses.clone(),
        Place::Name(name) => world.resolve(name)?,
        Place::Unix(_) => return Err(io::Error::other("a Unix socket cannot be simulated")),
    };
    match *addresses.last().ok_or(io::ErrorKind::NotFound)? {
        to if to.ip().is_loopback() || to.ip().is_unspecified() => {
            Err(io::Error::other(format!("that is the tester itself; name the host, as in \"server:{}\"", to.port())))
        }
        to => Ok(to),
    }
}

struct Scripted {
    world: Rc<RefCell<World>>,
    id: SocketId,
}

impl Scripted {
    fn with<T>(&self, operation: impl FnOnce(&mut World, SocketId) -> T) -> T {
        operation(&mut self.world.borrow_mut(), self.id)
    }
}

impl Drop for Scripted {
    fn drop(&mut self) {
        self.with(|world, id| world.close(id, CloseMode::Fin));
    }
}

impl fmt::Debug for Scripted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with(|world, id| world.local_addr(id)).map_or(Ok(()), |address| address.fmt(f))
    }
}

/// One end of a connection, controlled by the test. It reads everything that arrives, and never blocks.
///
/// Dropping it closes it, after what was written.
#[derive(Debug)]
#[must_use = "dropping it closes the connection"]
pub struct Peer(Scripted);

impl Peer {
    /// Queues `data`, which travels while the simulation runs. Once the output has ended this does nothing.
    pub fn write(&self, data: impl AsRef<[u8]>) {
        let data = data.as_ref();
        self.0.with(|world, id| world.write_for_script(id, data));
    }

    /// What has arrived since the last call.
    pub fn take(&self) -> Vec<u8> {
        self.0.with(World::take_transcript)
    }

    /// [`take`](Self::take) as text, with U+FFFD for what is not UTF-8.
    pub fn take_text(&self) -> String {
        String::from_utf8_lossy(&self.take()).into_owned()
    }

    /// How many written bytes have not arrived yet.
    pub fn in_transit(&self) -> usize {
        self.0.with(World::peer_status).unsent
    }

    /// Whether the other end has finished sending, and all of that has been read.
    pub fn has_eof(&self) -> bool {
        self.0.with(World::peer_status).has_eof
    }

    /// Why the connection broke, if it has.
    pub fn error(&self) -> Option<io::ErrorKind> {
        self.0.with(World::peer_status).error
    }

    /// Stops reading, so that the buffers fill.
    pub fn pause(&self) {
        self.0.with(|world, id| world.pause_script(id, true));
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.0.with(|world, id| world.pause_script(id, false));
    }

    /// Half-closes, after what was written.
    pub fn shutdown_write(&self) {
        self.0.with(World::finish_sending);
    }

    /// Resets the connection.
    pub fn abort(self) {
        self.0.with(|world, id| world.close(id, CloseMode::Reset));
    }
}

/// A scripted server. Made by [`Sim::listen`].
#[derive(Debug)]
#[must_use = "dropping it stops listening"]
pub struct PeerListener(Scripted);

impl PeerListener {
    /// The next client that has connected.
    pub fn accept(&self) -> Option<Peer> {
        self.0.with(World::accept_script).map(|id| Peer(Scripted { world: self.0.world.clone(), id }))
    }
}

/// A scripted UDP socket, whose buffers never fill. Made by [`Sim::bind_udp`].
#[derive(Debug)]
#[must_use = "dropping it closes the socket"]
pub struct UdpPeer(Scripted);

impl UdpPeer {
    /// Sends one datagram, which travels while the simulation runs.
    ///
    /// # Panics
    /// If `to` is not the address of a host or a group, or `data` has more than 65,507 bytes.
    #[track_caller]
    pub fn send_to(&self, to: impl Into<Endpoint>, data: impl AsRef<[u8]>) {
        let to = to.into();
        let data = data.as_ref();
        assert!(data.len() <= 65_507, "a datagram has at most 65507 bytes, not {}", data.len());
        if let Err(error) = self.0.with(|world, id| world.send_datagram(id, Route::to(address_of(world, &to)?), data)) {
            panic!("cannot send to {to}: {error}");
        }
    }

    /// The datagrams that have arrived since the last call, each with its sender.
    pub fn take(&self) -> Vec<(SocketAddr, Vec<u8>)> {
        std::iter::from_fn(|| self.0.with(World::receive_datagram).ok())
            .map(|(origin, bytes)| (origin.from, bytes))
            .collect()
    }
}
