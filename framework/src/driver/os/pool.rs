//! Threads for what blocks. They start when there is work, and end when they have had none for a while, or with the
//! loop. Nobody joins them, so one that is stuck delays no exit.

use super::block_file_size_signal;
use crate::base::error::drop_guarded;
use crate::base::lock::lock;
use crate::driver::Job;
use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Duration;
use std::{io, mem, thread};

const IDLE_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Queue {
    /// By their numbers, so that any one can be taken out.
    jobs: BTreeMap<u64, Job>,
    next_number: u64,
    threads: usize,
    /// Threads that are not running a job.
    free: usize,
    is_closed: bool,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

pub(super) struct Pool {
    name: &'static str,
    most_threads: usize,
    shared: Arc<Shared>,
}

impl Pool {
    pub fn new(name: &'static str, most_threads: usize) -> Self {
        Self { name, most_threads, shared: Arc::default() }
    }

    pub fn submit(&self, job: Job) -> io::Result<()> {
        let Some(wanted) = job.wanted.upgrade() else { return Ok(()) };
        let mut queue = lock(&self.shared.queue);
        if queue.jobs.len() >= queue.free && queue.threads < self.most_threads {
            let shared = self.shared.clone();
            match thread::Builder::new().name(self.name.into()).spawn(move || shared.work()) {
                Ok(_) => {
                    queue.threads += 1;
                    queue.free += 1;
                }
                Err(error) if queue.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        let number = queue.next_number;
        queue.next_number += 1;
        queue.jobs.insert(number, job);
        drop(queue);
        wanted.place.get_or_init(|| Box::new(Place { shared: Arc::downgrade(&self.shared), number }));
        self.shared.changed.notify_one();
        Ok(())
    }
}

/// A job's place in the queue. While every thread is stuck, jobs that nobody wants must not pile up.
struct Place {
    shared: Weak<Shared>,
    number: u64,
}

impl Drop for Place {
    fn drop(&mut self) {
        let job = self.shared.upgrade().and_then(|shared| lock(&shared.queue).jobs.remove(&self.number));
        drop_guarded(job);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let mut queue = lock(&self.shared.queue);
        queue.is_closed = true;
        let unstarted = mem::take(&mut queue.jobs);
        drop(queue);
        self.shared.changed.notify_all();
        for job in unstarted.into_values() {
            drop_guarded(job);
        }
    }
}

impl Shared {
    fn work(&self) {
        block_file_size_signal();
        let mut queue = lock(&self.queue);
        loop {
            let is_idle = |queue: &mut Queue| queue.jobs.is_empty() && !queue.is_closed;
            queue =
                self.changed.wait_timeout_while(queue, IDLE_TIME, is_idle).unwrap_or_else(PoisonError::into_inner).0;
            queue.free -= 1;
            let Some((_, job)) = queue.jobs.pop_first() else { return queue.threads -= 1 };
            drop(queue);
            job.run_if_wanted();
            queue = lock(&self.queue);
            queue.free += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_job_delays_no_other_while_there_are_threads() {
        let pool = Pool::new("test", 2);
        let wanted = crate::driver::Wanted::new();
        let submit = |run| pool.submit(Job { wanted: Arc::downgrade(&wanted), run }).unwrap();
        let (_release, stuck) = crossbeam_channel::bounded::<()>(0);
        let (sender, answers) = crossbeam_channel::unbounded();
        submit(Box::new(move || while stuck.recv().is_ok() {}));
        submit(Box::new(move || sender.send(7).unwrap()));
        assert_eq!(answers.recv(), Ok(7));
    }
}
