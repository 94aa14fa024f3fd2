//! What is to happen in a simulation, in the order of time and then of entry.

use super::faults::Kind;
use super::injection::Recovery;
use super::link::Packet;
use super::strike::{Effect, Strike};
use super::udp::Datagram;
use super::{HostIndex, LoopPlace, SocketId};
use crate::driver::{Job, Lookup};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub(super) enum SimEvent {
    Arrival(Packet),
    Datagram(Datagram),
    /// This much of a UDP socket's send buffer is free again.
    Departure(SocketId, usize),
    /// A UDP socket learns that a port was closed.
    Unreachable(SocketId),
    Turn(LoopPlace),
    /// A thread takes the job, which then ends at this time.
    JobStart(HostIndex, Job, Instant),
    JobEnd(HostIndex, Job),
    Lookup(HostIndex, Lookup),
    Recovery(Recovery),
    /// It is time for a seeded fault.
    Draw(Kind),
    Strike(Box<Strike>),
    /// A connection that a full backlog ignored tries again.
    Retry(Packet),
    /// The socket sends again what a cut has held up.
    BackoffEnd(SocketId),
    Keepalive(SocketId),
    /// The socket gives up, if what it sent then has still not arrived.
    GiveUp(SocketId, Instant),
    /// So it does if its peer has still made no room.
    NoRoom(SocketId),
}

impl SimEvent {
    /// The others may go on for ever, or lie minutes ahead, so the network counts as quiet in spite of them.
    fn is_activity(&self) -> bool {
        !matches!(
            self,
            Self::Draw(_)
                | Self::Strike(_)
                | Self::Recovery(Recovery::Of(Effect::ClockStep(_) | Effect::ClockDrift(_), _))
                | Self::Retry(_)
                | Self::Keepalive(_)
                | Self::GiveUp(..)
                | Self::NoRoom(_)
        )
    }
}

#[derive(Default)]
pub(super) struct EventQueue {
    entries: BTreeMap<(Instant, u64), SimEvent>,
    /// The entries that are packets, by their senders.
    arrivals: BTreeSet<(SocketId, Instant, u64)>,
    added: u64,
    activities: usize,
}

impl EventQueue {
    pub fn add(&mut self, at: Instant, event: SimEvent) {
        self.added += 1;
        self.insert(at, u64::from(u32::MAX) + self.added, event);
    }

    /// Before the other events of its time, so that a fault has the same place whether it is seeded or scripted.
    pub fn add_first(&mut self, at: Instant, place: u32, event: SimEvent) {
        self.insert(at, place.into(), event);
    }

    fn insert(&mut self, at: Instant, number: u64, event: SimEvent) {
        self.activities += usize::from(event.is_activity());
        if let SimEvent::Arrival(packet) = &event {
            self.arrivals.insert((packet.sender, at, number));
        }
        self.entries.insert((at, number), event);
    }

    pub fn next_time(&self) -> Option<Instant> {
        self.entries.first_key_value().map(|((at, _), _)| *at)
    }

    pub fn take_due(&mut self, now: Instant) -> Option<SimEvent> {
        let (key, event) = self.entries.first_entry().filter(|first| first.key().0 <= now)?.remove_entry();
        self.note_removed(key, &event);
        Some(event)
    }

    fn note_removed(&mut self, (at, number): (Instant, u64), event: &SimEvent) {
        self.activities -= usize::from(event.is_activity());
        if let SimEvent::Arrival(packet) = event {
            self.arrivals.remove(&(packet.sender, at, number));
        }
    }

    pub fn take(&mut self, is_chosen: impl Fn(&SimEvent) -> bool) -> Vec<SimEvent> {
        let taken = Vec::from_iter(self.entries.extract_if(.., |_, event| is_chosen(event)));
        taken.into_iter().inspect(|(key, event)| self.note_removed(*key, event)).map(|(_, event)| event).collect()
    }

    pub fn cancel(&mut self, is_chosen: impl Fn(&SimEvent) -> bool) {
        self.take(is_chosen).into_iter().for_each(crate::base::error::drop_guarded);
    }

    pub fn last_arrival_from(&self, sender: SocketId) -> Option<Instant> {
        let (last, _) = self.entries.last_key_value()?;
        let latest = self.arrivals.range(..=(sender, last.0, u64::MAX)).next_back();
        latest.filter(|(from, ..)| *from == sender).map(|&(_, at, _)| at)
    }

    pub fn is_quiet(&self) -> bool {
        self.activities == 0
    }
}
