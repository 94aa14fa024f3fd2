//! Giving a connection away: to its owner as a socket, or to a handler on any loop.

use super::Streams;
use super::close::CloseReason;
use super::conn::{Conn, Phase, Stream};
use super::kind::Kind;
use super::kind::socket::accept_socket;
use super::options::{Settings, Transport};
use super::schedule::Pending;
use crate::base::error::{Error, Result};
use crate::base::id::ListenerId;
use crate::base::table::{Index, Key};
use crate::driver::{CloseMode, Detached, Token};
use crate::mailbox::shared::{MailboxShared, SystemMessage};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

/// A connection between two loops. Dropping it closes it.
pub(crate) struct DetachedStream {
    /// `None` once it is attached again.
    socket: Option<Detached>,
    settings: Arc<Settings>,
    peer: Option<SocketAddr>,
    unread: Vec<u8>,
    /// The listener that has just accepted it, if no handler has had it yet.
    pub listener: Option<ListenerId>,
}

impl DetachedStream {
    /// Accepts a connection that is not to stay on this loop.
    pub fn accept(streams: &Streams, listener: Key, settings: &Arc<Settings>) -> io::Result<Box<Self>> {
        let peer = accept_socket(streams, Token::Listener(listener.index()), settings)?;
        let socket =
            streams.driver().detach(streams.next_token()).inspect_err(|_| settings.leave_address_limit(peer))?;
        Ok(Box::new(Self {
            socket: Some(socket),
            settings: settings.clone(),
            peer,
            unread: Vec::new(),
            listener: Some(ListenerId(listener)),
        }))
    }

    pub fn attach(&mut self, streams: &mut Streams, owner: Index) -> Option<Key> {
        streams.driver().attach(streams.next_token(), self.socket.take()?);
        let stream = Stream::new(self.settings.clone(), Kind::connected(self.settings.transport, self.peer));
        Some(streams.insert(owner, stream, |conn| {
            conn.stream.pipeline.save(0, &self.unread, &conn.shared.pool);
            conn.begin();
            match self.listener {
                None => conn.announce(Pending::ADOPTED),
                Some(_) => conn.add_layers(&self.settings.layers),
            }
        }))
    }
}

impl Drop for DetachedStream {
    fn drop(&mut self) {
        if self.socket.take().is_some() {
            self.settings.leave_limits(|| self.peer);
        }
    }
}

impl Conn<'_> {
    pub fn release(&mut self) -> Result<(), Error> {
        self.check_open()?;
        if self.stream.settings.transport != Transport::Tcp {
            return Err(Error::invalid(format_args!("cannot release {}: it is not a TCP connection", self.id())));
        }
        self.begin_release("release")
    }

    pub fn move_to(&mut self, new_owner: &Arc<MailboxShared>) -> Result<(), Error> {
        if new_owner.is_closed() {
            return Err(Error::gone(new_owner.id));
        }
        self.check_open()?;
        self.begin_release("move")?;
        self.set_destination(new_owner.clone());
        Ok(())
    }

    fn begin_release(&mut self, verb: &str) -> Result<(), Error> {
        let stream = &*self.stream;
        let problem = if stream.kind.session().is_some() {
            "it shares its socket, as all of QUIC does"
        } else if !stream.kind.is_connection() {
            "it is not a connection"
        } else if stream.pipeline.layers().is_some() {
            "it has a layer, such as TLS, which cannot leave its loop; use `hand_over` within one loop, or \
                 `ListenOptions::deal_to` to choose the loop before any layer is added"
        } else if stream.kind.is_connecting() {
            "it is still connecting"
        } else if !stream.output.takes_writes() {
            "it can no longer be written to"
        } else {
            self.wind_down(Phase::Releasing);
            return Ok(());
        };
        Err(Error::invalid(format_args!("cannot {verb} {}: {problem}", self.id())))
    }

    /// The stream has been flushed.
    pub(super) fn finish_release(&mut self) {
        let unread = self.stream.pipeline.undelivered().to_vec();
        let reason = match self.take_destination() {
            Some(new_owner) => self.send_to(&new_owner, unread).map(|()| CloseReason::Moved),
            None => match self.shared.driver.release(self.token()) {
                Ok(socket) => Ok(CloseReason::Released { socket: socket.into(), unread }),
                Err(error) => Err(Error::io("cannot release the socket", error)),
            },
        };
        self.set_reason(reason.unwrap_or_else(CloseReason::Failed));
        self.end(CloseMode::Fin);
    }

    fn send_to(&mut self, new_owner: &MailboxShared, unread: Vec<u8>) -> Result<(), Error> {
        if !Arc::ptr_eq(&new_owner.remote, &self.shared.remote) {
            self.shared.driver.end_recording("a stream moves to another loop");
        }
        if !new_owner.remote.admits(|| "a stream comes from another loop") {
            return Err(Error::gone(new_owner.id));
        }
        let socket = self.shared.driver.detach(self.token());
        let detached = DetachedStream {
            socket: Some(socket.map_err(|error| Error::io("cannot move the stream", error))?),
            settings: self.stream.settings.clone(),
            peer: self.stream.kind.peer(),
            unread,
            listener: None,
        };
        // Its places under the limits go with it.
        let settings = Arc::make_mut(&mut self.stream.settings);
        settings.limit = None;
        settings.address_limit = None;
        new_owner.post(SystemMessage::Stream(Box::new(detached))).map_err(|_| Error::gone(new_owner.id))
    }
}
