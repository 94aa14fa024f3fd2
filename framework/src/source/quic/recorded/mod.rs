//! QUIC in a loop that may be recorded. A replay has no keys, so the recording has no packets either.
//!
//! In a recorded loop, QUIC has the plain driver and deadlines of its own, as if it were part of the OS. What is recorded
//! is each [`Step`] that it takes on the loop's streams, and their calls to it, which pass `channels.rs`.

mod channels;
mod playback;

pub(super) use channels::{real_channel, real_session, wrap_channel, wrap_session};

use super::report::Change;
use super::{Arrival, Quic, QuicInfo, QuicOptions};
use crate::base::deadline::Deadlines;
use crate::base::endpoint::Endpoint;
use crate::base::error::{Error, Result};
use crate::base::table::{Index, Key};
use crate::buffer::MemoryBudget;
use crate::driver::replay::{Failure, Journal, Op, Source};
use crate::driver::{Event, Readable, SharedDriver, Token};
use crate::source::listener::{Listeners, QuicListener};
use crate::stream::Streams;
use crate::sync::remote::{Inbox, Notice, Remote};
use channels::RecordedSession;
use playback::Playback;
use serde::{Deserialize, Serialize};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

/// A recording has these by their order here.
#[derive(Serialize, Deserialize)]
enum Step {
    /// The end of one call from the loop, with its result.
    Done(bool),
    Accept {
        listener: Source,
        session: Source,
    },
    Stream {
        session: Source,
        channel: Source,
        is_two_way: bool,
    },
    /// The owner is to be told of this connection or stream.
    Announce(Source),
    Ready {
        source: Source,
        readable: bool,
        writable: bool,
    },
    Memory {
        source: Source,
        held: u32,
        freed: u32,
    },
    Close(Source),
    End(Source, Option<Failure>),
    CutShort(Source),
}

impl Step {
    fn put(self, journal: &Journal) {
        journal.put(Op::QuicChange, 0, &self, &[]);
    }
}

#[inline]
pub(super) fn note_change(streams: &Streams, key: Key, change: &Change) {
    let Some(journal) = streams.driver().journal() else { return };
    let source = journal.source(Token::Stream(key.index()));
    let narrow = |bytes: usize| bytes.try_into().unwrap_or(u32::MAX);
    let step = match *change {
        Change::Ready { readable, writable } => Step::Ready { source, readable, writable },
        Change::Memory { held, freed } => Step::Memory { source, held: narrow(held), freed: narrow(freed) },
        Change::Close => Step::Close(source),
        Change::CutShort => Step::CutShort(source),
        Change::End(ref error) => Step::End(source, error.as_ref().map(Failure::of)),
    };
    step.put(journal);
}

struct Recorded {
    journal: Rc<Journal>,
    /// For QUIC's name look-ups.
    inbox: Inbox,
    has_timers_to_check: bool,
    playback: Playback,
}

impl Recorded {
    /// Ends a real call.
    fn done(&self, quic: &Quic, result: bool) -> bool {
        Step::Done(result).put(&self.journal);
        self.journal.quic_deadline.set(quic.deadlines.next());
        result
    }

    #[inline(never)]
    fn has_output(&self, quic: &Quic) -> bool {
        self.journal.call(Op::QuicDue, 1, "", || quic.has_output()) == Some(true)
    }

    #[inline(never)]
    fn has_input(&self, quic: &Quic) -> bool {
        let journal = &*self.journal;
        let real = || {
            let is_late = || quic.deadlines.next().is_some_and(|deadline| deadline <= journal.inner.now());
            quic.has_input() || !journal.quic_events.borrow().is_empty() || !self.inbox.may_sleep() || is_late()
        };
        journal.call(Op::QuicDue, 0, "", real) == Some(true) || self.playback.has_work(journal)
    }
}

/// It has the methods of [`Quic`].
pub(crate) struct QuicSource {
    quic: Quic,
    /// Until then, each turn takes one branch for QUIC.
    has_begun: bool,
    journal: Option<Rc<Journal>>,
    /// From a recorded loop's first use of QUIC on.
    recorded: Option<Box<Recorded>>,
}

impl QuicSource {
    pub fn new(driver: SharedDriver, deadlines: Deadlines) -> Self {
        let Some(journal) = driver.journal() else {
            return Self { quic: Quic::new(driver, deadlines), has_begun: false, journal: None, recorded: None };
        };
        let mut quic = Quic::new(journal.inner.clone(), Deadlines::new(journal.inner.now()));
        quic.charges_handshakes = false;
        Self { quic, has_begun: false, journal: Some(journal.shared()), recorded: None }
    }

    fn begin(&mut self) {
        self.has_begun = true;
        if let Some(journal) = self.journal.take() {
            let inbox = Inbox::new(journal.inner.waker(), false);
            let playback = Playback::default();
            self.recorded = Some(Box::new(Recorded { journal, inbox, has_timers_to_check: false, playback }));
        }
    }

    #[inline(always)]
    pub fn has_input(&self) -> bool {
        self.has_begun
            && self.recorded.as_ref().map_or_else(|| self.quic.has_input(), |recorded| recorded.has_input(&self.quic))
    }

    #[inline(always)]
    pub fn has_output(&self) -> bool {
        self.has_begun
            && self.recorded.as_ref().map_or_else(|| self.quic.has_output(), |recorded| recorded.has_output(&self.quic))
    }

    pub fn on_event(&mut self, index: Index, readable: bool, writable: bool) {
        self.quic.on_event(index, readable, writable);
    }

    pub fn on_deadline(&mut self, index: Index, now: Instant, streams: &mut Streams) {
        self.quic.on_deadline(index, now, streams);
    }

    pub fn on_resolved(&mut self, key: Key, addresses: io::Result<Vec<SocketAddr>>) {
        self.quic.on_resolved(key, addresses);
    }

    pub fn begin_receiving(&mut self, is_short: bool) {
        if let Some(recorded) = &mut self.recorded {
            for event in recorded.journal.quic_events.take() {
                if let Event::Ready { token: Token::Quic(index), readable, writable } = event {
                    self.quic.on_event(index, readable != Readable::No, writable);
                }
            }
            while let Some(Notice::QuicResolved(key, addresses)) = recorded.inbox.next() {
                self.quic.on_resolved(key, addresses);
            }
            recorded.has_timers_to_check = true;
        }
        self.quic.begin_receiving(is_short);
    }

    #[inline]
    pub fn receive_one(&mut self, streams: &mut Streams, listeners: &Listeners) -> bool {
        let Self { quic, recorded: Some(recorded), .. } = self else {
            return self.quic.receive_one(streams, listeners);
        };
        if recorded.journal.is_replay() {
            return recorded.playback.play(&recorded.journal, streams, None);
        }
        if std::mem::take(&mut recorded.has_timers_to_check) {
            let now = quic.driver.now();
            while let Some(due) = quic.deadlines.first_due(quic.deadlines.nanos_at(now)) {
                quic.on_deadline(due.index, now, streams);
            }
        }
        let has_more = quic.receive_one(streams, listeners);
        recorded.done(quic, has_more)
    }

    pub fn next_arrival(&mut self, streams: &mut Streams, listeners: &mut Listeners) -> Option<Arrival> {
        let Some(recorded) = &mut self.recorded else { return self.quic.next_arrival(streams, listeners) };
        if recorded.journal.is_replay() {
            if recorded.playback.arrivals.is_empty() {
                recorded.playback.play(&recorded.journal, streams, Some(listeners));
            }
            return recorded.playback.arrivals.pop_front();
        }
        let arrival = self.quic.next_arrival(streams, listeners);
        if let Some(Arrival::Connection(key) | Arrival::Stream(key, _)) = &arrival {
            Step::Announce(recorded.journal.source(Token::Stream(key.index()))).put(&recorded.journal);
        }
        recorded.done(&self.quic, false);
        arrival
    }

    pub fn flush(&mut self, streams: &mut Streams) {
        match &mut self.recorded {
            None => self.quic.flush(streams),
            Some(recorded) if recorded.journal.is_replay() => {
                _ = recorded.playback.play(&recorded.journal, streams, None)
            }
            Some(recorded) => {
                self.quic.flush(streams);
                recorded.done(&self.quic, false);
            }
        }
    }

    pub fn listen(
        &mut self,
        listeners: &mut Listeners,
        owner: Index,
        place: crate::driver::UdpSource,
        tls: &rustls::ServerConfig,
        options: &QuicOptions,
        budget: MemoryBudget,
    ) -> Result<Key, Error> {
        self.begin();
        let Some(recorded) = &mut self.recorded else {
            return self.quic.listen(listeners, owner, place, tls, options, budget);
        };
        let journal = &*recorded.journal;
        if options.limit.is_some() || options.address_limit.is_some() {
            journal.stop("a QUIC listener has a limit that other listeners may share");
        }
        let mut real = None;
        let bound = journal.call(Op::Listen, 0, "", || {
            let key = real.insert(self.quic.listen(listeners, owner, place, tls, options, budget));
            let address =
                listeners.local_addr(*key.as_ref().map_err(Failure::of)?).map_err(|error| Failure::of(&error))?;
            Ok::<_, Failure>((journal.new_source(), Some(address)))
        });
        let bound = bound.unwrap_or_else(|| journal.absent().map_err(|error| Failure::of_io(&error)));
        let real = real.transpose()?;
        let (source, address) = bound.map_err(Failure::into_error)?;
        let key = real.unwrap_or_else(|| {
            let address = address.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
            journal.name_source(source, format_args!("the QUIC listener on {address}"));
            let key = listeners.add_quic(owner, QuicListener { address, _open: Box::new(()) });
            recorded.playback.listeners.retain(|_, (key, _)| listeners.owner(*key).is_some());
            recorded.playback.listeners.insert(source, (key, options.for_connections()));
            key
        });
        journal.bind(Token::Listener(key.index()), source);
        Ok(key)
    }

    pub fn connect(
        &mut self,
        streams: &mut Streams,
        remote: &Arc<Remote>,
        owner: Index,
        place: Endpoint,
        tls: Arc<rustls::ClientConfig>,
        options: &QuicOptions,
    ) -> Key {
        self.begin();
        let Some(recorded) = &mut self.recorded else {
            return self.quic.connect(streams, remote, owner, place, tls, options);
        };
        if recorded.journal.is_replay() {
            return recorded.playback.connect(&recorded.journal, streams, owner, options.for_connections());
        }
        let key = self.quic.connect(streams, &recorded.inbox.remote, owner, place, tls, options);
        recorded.done(&self.quic, false);
        key
    }

    pub fn open_quic_stream(
        &mut self,
        streams: &mut Streams,
        owner: Index,
        key: Key,
        is_two_way: bool,
    ) -> Result<Key, Error> {
        let Some(recorded) = &mut self.recorded else {
            return self.quic.open_quic_stream(streams, owner, key, is_two_way);
        };
        if recorded.journal.is_replay() {
            return recorded.playback.open_quic_stream(&recorded.journal, streams, owner, key, is_two_way);
        }
        self.quic.open_quic_stream(streams, owner, key, is_two_way).inspect(|_| _ = recorded.done(&self.quic, false))
    }

    pub fn quic_connection(streams: &Streams, key: Key) -> Option<Key> {
        channels::session_of(streams, key)
            .map(|session| session.place.key)
            .or_else(|| Quic::quic_connection(streams, key))
    }

    pub fn info(streams: &Streams, key: Key) -> Option<QuicInfo> {
        channels::session_of(streams, key).map_or_else(|| Quic::info(streams, key), RecordedSession::info)
    }
}
