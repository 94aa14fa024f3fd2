//! What the rules say of each handler, stream and timer, given the orders so far.

use super::monkey::Note;
use crate::prelude::*;
use crate::watched::Violations;
use std::net::SocketAddr;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Life {
    Running,
    /// It has been ordered to stop, or has failed.
    Stopping,
    Stopped,
    Panicked,
}

pub struct Actor {
    pub host: usize,
    pub parent: Option<HandlerId>,
    pub life: Life,
    pub address: Address<Note>,
    /// Counts its restarts.
    pub incarnation: usize,
    pub notes_sent: u64,
    pub notes_heard: u64,
}

/// One end of a connection, which outlives a move.
#[derive(Default)]
pub struct Flow {
    pub written: Cell<usize>,
    pub read: Cell<usize>,
    pub has_eof: Cell<bool>,
    /// The loop may have ended it before the last writes.
    pub has_failed: Cell<bool>,
    pub is_open: Cell<bool>,
}

pub struct Stream {
    pub host: usize,
    pub owner: (HandlerId, usize),
    pub flow: Rc<Flow>,
    pub is_connected: bool,
    pub awaits_adopt: bool,
    pub is_paused: bool,
    pub takes_writes: bool,
    pub takes_input: bool,
    pub has_eof: bool,
    pub has_closed: bool,
    /// Opened while its owner might be in teardown, which excuses its `on_close`.
    pub is_late: bool,
    pub frame: Option<usize>,
}

pub struct Timer {
    pub owner: (HandlerId, usize),
    pub host: usize,
    /// `None` once it has ended.
    pub due: Option<Instant>,
    pub period: Option<Duration>,
}

#[derive(Default)]
pub struct Ledger {
    pub orders_left: usize,
    pub actors: BTreeMap<HandlerId, Actor>,
    pub streams: BTreeMap<StreamId, Stream>,
    pub timers: BTreeMap<TimerId, Timer>,
    pub listeners: Vec<ListenerId>,
    /// Whether each may still give its message.
    pub tasks: BTreeMap<TaskId, (usize, Rc<Cell<bool>>)>,
    /// By local and peer address.
    pub flows: BTreeMap<(SocketAddr, SocketAddr), Rc<Flow>>,
    pub is_in_callback: bool,
    /// Cloned into everything that the loop must drop.
    pub token: Rc<()>,
    pub violations: Violations,
}

impl Ledger {
    pub fn is_alive(&self, (handler, incarnation): (HandlerId, usize)) -> bool {
        let actor = &self.actors[&handler];
        actor.incarnation == incarnation && actor.life == Life::Running
    }

    /// Whether it, or an ancestor, is on its way out.
    pub fn is_doomed(&self, handler: HandlerId) -> bool {
        self.actors
            .get(&handler)
            .is_some_and(|actor| actor.life != Life::Running || actor.parent.is_some_and(|p| self.is_doomed(p)))
    }

    pub fn tell_all_to_relax(&self) {
        self.actors.values().for_each(|actor| _ = actor.address.send(Note::Relax));
    }

    /// With no pause and no fault left, every byte and message must arrive, and every timer fire.
    pub fn check_nothing_is_owed(&self) {
        for (&(local, peer), flow) in self.flows.iter().filter(|(_, flow)| flow.is_open.get()) {
            if let Some(other) = self.flows.get(&(peer, local)).filter(|other| other.is_open.get()) {
                assert_eq!(flow.read.get(), other.written.get(), "bytes from {peer} to {local}");
            }
        }
        for (id, actor) in self.actors.iter().filter(|(_, actor)| actor.life == Life::Running) {
            assert_eq!(actor.notes_heard, actor.notes_sent, "messages to {id}");
        }
        for (id, timer) in self.timers.iter().filter(|(_, timer)| self.is_alive(timer.owner)) {
            assert!(timer.due.is_none(), "{id} never fired");
        }
    }

    pub fn check_all_has_ended(&self) {
        for (id, actor) in &self.actors {
            assert!(matches!(actor.life, Life::Stopped | Life::Panicked), "{id} is {:?}", actor.life);
        }
        for (&(local, peer), flow) in self.flows.iter().filter(|(_, flow)| flow.has_eof.get()) {
            if let Some(other) = self.flows.get(&(peer, local)).filter(|other| !other.has_failed.get()) {
                assert_eq!(flow.read.get(), other.written.get(), "bytes before the EOF from {peer} to {local}");
            }
        }
    }
}

/// The bytes of every stream, from `offset` on. None of them is 255.
pub fn bytes_at(offset: usize, len: usize) -> &'static [u8] {
    static BYTES: std::sync::LazyLock<Vec<u8>> =
        std::sync::LazyLock::new(|| (0..256 * KIB).map(|i| (i % 251) as u8).collect());
    &BYTES[offset % 251..][..len]
}
