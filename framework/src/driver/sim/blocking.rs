//! `Blocking` on the simulated network.

use super::SimDriver;
use super::event_queue::SimEvent;
use crate::driver::{Blocking, Job, Lookup};
use std::io;
use std::net::SocketAddr;

impl Blocking for SimDriver {
    fn submit(&self, job: Job) -> io::Result<()> {
        let world = &mut *self.world.borrow_mut();
        let now = world.now();
        let length = world.rng.time(world.faults.job_time.clone());
        let end = world.hosts[self.host].process.book_job(self.job_threads, now, length);
        world.queue.add(end, SimEvent::Job(self.host, job));
        Ok(())
    }

    fn resolve(&self, lookup: Lookup) -> io::Result<()> {
        let world = &mut *self.world.borrow_mut();
        let delay = world.rng.time(world.faults.latency.clone());
        world.schedule(delay, SimEvent::Lookup(self.host, lookup));
        Ok(())
    }

    fn resolve_now(&self, name: &str) -> io::Result<Vec<SocketAddr>> {
        self.world.borrow().resolve(name)
    }
}
