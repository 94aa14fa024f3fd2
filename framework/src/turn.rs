//! One turn of the loop. This module is the only place that calls handlers.
//!
//! `turn/io.rs` serves streams and listeners, and `turn/life.rs` starts and stops handlers.

pub(crate) mod body;
mod io;
mod life;

use crate::builder::Shares;
use crate::driver::{Event, Token, Wait};
use crate::error::{BoxError, Error, Panic, Result, catch};
use crate::remote::Notice;
use crate::state::State;
use crate::stream::read::Reader;
use crate::table::{Index, Key};
use crate::{Scope, TimerId};
use body::{Body, Call};
use std::collections::VecDeque;

/// What a loop keeps apart from its `State`, so that a callback can borrow from both.
pub(crate) struct Runner {
    /// Handlers that have started, at their indices.
    bodies: Vec<Option<Box<dyn Body>>>,
    events: Vec<Event>,
    /// Handlers with mail.
    mail: VecDeque<Key>,
    shares: Shares,
    /// The first failure of a top-level handler.
    pub failure: Option<Error>,
}

impl Runner {
    pub fn new(shares: Shares) -> Self {
        Self { bodies: Vec::new(), events: Vec::new(), mail: VecDeque::new(), shares, failure: None }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.bodies.drain(..).for_each(crate::error::discard);
        self.failure.iter().for_each(|failure| log::error!("{failure}"));
    }
}

trait Callback: FnOnce(&mut dyn Body, Scope<'_, ()>) -> Result {}
impl<F: FnOnce(&mut dyn Body, Scope<'_, ()>) -> Result> Callback for F {}

pub(crate) struct Turn<'a> {
    pub runner: &'a mut Runner,
    pub state: &'a mut State,
}

impl Turn<'_> {
    /// Waits for something to do, unless there is something already, and gives each source its share.
    pub fn run(&mut self, reader: &mut Reader) -> Result<(), Error> {
        self.wait()?;
        self.settle();
        self.serve_signals();
        self.serve_listeners();
        self.serve_streams(reader);
        self.serve_mail();
        self.serve_timers();
        // After all the reads, so that each stream's replies take one system call.
        self.state.streams.flush_all();
        self.serve_news();
        self.wrap_up();
        Ok(())
    }

    fn has_work(&self) -> bool {
        let State { streams, listeners, signals, .. } = &*self.state;
        let has_queues = streams.has_work() || listeners.waiting() > 0 || !signals.due.is_empty();
        has_queues || !self.runner.mail.is_empty() || !self.state.is_settled() || self.is_winding_up()
    }

    fn wait(&mut self) -> Result<(), Error> {
        let wait = match self.has_work() || !self.state.inbox.may_sleep() {
            true => Wait::No,
            false => self.state.next_deadline().map_or(Wait::Forever, Wait::Until),
        };
        let waited = self.state.driver.wait(wait, &mut self.runner.events);
        self.state.inbox.wake_up();
        for event in self.runner.events.drain(..) {
            match event {
                Event::Ready { token: Token::Stream(index), readable, writable } => {
                    self.state.streams.on_event(index, readable, writable);
                }
                Event::Ready { token: Token::Listener(index), .. } => self.state.listeners.on_event(index),
                Event::Signal(signal) => self.state.signals.on_signal(signal),
            }
        }
        waited.map_err(|error| Error::io("cannot wait for events", error))
    }

    fn serve_signals(&mut self) {
        while let Some((handler, signal)) = self.state.signals.due.pop_front() {
            self.call(handler.index(), Call::Signal(signal));
        }
    }

    fn take_notices(&mut self) {
        for _ in 0..self.runner.shares.events {
            match self.state.inbox.next() {
                None => break,
                Some(Notice::Mail(handler)) => self.runner.mail.push_back(handler),
                Some(Notice::Drained(stream)) => self.state.streams.unhold(stream),
                Some(Notice::Room(listener)) => self.state.listeners.on_room(listener),
                Some(Notice::Resolved(stream, addresses)) => self.state.streams.on_resolved(stream, addresses),
                Some(Notice::Shutdown) => self.state.shut_down(),
            }
        }
        self.settle();
    }

    /// Goes round again while the share lasts, so that a conversation between handlers does not poll once a message.
    fn serve_mail(&mut self) {
        let Shares { events, messages, .. } = self.runner.shares;
        let mut delivered = 0;
        while delivered < messages {
            self.take_notices();
            if self.runner.mail.is_empty() {
                break;
            }
            for _ in 0..self.runner.mail.len().min(events) {
                if let Some(handler) = self.runner.mail.pop_front() {
                    delivered += self.serve_mailbox(handler).max(1);
                }
            }
        }
    }

    /// Returns how many messages it delivered.
    fn serve_mailbox(&mut self, handler: Key) -> usize {
        let share = self.runner.shares.messages;
        for delivered in 0..share {
            let is_running = self.state.actors.is_running(handler);
            match is_running.then(|| self.body(handler.index()).next_mail()).flatten() {
                Some(call) => self.call(handler.index(), call),
                None => return delivered,
            }
        }
        self.runner.mail.push_back(handler);
        share
    }

    fn serve_timers(&mut self) {
        if self.state.next_deadline().is_none() {
            return;
        }
        // Read once, so that a timer set from a timer waits for the next turn.
        let (now, share) = (self.state.driver.now(), self.runner.shares.timers);
        for _ in 0..share {
            let Some(tick) = self.state.timers.next_tick(now) else { break };
            self.call(tick.owner, tick.cargo.map_or(Call::Timer(TimerId(tick.timer)), Call::TimedMessage));
            self.state.timers.finish(tick.timer);
        }
        for _ in 0..share {
            if !self.state.streams.ring_alarm(now) {
                break;
            }
        }
        if self.state.listeners.next_deadline().is_some_and(|deadline| deadline <= now) {
            self.state.listeners.retry();
        }
        if self.state.grace_deadline().is_some_and(|deadline| deadline <= now) {
            self.end_grace();
        }
    }

    /// Sends what the last callbacks wrote.
    pub fn wrap_up(&mut self) {
        self.state.streams.flush_all();
        if std::mem::take(&mut self.state.streams.freed_descriptor) {
            self.state.listeners.retry();
        }
        if self.is_winding_up() {
            self.state.actors.stop_all();
            self.settle();
        }
    }

    /// Only background handlers are left, or none, and they have nothing to outlast.
    fn is_winding_up(&self) -> bool {
        !self.state.actors.has_foreground() && self.state.streams.first_of(None).is_none()
    }

    #[inline]
    fn body(&mut self, handler: Index) -> &mut dyn Body {
        self.runner.bodies[handler as usize]
            .as_deref_mut()
            .expect("a handler starts before anything else happens to it")
    }

    /// Makes a callback whose error fails the handler, and carries out the starts and stops that it ordered.
    #[inline]
    fn call(&mut self, handler: Index, call: Call<'_>) {
        self.call_unsettled(handler, call);
        self.settle();
    }

    #[inline]
    fn call_unsettled(&mut self, handler: Index, call: Call<'_>) {
        if let Err(error) = self.invoke(handler, call.name(), |body, scope| body.call(scope, call)) {
            self.state.actors.fail(self.state.actors.key_at(handler), error);
        }
    }

    /// Returns the callback's error. A panic is dealt with here.
    #[inline(always)]
    fn invoke(&mut self, handler: Index, name: &str, callback: impl Callback) -> Result<(), Error> {
        match self.enter(handler, callback) {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) => Err(self.blame(handler, name, error)),
            Err(panic) => {
                self.on_panic(handler, name, panic);
                Ok(())
            }
        }
    }

    #[cold]
    fn blame(&mut self, handler: Index, callback: &str, error: BoxError) -> Error {
        Error::custom(format_args!("{}::{callback}", self.body(handler).name()), error)
    }

    #[inline]
    fn enter<T>(&mut self, handler: Index, code: impl FnOnce(&mut dyn Body, Scope<'_, ()>) -> T) -> Result<T, Panic> {
        let body = self.runner.bodies[handler as usize].as_deref_mut().expect("only started handlers are called");
        catch(|| code(body, Scope::new(self.state, handler)))
    }
}
