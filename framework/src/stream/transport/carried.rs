//! Streams that have no descriptor, because other code on the loop carries them: a `Session` is a connection of many
//! streams, and a `Channel` is one of those. That code reports readiness as a driver does, with `Streams::on_ready`.

use crate::base::error::{Error, Result};
use crate::driver::{CloseMode, Received};
use std::any::Any;
use std::io::{self, IoSlice};
use std::net::SocketAddr;

/// Its input and output are unreliable datagrams.
pub(crate) trait Session: Any {
    fn peer(&self) -> Option<SocketAddr>;
    fn local_addr(&self) -> io::Result<SocketAddr>;
    /// Puts the next datagram in `received`. False if there is none.
    fn receive(&self, received: &mut Received) -> bool;
    fn send(&self, datagram: &[u8]) -> Result<(), Error>;
    /// The bytes of all its streams that the peer has not acknowledged.
    fn unsent(&self) -> usize;
    /// Closes its streams, or cuts them short. It would block until the peer has all of their output.
    fn finish(&self, is_cut_short: bool) -> io::Result<()>;
    fn close(&self, is_clean: bool);
}

/// Its methods are those of a socket in `Net`.
pub(crate) trait Channel: Any {
    fn session(&self) -> &dyn Session;
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize>;
    /// False once a read would block.
    fn may_have_input(&self) -> bool;
    fn take_error(&self) -> Option<io::Error>;
    /// Whether the peer has closed the channel's session. The input that the channel holds may still be complete.
    fn is_closed_by_peer(&self) -> bool;
    /// Whether it waits behind other channels, and those have moved since the last call.
    fn is_nearer_its_turn(&self) -> bool;
    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize>;
    /// The bytes that the peer has not acknowledged, and still may.
    fn unsent(&self) -> usize;
    fn shutdown_write(&self) -> io::Result<()>;
    fn close(&self, mode: CloseMode);
}
