//! A connection between two loops.

use crate::base::id::ListenerId;
use crate::driver::{Detached, SharedDriver, Token};
use crate::stream::limits::Usage;
use crate::stream::options::Settings;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;

/// Dropping it closes it.
pub(crate) struct DetachedStream {
    /// `None` once it is attached again.
    socket: Option<Detached>,
    settings: Arc<Settings>,
    peer: Option<SocketAddr>,
    unread: Vec<u8>,
    /// The listener that has just accepted it, if no handler has had it yet.
    listener: Option<ListenerId>,
    pub usage: Option<Box<Usage>>,
}

impl DetachedStream {
    pub fn new(
        socket: Detached,
        settings: Arc<Settings>,
        peer: Option<SocketAddr>,
        unread: Vec<u8>,
        listener: Option<ListenerId>,
    ) -> Box<Self> {
        Box::new(Self { socket: Some(socket), settings, peer, unread, listener, usage: None })
    }

    pub fn listener(&self) -> Option<ListenerId> {
        self.listener
    }

    /// Gives the socket to `driver`. Returns its settings, its peer and its unread input.
    pub fn attach(
        &mut self,
        driver: &SharedDriver,
        token: Token,
    ) -> Option<(Arc<Settings>, Option<SocketAddr>, Vec<u8>)> {
        driver.attach(token, self.socket.take()?);
        Some((self.settings.clone(), self.peer, mem::take(&mut self.unread)))
    }
}

impl Drop for DetachedStream {
    fn drop(&mut self) {
        if self.socket.take().is_some() {
            self.settings.leave_limits(|| self.peer);
        }
    }
}
