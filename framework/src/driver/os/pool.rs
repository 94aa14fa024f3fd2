//! Name look-ups, on threads that start when there is one to do and end when there is none. Nobody joins them.

use crate::driver::Lookup;
use std::collections::VecDeque;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, thread};

/// Further look-ups wait their turn.
const MAX_THREADS: usize = 8;

pub(super) fn resolve(name: &str) -> io::Result<Vec<SocketAddr>> {
    Ok(name.to_socket_addrs()?.collect())
}

#[derive(Default)]
struct Queue {
    lookups: VecDeque<Lookup>,
    threads: usize,
}

#[derive(Clone, Default)]
pub(super) struct Resolver(Arc<Mutex<Queue>>);

impl Resolver {
    pub fn submit(&self, lookup: Lookup) -> io::Result<()> {
        let mut queue = self.lock();
        if queue.threads < MAX_THREADS {
            let worker = self.clone();
            match thread::Builder::new().name("maypole-resolver".into()).spawn(move || worker.work()) {
                Ok(_) => queue.threads += 1,
                Err(error) if queue.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        // While every thread is stuck, connects that have timed out must not pile up here.
        if queue.lookups.len() == queue.lookups.capacity() {
            queue.lookups.retain(is_wanted);
        }
        queue.lookups.push_back(lookup);
        Ok(())
    }

    fn work(&self) {
        for lookup in std::iter::from_fn(|| self.next_or_retire()).filter(is_wanted) {
            (lookup.answer)(resolve(&lookup.name));
        }
    }

    fn next_or_retire(&self) -> Option<Lookup> {
        let mut queue = self.lock();
        let next = queue.lookups.pop_front();
        queue.threads -= usize::from(next.is_none());
        next
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn is_wanted(lookup: &Lookup) -> bool {
    lookup.wanted.strong_count() > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_lookup_delays_no_other() {
        let (resolver, wanted) = (Resolver::default(), Arc::new(()));
        let submit = |answer| {
            resolver.submit(Lookup { name: "127.0.0.1:1".into(), wanted: Arc::downgrade(&wanted), answer }).unwrap()
        };
        let (_release, stuck) = crossbeam_channel::bounded::<()>(0);
        let (sender, answers) = crossbeam_channel::unbounded();
        submit(Box::new(move |_| while stuck.recv().is_ok() {}));
        submit(Box::new(move |answer| sender.send(answer).unwrap()));
        assert_eq!(answers.recv().unwrap().unwrap(), ["127.0.0.1:1".parse().unwrap()]);
    }
}
