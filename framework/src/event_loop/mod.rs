//! The loop, as its host sees it.

pub(crate) mod builder;
mod due;
pub(crate) mod embedding;
pub(crate) mod group;
#[cfg(feature = "sim")]
mod simulation;
#[cfg(test)]
mod tests;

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
use crate::runtime::turn::{Runner, Turn};
use crate::stream::input::Reader;
use crate::sync::remote::{Remote, ShutdownHandle};
use builder::Builder;
use due::DueFlag;
use embedding::HostWake;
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

/// Does the I/O of its handlers, and calls them, on one thread.
///
/// Dropping it drops the handlers with no further callback, and closes their sockets, resetting those with output queued.
pub struct EventLoop {
    runner: Runner,
    state: State,
    reader: Reader,
    host_wake: Option<HostWake>,
    /// Once the host has awaited `due`.
    due: Option<Arc<DueFlag>>,
}

impl EventLoop {
    /// A loop with the default settings. This fails only if the OS will not give it a poller.
    pub fn new() -> Result<Self, Error> {
        Self::builder().build()
    }

    /// The way to a loop with other settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn on(driver: SharedDriver, config: &Config) -> Self {
        Self {
            runner: Runner::new(config),
            state: State::new(driver, config),
            reader: Reader::new(),
            host_wake: None,
            due: None,
        }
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
        self.state.inbox.remote.wake();
        self.state.spawn(None, handler)
    }

    /// Adds a top-level handler that is restarted when it fails, as [`Scope::supervise`](crate::Scope::supervise) describes.
    pub fn supervise<H: Handler<M>, M: 'static>(
        &mut self,
        policy: &Restart,
        factory: impl FnMut() -> H + 'static,
    ) -> Handle<H, M> {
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

    /// A way to shut this loop down from any thread.
    pub fn shutdown_handle(&self) -> ShutdownHandle {
        ShutdownHandle(self.remote())
    }

    /// Why the loop is shutting down, or has done so. `None` if it is not.
    ///
    /// A pump returns a failure only when the loop has finished, which can take the whole [grace time](Builder::grace).
    /// This tells it at once.
    pub fn shutdown_cause(&self) -> Option<ShutdownCause<'_>> {
        if let Some(failure) = self.runner.failure.as_ref().or(self.runner.taken_failure.as_ref()) {
            return Some(ShutdownCause::Failure(failure));
        }
        let has_begun = self.state.shutdown != Shutdown::No || self.state.inbox.remote.has_shutdown_request();
        has_begun.then(|| self.state.shut_down_by.map_or(ShutdownCause::Request, ShutdownCause::Handler))
    }

    /// The loop's counters. This takes time in proportion to its streams and handlers.
    pub fn stats(&self) -> Stats {
        self.state.stats()
    }

    /// Says what keeps the loop running, and lists each handler with what it owns.
    ///
    /// The text is for people, and its form may change. It has at most 1,000 handlers, and 20 things of a kind for each.
    pub fn dump(&self) -> String {
        self.state.dump()
    }

    /// Runs until every handler has stopped and every closing stream is done.
    ///
    /// If a top-level handler fails, the loop shuts down and this returns that failure. A shutdown that runs out of
    /// [grace time](Builder::grace) is none: each stream that it cuts off says so in `on_close`, or else in the log.
    pub fn run(&mut self) -> Result<(), Error> {
        self.run_lending(None)
    }

    /// Like [`run`](Self::run), and lends `host` as [`pump_with`](Self::pump_with) does.
    pub fn run_with(&mut self, host: &mut dyn Any) -> Result<(), Error> {
        self.run_lending(Some(host))
    }

    fn run_lending(&mut self, host: Option<&mut dyn Any>) -> Result<(), Error> {
        self.check_not_simulated()?;
        self.in_control(|Self { runner, state, reader, .. }| Turn { host, ..Turn::new(runner, state) }.run(reader))?;
        self.runner.take_failure().map_or(Ok(()), Err)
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
    /// If the handler has not started yet it starts first, after those that were spawned before it. All other callbacks
    /// wait for the next pump or run. It is an error if the handler has stopped or is
    /// [`Restarting`](crate::ErrorKind::Restarting), or if `code` panics, which also fails the handler.
    pub fn with<H: Handler<M> + ?Sized, M: 'static, T>(
        &mut self,
        handle: &Handle<H, M>,
        code: impl FnOnce(&mut H, &mut Context<M>) -> T,
    ) -> Result<T, Error> {
        self.in_control(|event_loop| event_loop.turn().lend(handle.id(), code))
    }

    /// Like [`with`](Self::with), and lends `host` as [`pump_with`](Self::pump_with) does: to `code`, and to any `on_start`.
    pub fn with_host<H: Handler<M> + ?Sized, M: 'static, T>(
        &mut self,
        handle: &Handle<H, M>,
        host: &mut dyn Any,
        code: impl FnOnce(&mut H, &mut Context<M>) -> T,
    ) -> Result<T, Error> {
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
