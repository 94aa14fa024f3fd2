//! The loop, as its host sees it.

pub(crate) mod builder;
mod dealer;
mod due;
pub(crate) mod embedding;
pub(crate) mod group;
#[cfg_attr(not(feature = "record"), path = "no_record.rs")]
mod record;
#[cfg(feature = "sim")]
mod simulation;
#[cfg(test)]
mod tests;
mod thread_bounds;
mod watchdog;

use crate::base::error::{Error, Result};
use crate::base::id::HandlerId;
use crate::driver::SharedDriver;
use crate::runtime::config::Config;
use crate::runtime::context::Context;
use crate::runtime::diagnostics::Stats;
use crate::runtime::handle::Handle;
use crate::runtime::handler::Handler;
use crate::runtime::restart::Restart;
use crate::runtime::state::{Shutdown, State};
use crate::runtime::turn::observer::Observer;
use crate::runtime::turn::{Runner, Turn};
use crate::stream::Reader;
use crate::sync::remote::{Remote, ShutdownHandle};
use builder::Builder;
use due::DueFlag;
use embedding::HostWake;
pub use record::side_effect;
use record::{JournalHandle, ReplayEnd};
use std::any::Any;
use std::fmt;
use std::sync::Arc;

/// Why a loop is shutting down. Made by [`EventLoop::shutdown_cause`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum ShutdownCause<'a> {
    /// A top-level handler has failed, before the shutdown or during it.
    Failure(&'a Error),
    /// This handler has called [`shutdown`](crate::Scope::shutdown).
    Handler(HandlerId),
    /// A [`ShutdownHandle`] or another loop of its group has asked for it.
    Request,
}

/// A single-threaded event loop that performs I/O for its handlers and calls their callbacks.
///
/// Dropping the loop drops its handlers without further callbacks, and closes their sockets. Connections with queued
/// output are reset.
pub struct EventLoop {
    /// First, so that a recording ends before the rest is dropped.
    journal: JournalHandle,
    runner: Runner,
    state: State,
    reader: Reader,
    host_wake: Option<HostWake>,
    /// Once the host has awaited `due`.
    due: Option<Arc<DueFlag>>,
    _replay_end: ReplayEnd,
}

impl EventLoop {
    /// A loop with the default settings. This fails only if the OS will not give it a poller.
    pub fn new() -> Result<Self, Error> {
        Self::builder().build()
    }

    /// Returns a builder for a loop with custom settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn on(
        driver: SharedDriver,
        config: &Config,
        observer: Option<Box<dyn Observer>>,
    ) -> Result<Self, Error> {
        let (journal, driver, tape, observer) = JournalHandle::open(driver, config, observer)?;
        let runner = Runner::new(config, observer);
        Ok(Self {
            _replay_end: journal.replay_end(),
            journal,
            runner,
            state: State::new(driver, tape, config),
            reader: Reader::new(config.limits.read, config.limits.callbacks),
            host_wake: None,
            due: None,
        })
    }

    fn turn(&mut self) -> Turn<'_> {
        Turn::new(&mut self.runner, &mut self.state)
    }

    /// Adds a top-level handler, which starts when the loop next does anything.
    pub fn spawn<H: Handler<M>, M: 'static>(&mut self, handler: H) -> Handle<H, M> {
        self.spawn_boxed(Box::new(handler))
    }

    /// Like [`spawn`](Self::spawn), for a `Box<dyn Handler>` whose type is chosen at run time.
    pub fn spawn_boxed<H: Handler<M> + ?Sized, M: 'static>(&mut self, handler: Box<H>) -> Handle<H, M> {
        self.journal.note_host_access("`spawn` after the first turn");
        self.state.inbox.remote.wake();
        self.state.spawn(None, handler)
    }

    /// Adds a top-level handler that is restarted when it fails, as [`Scope::supervise`](crate::Scope::supervise)
    /// describes.
    pub fn supervise<H: Handler<M>, M: 'static>(
        &mut self,
        policy: &Restart,
        factory: impl FnMut() -> H + 'static,
    ) -> Handle<H, M> {
        self.journal.note_host_access("`supervise` after the first turn");
        self.state.inbox.remote.wake();
        self.state.supervise(None, policy, factory)
    }

    pub(crate) fn remote(&self) -> Arc<Remote> {
        self.state.inbox.remote.clone()
    }

    /// Keeps background handlers until this many other loops have finished.
    pub(crate) fn wait_for_peers(&mut self, peers: usize) {
        self.state.peers_running = peers;
    }

    /// Returns a handle that can shut this loop down from any thread.
    pub fn shutdown_handle(&self) -> ShutdownHandle {
        ShutdownHandle(self.remote())
    }

    /// Returns why the loop is shutting down or has shut down, or `None` if no shutdown has begun.
    ///
    /// `pump` returns a failure only when the loop has finished, which can take the whole
    /// [grace period](Builder::grace). This method reports the failure immediately.
    pub fn shutdown_cause(&self) -> Option<ShutdownCause<'_>> {
        let failure = self.runner.failure.as_ref().or(self.runner.taken_failure.as_ref());
        // A pump's budget can end between a failure and the end of its handler.
        if let Some(failure) = failure.or_else(|| self.state.actors.pending_failure()) {
            return Some(ShutdownCause::Failure(failure));
        }
        let has_begun = self.state.shutdown != Shutdown::No || self.state.inbox.remote.has_shutdown_request();
        has_begun.then(|| self.state.shut_down_by.map_or(ShutdownCause::Request, ShutdownCause::Handler))
    }

    /// The loop's counters. This takes time in proportion to its streams and handlers.
    pub fn stats(&self) -> Stats {
        self.state.stats()
    }

    /// Returns a text report of what keeps the loop running, and of each handler and what it owns.
    ///
    /// The streams, mailboxes and handlers that hold the most come first. The format is meant for people and may change.
    /// The report lists at most 1,000 handlers, and at most 20 resources of each kind per handler.
    pub fn dump(&self) -> String {
        self.state.dump()
    }

    /// Runs until every handler has stopped, and every closing stream and file write is done.
    ///
    /// If a top-level handler fails, the loop shuts down and this returns the error. It also fails if something was lost
    /// and no handler was told:
    ///
    /// - output to stdout or a [`Pipe::writer`](crate::Pipe::writer), unless its reader had left;
    /// - a [file write](crate::Scope::write_file);
    /// - messages that were still waiting at the end of a shutdown's [grace period](Builder::grace).
    ///
    /// A connection that outlasts the grace period is no error. It reports that in `on_close`, or else in the log.
    ///
    /// A replay returns at the end of its recording, or with the first difference.
    pub fn run(&mut self) -> Result<(), Error> {
        self.run_lending(None)
    }

    /// Like [`run`](Self::run), but makes `host` available to handlers, as [`pump_with`](Self::pump_with) does.
    pub fn run_with(&mut self, host: &mut dyn Any) -> Result<(), Error> {
        self.run_lending(Some(host))
    }

    fn run_lending(&mut self, host: Option<&mut dyn Any>) -> Result<(), Error> {
        self.check_not_simulated()?;
        if self.journal.replays_handlers() {
            return self.replay_handlers(host);
        }
        let ran =
            self.in_control(|Self { runner, state, reader, .. }| Turn { host, ..Turn::new(runner, state) }.run(reader));
        self.journal.conclude(self.state.is_finished()).unwrap_or(ran)?;
        self.runner.take_failure(&self.state).map_or(Ok(()), Err)
    }

    fn check_not_simulated(&self) -> Result<(), Error> {
        if self.state.driver.is_simulated() {
            Err(Error::unsupported("a simulated loop is run by its `Sim`"))
        } else {
            Ok(())
        }
    }

    /// Runs `code` as if it were one of the handler's callbacks, and flushes what it wrote.
    ///
    /// If the handler has not started yet, it is started first, after any handlers spawned before it. All other
    /// callbacks wait for the next `pump` or `run`.
    ///
    /// Returns an error if the handler has stopped or is [`Restarting`](crate::ErrorKind::Restarting). A panic in
    /// `code` returns an error and also fails the handler.
    pub fn with<H: Handler<M> + ?Sized, M: 'static, T>(
        &mut self,
        handle: &Handle<H, M>,
        code: impl FnOnce(&mut H, &mut Context<M>) -> T,
    ) -> Result<T, Error> {
        self.journal.note_host_access("`with` after the first turn");
        self.in_control(|event_loop| event_loop.turn().lend(handle.id(), code))
    }

    /// Like [`with`](Self::with), but makes `host` available to `code` and to any `on_start`, as
    /// [`pump_with`](Self::pump_with) does.
    pub fn with_host<H: Handler<M> + ?Sized, M: 'static, T>(
        &mut self,
        handle: &Handle<H, M>,
        host: &mut dyn Any,
        code: impl FnOnce(&mut H, &mut Context<M>) -> T,
    ) -> Result<T, Error> {
        self.journal.note_host_access("`with_host` after the first turn");
        self.in_control(|event_loop| Turn { host: Some(host), ..event_loop.turn() }.lend(handle.id(), code))
    }
}

#[cfg(test)]
impl EventLoop {
    pub(crate) fn has_input(&self, stream: crate::base::id::StreamId) -> bool {
        self.state.driver.has_input(crate::driver::Token::Stream(stream.0.index()))
    }
}

impl fmt::Debug for EventLoop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventLoop").field("is_finished", &self.state.is_finished()).finish_non_exhaustive()
    }
}
