//! Methods for listeners.

use super::Scope;
use crate::base::endpoint::Endpoint;
use crate::base::error::{Error, Result};
use crate::base::id::ListenerId;
use crate::runtime::recorded::taped;
use crate::stream::{ListenOptions, Transport};
use std::net::{SocketAddr, TcpListener};

/// # Listeners
///
/// If accepting fails, for example because file descriptors have run out, the error is passed to
/// [`on_error`](crate::Handler::on_error) at most once every 10 s. The listener retries when one of the loop's streams
/// closes, or after 100 ms.
impl<A: ?Sized> Scope<'_, A> {
    /// Listens for connections, each of which arrives in [`on_accept`](crate::Handler::on_accept).
    ///
    /// A host name is resolved synchronously, which blocks the loop. The listener binds to the first resolved address
    /// that belongs to this machine.
    ///
    /// A [Unix socket](Endpoint::unix) replaces a stale socket file left by a dead server. It never replaces a live
    /// socket or any other kind of file. The listener removes its socket file when it closes.
    pub fn listen(&mut self, at: impl Into<Endpoint>) -> Result<ListenerId, Error> {
        self.listen_with(at, &ListenOptions::new())
    }

    /// Like [`listen`](Self::listen), with options.
    pub fn listen_with(&mut self, at: impl Into<Endpoint>, options: &ListenOptions) -> Result<ListenerId, Error> {
        taped!(self.listen() => self.state.listeners.listen(self.me, &at.into(), options).map(ListenerId))
    }

    /// Adds an already bound TCP listener to the loop. The listener keeps its own backlog and v6-only setting.
    pub fn adopt_listener(&mut self, listener: TcpListener, options: &ListenOptions) -> Result<ListenerId, Error> {
        taped!(self.listen() => {
            self.state.listeners.adopt(self.me, listener.into(), Transport::Tcp, options).map(ListenerId)
        })
    }

    /// Adds an already bound Unix listener to the loop. It keeps its own backlog, and its socket file is not removed on
    /// close.
    #[cfg(unix)]
    pub fn adopt_unix_listener(
        &mut self,
        listener: std::os::unix::net::UnixListener,
        options: &ListenOptions,
    ) -> Result<ListenerId, Error> {
        taped!(self.listen() => {
            self.state.listeners.adopt(self.me, listener.into(), Transport::Unix, options).map(ListenerId)
        })
    }

    /// The address that a TCP listener is bound to, with the real port if it asked for 0.
    pub fn listener_addr(&self, listener: ListenerId) -> Result<SocketAddr, Error> {
        taped!(self.listener_addr(listener) => self.state.listeners.local_addr(listener.0))
    }

    /// Closes the listener. The streams that it accepted live on.
    pub fn close_listener(&mut self, listener: ListenerId) {
        taped!(self.close_listener(listener) => self.state.listeners.close(listener.0));
    }
}
