//! `Reactor` on the operating system.

use super::OsDriver;
use super::poll::Source;
use crate::driver::{Event, Interest, Reactor, Readable, TimeSource, Token, Wait};
use std::io;
use std::task::Waker;
use std::time::Instant;

impl Reactor for OsDriver {
    #[inline]
    fn now(&self) -> Instant {
        self.clock.now()
    }

    fn time_source(&self) -> TimeSource {
        self.clock.clone()
    }

    #[inline]
    fn watch(&self, token: Token, interest: Interest) -> io::Result<()> {
        match (self.sockets.borrow_mut().get(token), token) {
            (Some(entry), _) => self.poll.watch(&entry.socket, Source::Token(token), &mut entry.watched, interest),
            (None, Token::Watch(index)) => self.foreign.borrow_mut().watch(index, interest),
            (None, _) => self.pipes.borrow_mut().watch(token, interest),
        }
    }

    fn reports_resets(&self) -> bool {
        self.poll.has_edge_mode()
    }

    // This and `Net`'s `read` and `write` are inlined by force, since a return just after a system call is mispredicted.
    #[inline(always)]
    fn wait(&self, wait: Wait, events: &mut Vec<Event>) -> io::Result<()> {
        let mut batch = self.batch.borrow_mut();
        self.poll.wait(&mut batch, self.clock.before_wait(wait))?;
        self.collect(
            events,
            #[inline(always)]
            |collector| batch.drain(collector.report()),
        );
        self.clock.after_wait(wait, events);
        Ok(())
    }

    fn waker(&self) -> Waker {
        self.poll.waker()
    }

    fn wake_with(&self, wake: Box<dyn FnMut() + Send>) -> io::Result<()> {
        self.host.borrow_mut().wake_with(&self.poll, wake)
    }

    #[cfg(unix)]
    fn descriptor(&self) -> io::Result<std::os::fd::OwnedFd> {
        self.host.borrow_mut().descriptor(&self.poll)
    }

    fn hand_off(&self, wait: Wait) {
        self.host.borrow_mut().hand_off(&self.poll, &mut self.batch.borrow_mut(), wait);
    }

    fn take_back(&self, events: &mut Vec<Event>) {
        let mut host = self.host.borrow_mut();
        let mut batch = self.batch.borrow_mut();
        self.collect(events, |collector| host.take_back(&mut batch, collector.report()));
    }
}

/// Turns what the poller reports into events.
struct Collector<'a> {
    events: &'a mut Vec<Event>,
    signalled: bool,
}

impl Collector<'_> {
    #[inline(always)]
    fn report(&mut self) -> impl FnMut(Source, Readable, bool) {
        |source, readable, writable| match source {
            Source::Token(token) => self.events.push(Event::Ready { token, readable, writable }),
            Source::Signals => self.signalled = true,
        }
    }
}

impl OsDriver {
    #[inline(always)]
    fn collect(&self, events: &mut Vec<Event>, gather: impl FnOnce(&mut Collector)) {
        let mut collector = Collector { events, signalled: false };
        gather(&mut collector);
        self.signals.borrow_mut().collect(collector.signalled, events);
        let pipes = self.pipes.borrow_mut();
        if !pipes.is_empty() {
            pipes.collect(events);
        }
    }
}
