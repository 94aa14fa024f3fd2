//! What takes QUIC's place in a replay. It does to the loop's streams what the recording says.

use super::super::Arrival;
use super::super::options::ConnectionSettings;
use super::super::report::Change;
use super::Step;
use super::channels::{self, Place, RecordedChannel, RecordedSession, session_at, session_of};
use crate::base::error::{Error, Result};
use crate::base::id::{ListenerId, StreamId};
use crate::base::table::{Index, Key};
use crate::driver::Token;
use crate::driver::replay::{Failure, Journal, Op, Source};
use crate::source::listener::Listeners;
use crate::source::quic::seam;
use crate::source::quic::seam::Directions;
use crate::stream::Streams;
use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

#[derive(Default)]
pub struct Playback {
    pub listeners: BTreeMap<Source, (Key, ConnectionSettings)>,
    /// Steps that wait for the next call that has the listeners. Only changed handlers leave any.
    postponed: VecDeque<Step>,
    pub arrivals: VecDeque<Arrival>,
}

fn key_of(journal: &Journal, streams: &Streams, source: Source) -> Option<Key> {
    let Token::Stream(index) = journal.token(source)? else { return None };
    streams.key_at(index)
}

fn open_session(
    streams: &mut Streams,
    owner: Index,
    place: Place,
    settings: ConnectionSettings,
    listener: Option<ListenerId>,
) -> Key {
    let session = RecordedSession { place, real: None, settings, listener, peer: Cell::default() };
    seam::open_session(streams, owner, Rc::new(session))
}

impl Playback {
    pub fn has_work(&self, journal: &Journal) -> bool {
        !self.arrivals.is_empty() || !self.postponed.is_empty() || journal.has_kept(Op::QuicChange)
    }

    /// Plays the steps of one call, and returns its result.
    pub fn play(&mut self, journal: &Journal, streams: &mut Streams, mut listeners: Option<&mut Listeners>) -> bool {
        while let Some(step) = self.postponed.pop_front().or_else(|| Some(journal.take(Op::QuicChange, 0)?.0)) {
            match (step, &mut listeners) {
                (Step::Done(result), _) => return result,
                (Step::Accept { listener, session }, Some(listeners)) => {
                    self.accept(journal, streams, listeners, listener, session);
                }
                (step @ Step::Accept { .. }, None) => {
                    self.postponed.push_front(step);
                    break;
                }
                (step, _) => _ = self.apply(journal, streams, step),
            }
        }
        false
    }

    fn accept(
        &self,
        journal: &Journal,
        streams: &mut Streams,
        listeners: &mut Listeners,
        listener: Source,
        session: Source,
    ) {
        if let Some((key, settings)) = self.listeners.get(&listener)
            && let Some(owner) = listeners.owner(*key)
        {
            listeners.accepts += 1;
            let place = Place::next(journal, streams, session);
            open_session(streams, owner, place, settings.clone(), Some(ListenerId(*key)));
        }
    }

    /// `None` if its stream is gone.
    fn apply(&mut self, journal: &Journal, streams: &mut Streams, step: Step) -> Option<()> {
        let (source, change) = match step {
            Step::Accept { .. } | Step::Done(_) => return None,
            Step::Stream { session, channel, is_two_way } => {
                let key = key_of(journal, streams, session)?;
                let (owner, session) = (streams.owner(key)?, session_at(streams, key)?);
                let settings = session.settings.accepted.clone();
                let channel = RecordedChannel { place: Place::next(journal, streams, channel), real: None, session };
                let directions = if is_two_way { Directions::Both } else { Directions::ReadOnly };
                seam::open_channel(streams, owner, Rc::new(channel), &settings, directions);
                return Some(());
            }
            Step::Announce(source) => {
                let key = key_of(journal, streams, source)?;
                let session = session_of(streams, key)?;
                let is_connection = session.place.key == key;
                self.arrivals.push_back(if is_connection {
                    Arrival::Connection(key)
                } else {
                    Arrival::Stream(key, session.listener)
                });
                return Some(());
            }
            Step::Ready { source, readable, writable } => (source, Change::Ready { readable, writable }),
            Step::Memory { source, held, freed } => {
                (source, Change::Memory { held: held as usize, freed: freed as usize })
            }
            Step::Close(source) => (source, Change::Close),
            Step::CutShort(source) => (source, Change::CutShort),
            Step::End(source, failure) => (source, Change::End(failure.map(Failure::into_error))),
        };
        let key = key_of(journal, streams, source)?;
        change.apply(streams, key);
        Some(())
    }

    pub fn connect(
        &mut self,
        journal: &Journal,
        streams: &mut Streams,
        owner: Index,
        settings: ConnectionSettings,
    ) -> Key {
        let source = channels::open(journal, 0);
        let place = Place::next(journal, streams, *source.as_ref().unwrap_or(&0));
        let key = open_session(streams, owner, place, settings, None);
        match source {
            Ok(_) => _ = self.play(journal, streams, None),
            Err(error) => Change::End(Some(Error::io("cannot connect over QUIC", error))).apply(streams, key),
        }
        key
    }

    pub fn open_quic_stream(
        &mut self,
        journal: &Journal,
        streams: &mut Streams,
        owner: Index,
        connection: Key,
        is_two_way: bool,
    ) -> Result<Key, Error> {
        let id = StreamId(connection);
        streams.get(connection).filter(|stream| stream.is_open()).ok_or_else(|| Error::gone(id))?;
        let session = session_at(streams, connection).ok_or_else(|| super::super::not_a_connection(id))?;
        let source =
            channels::open(journal, session.place.source).map_err(|error| Error::io("cannot open a stream", error))?;
        let settings = session.settings.opened.clone();
        let channel = RecordedChannel { place: Place::next(journal, streams, source), real: None, session };
        let directions = if is_two_way { Directions::Both } else { Directions::WriteOnly };
        let key = seam::open_channel(streams, owner, Rc::new(channel), &settings, directions);
        self.play(journal, streams, None);
        Ok(key)
    }
}
