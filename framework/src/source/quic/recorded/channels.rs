//! The connections and streams of a recorded loop, as its streams use them. A replay has no `real` ones.

use super::super::connection::{Connection, Role};
use super::super::info::QuicInfo;
use super::super::options::ConnectionSettings;
use super::super::stream::Stream;
use super::Step;
use crate::base::error::{Error, Result};
use crate::base::id::ListenerId;
use crate::base::table::Key;
use crate::driver::replay::{Failure, Journal, Op, Source};
use crate::driver::{CloseMode, Origin, Received, Token};
use crate::source::quic::seam::Directions;
use crate::stream::Channel;
use crate::stream::Kind;
use crate::stream::Session;
use crate::stream::Streams;
use std::any::Any;
use std::cell::Cell;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::rc::Rc;

/// No QUIC datagram is longer.
const LONGEST_DATAGRAM: usize = 65_535;

/// The place of a connection or a stream, in the loop and in the recording.
pub struct Place {
    journal: Rc<Journal>,
    pub source: Source,
    pub key: Key,
}

impl Place {
    /// For the next stream to be inserted.
    pub fn next(journal: &Journal, streams: &Streams, source: Source) -> Self {
        let key = streams.next_key();
        journal.bind(Token::Stream(key.index()), source);
        Self { journal: journal.shared(), source, key }
    }

    fn close(&self) {
        self.journal.close_source(self.journal.bind(Token::Stream(self.key.index()), 0));
    }

    fn query(&self, real: impl FnOnce() -> bool) -> Option<bool> {
        self.journal.call(Op::QuicQuery, self.source, "", real)
    }
}

pub struct RecordedSession {
    pub place: Place,
    pub real: Option<Rc<Connection>>,
    pub settings: ConnectionSettings,
    pub listener: Option<ListenerId>,
    /// The last that is known.
    pub peer: Cell<Option<SocketAddr>>,
}

pub struct RecordedChannel {
    pub place: Place,
    pub real: Option<Rc<Stream>>,
    pub session: Rc<RecordedSession>,
}

/// The connection that `key` is.
pub fn session_at(streams: &Streams, key: Key) -> Option<Rc<RecordedSession>> {
    let Kind::Session(session) = streams.get(key)?.kind() else { return None };
    (Rc::clone(session) as Rc<dyn Any>).downcast().ok()
}

/// The connection that `key` is, or is a stream of.
pub fn session_of(streams: &Streams, key: Key) -> Option<&RecordedSession> {
    (streams.get(key)?.kind().session()? as &dyn Any).downcast_ref()
}

/// For a connection or a stream that a handler opens.
pub fn open(journal: &Journal, parent: Source) -> io::Result<Source> {
    journal.open(Op::QuicOpen, parent, "", |_| Ok(())).map(|(source, ())| source)
}

/// `None` in a replay.
pub fn real_session(session: &dyn Any) -> Option<&Connection> {
    session
        .downcast_ref::<RecordedSession>()
        .map_or_else(|| session.downcast_ref(), |recorded| recorded.real.as_deref())
}

pub fn real_channel(channel: &dyn Any) -> Option<&Stream> {
    channel
        .downcast_ref::<RecordedChannel>()
        .map_or_else(|| channel.downcast_ref(), |recorded| recorded.real.as_deref())
}

pub fn wrap_session(streams: &Streams, connection: Rc<Connection>) -> Rc<dyn Session> {
    let Some(journal) = streams.driver().journal() else { return connection };
    let listener = if let Role::Server { listener, .. } = *connection.role.borrow() { Some(listener) } else { None };
    let source = match listener {
        Some(listener) => {
            let session = journal.new_source();
            Step::Accept { listener: journal.source(Token::Listener(listener.0.index())), session }.put(journal);
            session
        }
        None => open(journal, 0).unwrap_or(0),
    };
    let place = Place::next(journal, streams, source);
    let settings = connection.settings.clone();
    Rc::new(RecordedSession { place, real: Some(connection), settings, listener, peer: Cell::default() })
}

pub fn wrap_channel(streams: &Streams, stream: Rc<Stream>, directions: Directions) -> Rc<dyn Channel> {
    let Some(journal) = streams.driver().journal() else { return stream };
    let Some(session) = stream.connection.stream.get().and_then(|key| session_at(streams, key)) else { return stream };
    // One that a handler opens has no id yet.
    let source = if stream.id.get().is_some() {
        let channel = journal.new_source();
        Step::Stream { session: session.place.source, channel, is_two_way: directions == Directions::Both }
            .put(journal);
        channel
    } else {
        open(journal, session.place.source).unwrap_or(0)
    };
    Rc::new(RecordedChannel { place: Place::next(journal, streams, source), real: Some(stream), session })
}

impl RecordedSession {
    fn real(&self) -> &Connection {
        self.real.as_deref().expect("a replay makes no real call")
    }

    pub fn info(&self) -> Option<QuicInfo> {
        let Place { journal, source, .. } = &self.place;
        journal
            .call(Op::QuicInfo, *source, "", || self.real().info().map(QuicInfo::into_parts))?
            .map(QuicInfo::from_parts)
    }
}

impl Session for RecordedSession {
    fn peer(&self) -> Option<SocketAddr> {
        let Place { journal, source, .. } = &self.place;
        if let Some(peer) = journal.call(Op::PeerAddress, *source, "", || self.real().peer()) {
            self.peer.set(peer);
        }
        self.peer.get()
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.place.journal.local_addr_with(self.place.source, || self.real().local_addr())
    }

    fn receive(&self, received: &mut Received) -> bool {
        let Place { journal, source, .. } = &self.place;
        let Some(real) = &self.real else {
            let Some((Some(from), data)) = journal.take(Op::Receive, *source) else { return false };
            received.set(Origin { from, to: None }, &data[..data.len().min(LONGEST_DATAGRAM)]);
            return true;
        };
        let datagram = real.receive(received).then(|| received.first()).flatten();
        let (origin, data) = datagram.unzip();
        journal.put(Op::Receive, *source, &origin.map(|origin| origin.from), data.unwrap_or_default());
        datagram.is_some()
    }

    fn send(&self, datagram: &[u8]) -> Result<(), Error> {
        let Place { journal, source, .. } = &self.place;
        let sent =
            journal.call(Op::Control, *source, "", || self.real().send(datagram).map_err(|error| Failure::of(&error)));
        sent.unwrap_or(Ok(())).map_err(Failure::into_error)
    }

    fn unsent(&self) -> usize {
        self.place.journal.unsent_with(self.place.source, || self.real().unsent())
    }

    fn finish(&self, is_cut_short: bool) -> io::Result<()> {
        let finish = || self.real().finish(is_cut_short);
        self.place.journal.call_io(Op::EndOutput, self.place.source, "", finish).unwrap_or(Ok(()))
    }

    fn close(&self, is_clean: bool) {
        self.place.close();
        if let Some(real) = &self.real {
            real.close(is_clean);
        }
    }
}

impl RecordedChannel {
    fn real(&self) -> &Stream {
        self.real.as_deref().expect("a replay makes no real call")
    }
}

impl Channel for RecordedChannel {
    fn session(&self) -> &dyn Session {
        &*self.session
    }

    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.place.journal.read_with(self.place.source, buffer, |buffer| self.real().read(buffer))
    }

    fn may_have_input(&self) -> bool {
        self.place.query(|| self.real().may_have_input()).unwrap_or(true)
    }

    fn take_error(&self) -> Option<io::Error> {
        self.place.journal.take_error_with(self.place.source, || self.real().take_error())
    }

    fn is_closed_by_peer(&self) -> bool {
        self.place.query(|| self.real().is_closed_by_peer()).unwrap_or(false)
    }

    fn is_nearer_its_turn(&self) -> bool {
        self.place.query(|| self.real().is_nearer_its_turn()).unwrap_or(false)
    }

    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let total = slices.iter().map(|slice| slice.len()).sum();
        self.place.journal.offer(Op::Written, self.place.source, total, || self.real().write(slices))
    }

    fn unsent(&self) -> usize {
        self.place.journal.unsent_with(self.place.source, || self.real().unsent())
    }

    fn shutdown_write(&self) -> io::Result<()> {
        self.place
            .journal
            .call_io(Op::EndOutput, self.place.source, "", || self.real().shutdown_write())
            .unwrap_or(Ok(()))
    }

    fn close(&self, mode: CloseMode) {
        self.place.close();
        if let Some(real) = &self.real {
            real.close(mode);
        }
    }
}

/// How a recording keeps a `QuicInfo`.
type InfoParts = (std::time::Duration, u64, u64, Option<usize>, Option<Vec<u8>>, Vec<Vec<u8>>);

impl QuicInfo {
    pub(crate) fn into_parts(self) -> InfoParts {
        let chain = self.peer_certificates.iter().map(|certificate| certificate.to_vec()).collect();
        (self.rtt, self.sent_packets, self.lost_packets, self.max_datagram, self.protocol, chain)
    }

    pub(crate) fn from_parts((rtt, sent_packets, lost_packets, max_datagram, protocol, chain): InfoParts) -> Self {
        let peer_certificates = chain.into_iter().map(Into::into).collect();
        Self { rtt, sent_packets, lost_packets, max_datagram, protocol, peer_certificates }
    }
}
