//! The driver for a simulated network. All hosts share one `World`, and each loop's driver is a view of it.

mod disk;
mod event_queue;
mod faults;
mod injection;
mod jobs;
mod link;
mod net;
mod plan;
mod process;
mod reactor;
mod rng;
mod script;
mod socket;
mod sockets;
mod strike;
mod system;
mod tcp;
mod timeline;
mod transcript;
mod udp;
mod world;

pub(crate) use disk::SimDisk;
pub use faults::Faults;
pub use strike::Fault;
pub(crate) use strike::Strike;
pub use timeline::Timeline;
pub(crate) use transcript::Transcript;
pub(crate) use world::{SimAction, TESTER, World};

use super::{TimeSource, Token};
use crate::base::lock::lock;
use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::{Arc, Mutex};

pub(crate) type HostIndex = usize;

/// A host, and the index of one of its loops.
pub(crate) type LoopPlace = (HostIndex, usize);

/// Never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SocketId(u64);

impl SocketId {
    const NOBODY: Self = Self(0);
}

/// A socket between two handlers. The world closes it if it is dropped.
struct DetachedSocket {
    id: Option<SocketId>,
    dropped_sockets: Arc<Mutex<Vec<SocketId>>>,
}

impl Drop for DetachedSocket {
    fn drop(&mut self) {
        lock(&self.dropped_sockets).extend(self.id);
    }
}

pub(crate) struct SimDriver {
    world: Rc<RefCell<World>>,
    host: HostIndex,
    place: LoopPlace,
    clock: TimeSource,
    event_batch: usize,
    job_threads: usize,
}

fn unsupported<T>(what: &str) -> io::Result<T> {
    Err(io::Error::new(ErrorKind::Unsupported, format!("{what} cannot be simulated")))
}

impl SimDriver {
    /// The host's loops are made in their order.
    pub fn new(world: &Rc<RefCell<World>>, place: LoopPlace, event_batch: usize, job_threads: usize) -> Self {
        let World { hosts, rng, clock, .. } = &mut *world.borrow_mut();
        let host = &mut hosts[place.0];
        host.loops.resize_with(host.loops.len().max(place.1 + 1), Default::default);
        host.loops[place.1].is_level = rng.chance(0.5);
        let clock = clock.with_skew(host.skew.clone());
        Self { world: world.clone(), host: place.0, place, clock, event_batch, job_threads }
    }

    fn with<T>(&self, token: Token, operation: impl FnOnce(&mut World, SocketId) -> io::Result<T>) -> io::Result<T> {
        let world = &mut *self.world.borrow_mut();
        let id = *world.process(self.place).descriptors.get(&token).ok_or(ErrorKind::NotConnected)?;
        operation(world, id)
    }

    fn open(&self, token: Token, make: impl FnOnce(&mut World) -> io::Result<SocketId>) -> io::Result<()> {
        let world = &mut *self.world.borrow_mut();
        world.check_descriptors(self.host, world.hosts[self.host].descriptor_limit)?;
        make(world).map(|id| world.give(id, self.place, token))
    }
}
