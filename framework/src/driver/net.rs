//! Non-blocking operations on sockets, each named by a token.

use super::{Binding, FileSender, Outgoing, Received, SocketOptions, Token, UdpBinding, UdpCommand};
use socket2::Socket;
use std::any::Any;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::path::Path;

pub(crate) const PEEK_SIZE: usize = 4 * 1024;

pub(crate) trait Net {
    fn listen(&self, token: Token, address: SocketAddr, binding: Binding, options: &SocketOptions) -> io::Result<()>;
    /// Closing it removes its file.
    fn listen_unix(&self, token: Token, path: &Path, binding: Binding, options: &SocketOptions) -> io::Result<()>;
    /// Returns the peer's address. `options` are those that the listener was made with.
    /// A client that has left already is `ConnectionAborted`.
    fn accept(&self, listener: Token, stream: Token, options: &SocketOptions) -> io::Result<Option<SocketAddr>>;

    fn connect(
        &self,
        token: Token,
        to: SocketAddr,
        from: Option<SocketAddr>,
        options: &SocketOptions,
    ) -> io::Result<()>;
    /// `WouldBlock` if the server's backlog is full.
    fn connect_unix(&self, token: Token, path: &Path, options: &SocketOptions) -> io::Result<()>;
    /// False while a connect is still under way.
    fn is_connected(&self, token: Token) -> io::Result<bool>;

    fn read(&self, token: Token, buffer: &mut [u8]) -> io::Result<usize>;
    /// Whether `read` would return bytes, or zero. True for a pipe whose thread has not been asked to look.
    fn has_input(&self, token: Token) -> bool;
    /// How many bytes a socket has to read, as far as `PEEK_SIZE`.
    fn unread(&self, token: Token) -> usize;
    /// What has broken the connection, if no other call has reported it.
    fn take_error(&self, token: Token) -> Option<io::Error>;
    fn write(&self, token: Token, slices: &[IoSlice<'_>]) -> io::Result<usize>;
    /// A way for a job to send a file to this socket with no copy, if there is one.
    fn file_sender(&self, token: Token) -> Option<FileSender>;
    /// Bytes that were written but have not reached the peer; zero where the OS does not say.
    fn unsent(&self, token: Token) -> usize;
    /// A pipe with a thread would block until that is done, and then raises an event.
    fn shutdown_write(&self, token: Token) -> io::Result<()>;

    fn bind_udp(&self, token: Token, at: SocketAddr, binding: &UdpBinding, options: &SocketOptions) -> io::Result<()>;
    fn adopt_udp(&self, token: Token, socket: Socket, binding: &UdpBinding, options: &SocketOptions) -> io::Result<()>;
    fn control_udp(&self, token: Token, command: UdpCommand) -> io::Result<()>;
    /// Returns how many of the first `datagrams` were sent, which is at least one. An error is about the first.
    fn send(&self, token: Token, datagrams: &[Outgoing<'_>]) -> io::Result<usize>;
    /// Replaces what `received` holds with at least one datagram, and with about `most` at most.
    /// `ConnectionRefused` is about something that was sent earlier.
    fn receive(&self, token: Token, received: &mut Received, most: usize) -> io::Result<()>;

    fn configure(&self, token: Token, options: &SocketOptions) -> io::Result<()>;
    fn local_addr(&self, token: Token) -> io::Result<SocketAddr>;

    fn adopt(&self, token: Token, socket: Socket, options: &SocketOptions) -> io::Result<()>;
    fn release(&self, token: Token) -> io::Result<Socket>;
    /// A second descriptor for a listening socket, where that can be had.
    fn duplicate(&self, _: Token) -> Option<Socket> {
        None
    }

    /// Takes the socket out as it is, for `attach` on any loop.
    fn detach(&self, token: Token) -> io::Result<Detached>;
    fn attach(&self, token: Token, socket: Detached);
    /// Does nothing if the token has no socket.
    fn close(&self, token: Token, mode: CloseMode);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CloseMode {
    /// The OS goes on to deliver what it holds.
    Fin,
    Reset,
}

/// A socket between two loops. Dropping it closes it.
pub(crate) type Detached = Box<dyn Any + Send>;

/// What a handler does to a stream, which a replay checks. A recording has these by their order here.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "record", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Output {
    Write,
    Datagram(SocketAddr),
    ShutdownWrite,
    Close,
    Abort,
}
