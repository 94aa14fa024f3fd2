//! Jobs on a simulated host, and `Blocking` for its loops. A job's code runs at the end of its time.

use super::disk::Life;
use super::event_queue::SimEvent;
use super::world::{SimAction, World};
use super::{HostIndex, SimDriver};
use crate::driver::disk::Disk;
use crate::driver::{Blocking, Job, Lookup};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

impl Blocking for SimDriver {
    fn submit(&self, job: Job) -> io::Result<()> {
        let world = &mut *self.world.borrow_mut();
        let now = world.now();
        let length = world.rng.time(world.faults.job_time.clone());
        let start = world.process(self.place).book_job(self.job_threads, now, length);
        let end = start.checked_add(length).unwrap_or(start);
        world.queue.add(start, SimEvent::JobStart(self.host, job, end));
        Ok(())
    }

    fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(self.world.borrow().hosts[self.host].disk.clone())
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

/// Sets this draw apart from the others about a crash.
const SYNCS_BEFORE_END: u64 = 1;

impl World {
    /// From here on it has its effect, wanted or not.
    pub(super) fn start_job(&mut self, host: HostIndex, job: Job, end: Instant) {
        if job.is_wanted() {
            self.queue.add(end, SimEvent::JobEnd(host, job));
        } else {
            self.record(host, format_args!("a job is skipped"));
            self.actions.push_back(SimAction::Run(host, Box::new(|| drop(job))));
        }
    }

    pub(super) fn end_job(&mut self, index: HostIndex, job: Job) {
        let host = &mut self.hosts[index];
        if host.pauses + host.stalls > 0 {
            return host.held_jobs.push(job);
        }
        host.disk.state().date = Some(self.clock.with_skew(host.skew.clone()).system_time());
        self.record(index, format_args!("a job runs"));
        self.actions.push_back(SimAction::Run(index, job.run));
    }

    pub(super) fn release_jobs(&mut self, host: HostIndex) {
        for job in std::mem::take(&mut self.hosts[host].held_jobs) {
            self.queue.add(self.now(), SimEvent::JobEnd(host, job));
        }
    }

    /// The program is about to end. Returns those of its running jobs that get as far as a sync, and those
    /// that do not.
    pub fn interrupt_jobs(&mut self, host: HostIndex) -> (Vec<Job>, Vec<Job>) {
        self.release_jobs(host);
        let ends = self.queue.take(|event| matches!(event, SimEvent::JobEnd(owner, _) if *owner == host));
        let jobs =
            ends.into_iter().filter_map(|event| if let SimEvent::JobEnd(_, job) = event { Some(job) } else { None });
        let mut rng = self.damage_rng(host).fork();
        jobs.partition(|_| rng.chance(0.5))
    }

    pub fn set_ending(&mut self, host: HostIndex, is_ending: bool) {
        let mut rng = self.damage_rng(host).about(SYNCS_BEFORE_END);
        let syncs = std::iter::repeat_with(|| rng.chance(0.3)).take_while(|&is_more| is_more).count();
        self.hosts[host].disk.state().life = if is_ending { Life::Ending(syncs) } else { Life::Running };
        self.record_disk(host);
    }

    /// Follows a job.
    pub fn record_disk(&mut self, host: HostIndex) {
        let log = std::mem::take(&mut self.hosts[host].disk.state().log);
        for (line, is_failure) in log {
            if is_failure {
                self.record_failure(host, format_args!("{line}"));
            } else {
                self.record(host, format_args!("{line}"));
            }
        }
    }
}
