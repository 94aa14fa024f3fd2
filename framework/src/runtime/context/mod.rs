//! What a callback can do. This file has the methods for handlers and the loop, and the others here have the rest.

mod datagrams;
mod files;
mod group;
mod listeners;
mod processes;
#[cfg(feature = "quic")]
mod quic;
mod stream_states;
mod streams;
mod tasks;
mod timers;
mod watches;

use super::diagnostics::Stats;
use super::handle::Handle;
use super::handler::Handler;
use super::recorded::taped;
use super::restart::Restart;
use super::state::{Shutdown, State};
use crate::base::error::{Error, Result};
use crate::base::id::{HandlerId, StreamId};
use crate::base::sweep::sweep_and_push;
use crate::base::table::{Index, Key};
use crate::buffer::MemoryCharge;
use crate::driver::Signal;
use crate::mailbox::address::Address;
use std::any::{Any, type_name};
use std::fmt::{self, Debug};
use std::ops::Range;

/// The context passed to every callback: a [`Scope`] that also knows the handler's message type `M`.
pub type Context<'a, M = ()> = Scope<'a, &'a Address<M>>;

/// A handler's interface to its loop: streams, listeners, timers, child handlers and more.
///
/// A `&mut Context<M>` coerces to `&mut Scope`, so a helper that takes the latter needs no generics:
///
/// ```
/// # use maypole::{Context, Error, Result, Scope, StreamId};
/// fn greet(cx: &mut Scope, stream: StreamId) -> Result<(), Error> {
///     cx.write(stream, format!("hello, {}\n", cx.peer_addr(stream)?));
///     Ok(())
/// }
/// # fn callback(cx: &mut Context<String>, stream: StreamId) -> Result { Ok(greet(cx, stream)?) }
/// ```
///
/// The parameter `A` only distinguishes `Scope` from `Context`, so you never need to name it. The methods that involve
/// messages need a [`Context`].
///
/// Calls take effect in order. The events that they cause are delivered in later callbacks.
///
/// A handler owns what it creates, such as streams and timers, and these end when it stops. Any handler may use any id
/// from the same loop. A call with a stale id does nothing, or returns a [`Gone`](crate::ErrorKind::Gone) error if it
/// returns a `Result`.
// `Context` coerces to `Scope` instead of using `Deref`. With `Deref`, the borrow checker would reject
// `cx.set_timer(deadline - cx.now())`.
pub struct Scope<'a, A: ?Sized = dyn Debug + 'a> {
    pub(super) state: &'a mut State,
    host: Option<&'a mut dyn Any>,
    me: Index,
    address: A,
}

impl<'a> Scope<'a, ()> {
    #[inline]
    pub(crate) fn new(state: &'a mut State, host: Option<&'a mut dyn Any>, me: Index) -> Self {
        Self { state, host, me, address: () }
    }

    pub(crate) fn reborrow(&mut self) -> Scope<'_, ()> {
        Scope { state: self.state, host: self.host.as_deref_mut(), me: self.me, address: () }
    }

    #[inline]
    pub(crate) fn at<M>(self, address: &'a Address<M>) -> Context<'a, M> {
        Scope { state: self.state, host: self.host, me: self.me, address }
    }
}

impl<M> Context<'_, M> {
    /// This handler's own address.
    pub fn address(&self) -> Address<M> {
        self.address.clone()
    }
}

impl<A: ?Sized> Scope<'_, A> {
    fn key(&self) -> Key {
        self.state.actors.key_at(self.me)
    }

    /// This handler's id.
    pub fn id(&self) -> HandlerId {
        self.state.tape.replayed_id().unwrap_or_else(|| HandlerId(self.key()))
    }

    /// Spawns a child handler. The child starts after this callback returns, and stops no later than this handler.
    pub fn spawn<H: Handler<M>, M: 'static>(&mut self, handler: H) -> Handle<H, M> {
        self.spawn_boxed(Box::new(handler))
    }

    /// Like [`spawn`](Self::spawn), for a `Box<dyn Handler>` whose type is chosen at run time.
    pub fn spawn_boxed<H: Handler<M> + ?Sized, M: 'static>(&mut self, handler: Box<H>) -> Handle<H, M> {
        let child = self.state.spawn(Some(self.me), handler);
        self.state.tape.note_child(child)
    }

    /// Spawns a child handler that serves one stream.
    ///
    /// The child receives the stream in [`on_adopt`](Handler::on_adopt), with its unread input. The child is stopped
    /// after the stream's `on_close`.
    pub fn spawn_for<H: Handler<M>, M: 'static>(
        &mut self,
        stream: StreamId,
        handler: H,
    ) -> Result<Handle<H, M>, Error> {
        if !self.is_open(stream) {
            return Err(Error::gone(stream));
        }
        let child = self.spawn(handler);
        if let Some(extensions) = self.state.streams.extensions_mut(stream.0) {
            let is_live = |&handler: &Key| self.state.actors.table().get(handler).is_some();
            sweep_and_push(&mut extensions.tied().handlers, child.id().0, is_live);
        }
        self.hand_over(stream, child.id()).map(|()| child)
    }

    /// Spawns a child handler from `factory`, and restarts it with a new instance whenever it fails, up to the limit in
    /// `policy`.
    ///
    /// The child keeps its id, its address and its queued messages across a restart. It loses the message that it
    /// failed on, and everything that it owned. Every failure is logged, but only the final failure is passed to
    /// [`on_child_stop`](Handler::on_child_stop). A child is not restarted if it stops normally, or if it fails once
    /// a shutdown has reached `on_shutdown`.
    pub fn supervise<H: Handler<M>, M: 'static>(
        &mut self,
        policy: &Restart,
        factory: impl FnMut() -> H + 'static,
    ) -> Handle<H, M> {
        let child = self.state.supervise(Some(self.me), policy, factory);
        self.state.tape.note_child(child)
    }

    /// Stops this handler after the current callback returns.
    ///
    /// Its children stop first. Then `on_close` is called for each of its streams, and then `on_stop`. The loop
    /// continues to flush those streams. Messages still in the mailbox are dropped, except in a graceful shutdown, which
    /// delivers them first.
    pub fn stop(&mut self) {
        self.stop_handler(self.id());
    }

    /// Stops this handler once the shutdown has finished the work under way. This is the default
    /// [`on_shutdown`](Handler::on_shutdown). Outside a shutdown it is [`stop`](Self::stop).
    ///
    /// The loop stops reading from the connections that the handler has accepted. The handler keeps running while any
    /// loop of its group has pending messages (deferred ones too), jobs or requests, or is still answering a client.
    /// It also waits for an upload: an outbound connection's output that [`on_write`](Handler::on_write) or a task goes
    /// on with once the queue has room.
    ///
    /// After four fifths of the [grace period](crate::Builder::grace) it stops in any case, and its unfinished replies
    /// and uploads end in a reset. If its tasks are still at work then, so do all its outbound connections.
    pub fn stop_when_drained(&mut self) {
        taped!(self.stop_when_drained() => self.state.begin_draining(self.key()));
    }

    /// Stops `handler`, as if it had called [`stop`](Self::stop).
    pub fn stop_handler(&mut self, handler: HandlerId) {
        taped!(self.stop_handler(handler) => self.state.actors.stop(handler.0));
    }

    /// Marks this handler as a background handler, which does not keep the loop running.
    ///
    /// It is stopped once all other handlers have stopped and their streams have finished closing. It first gets
    /// the messages that they have sent. In a shutdown it waits for them for four fifths of the grace period at most.
    pub fn run_in_background(&mut self) {
        taped!(self.run_in_background() => self.state.actors.run_in_background(self.key()));
    }

    /// Starts a graceful shutdown of the loop.
    ///
    /// The loop closes its listeners, except those opened with `open_during_shutdown`, and delivers the messages that
    /// are waiting. It then calls each handler's [`on_shutdown`](Handler::on_shutdown). It aborts whatever is left when
    /// the [grace period](crate::Builder::grace) ends.
    pub fn shutdown(&mut self) {
        taped!(self.shutdown() => {
            self.note_shutdown_request();
            self.state.shut_down();
        });
    }

    /// Like [`shutdown`](Self::shutdown) with no grace time. It also cuts short a shutdown that is under way.
    ///
    /// The messages that this drops are logged, and do not make `run` fail.
    pub fn shutdown_now(&mut self) {
        taped!(self.shutdown_now() => {
            self.note_shutdown_request();
            self.state.shut_down_now();
        });
    }

    fn note_shutdown_request(&mut self) {
        if !self.is_shutting_down() {
            self.state.shut_down_by = Some(self.id());
        }
    }

    /// Whether a shutdown has begun.
    pub fn is_shutting_down(&self) -> bool {
        taped!(self.is_shutting_down() => self.state.shutdown != Shutdown::No)
    }

    /// Returns whether this loop runs in a simulation. Code must not use threads or real I/O there.
    pub fn is_simulated(&self) -> bool {
        taped!(self.is_simulated() => self.state.inbox.remote.is_simulated())
    }

    /// Adds a line to the timeline of a simulation. Elsewhere it does nothing, and does not format `text`.
    pub fn note(&self, text: impl fmt::Display) {
        self.state.driver.note(&text);
    }

    /// Returns whether all input of this loop is recorded or replayed, as by `Builder::record`. If so, no output may
    /// depend on the wall clock, not even that of a future.
    pub fn is_recorded(&self) -> bool {
        taped!(self.is_recorded() => self.state.driver.is_recorded())
    }

    /// Returns whether this loop is replaying a recording.
    ///
    /// During a replay, a handler should skip side effects that bypass the loop, such as writing to a database. It
    /// should otherwise behave the same.
    pub fn is_replay(&self) -> bool {
        self.state.driver.is_replay()
    }

    /// Ends this loop's recording, if it [`is_recorded`](Self::is_recorded), and logs a warning with `reason`.
    ///
    /// Call this before a handler takes input that bypasses the loop. A replay ends at the same point. A flight
    /// recorder is not stopped, because it records such input when it reaches a handler as a message.
    pub fn end_recording(&self, reason: &str) {
        self.state.driver.end_recording(reason);
    }

    /// For a failure that no handler deals with.
    pub(crate) fn report_unhandled(&self, failure: &Error) {
        self.state.inbox.remote.report_unhandled(failure);
    }

    /// Counts `bytes` of application memory against the loop's [`MemoryBudget`](crate::MemoryBudget), until the
    /// returned guard is dropped.
    ///
    /// Use it for memory held on behalf of clients. That much less is then available to streams.
    pub fn charge_memory(&self, bytes: usize) -> MemoryCharge {
        self.state.streams.memory_budget().charge(bytes)
    }

    /// The same as [`EventLoop::stats`](crate::EventLoop::stats).
    pub fn stats(&self) -> Stats {
        taped!(self.stats() => self.state.stats())
    }

    /// The same as [`EventLoop::dump`](crate::EventLoop::dump).
    pub fn dump(&self) -> String {
        taped!(self.dump() => self.state.dump())
    }

    /// Returns a random number in `range`, or the start of the range if it is empty. Use it for jitter, never for
    /// secrets.
    ///
    /// In a simulation it comes from the seed.
    pub fn random(&mut self, range: Range<u64>) -> u64 {
        taped!(self.random(range.start, range.end) => {
            if range.is_empty() { range.start } else { self.state.random.u64(range) }
        })
    }

    /// Calls `code` with the context and the application state passed to [`pump_with`](crate::EventLoop::pump_with) or
    /// a similar method.
    ///
    /// Returns an error if no state was passed, if the state is not a `T`, or if an enclosing `with_host` has already
    /// borrowed it.
    pub fn with_host<T: 'static, R>(&mut self, code: impl FnOnce(&mut T, &mut Self) -> R) -> Result<R, Error> {
        let mut host = self.host.take();
        let result = match host.as_deref_mut().map(<dyn Any>::downcast_mut) {
            Some(Some(host)) => Ok(code(host, self)),
            Some(None) => Err("the host lent another type"),
            None => Err("the host lent nothing to this callback, or it is borrowed already"),
        };
        self.host = host;
        result.map_err(|problem| Error::invalid(format_args!("cannot borrow a {}: {problem}", type_name::<T>())))
    }

    /// Sends `signal` to [`on_signal`](Handler::on_signal) in place of its default action.
    ///
    /// Every handler that watches the signal receives it, on every loop. When the last watch ends, the signal's
    /// previous behaviour is restored. A supervised handler keeps its watches when it fails, and gets a signal that has
    /// come meanwhile once it has restarted.
    ///
    /// On Unix, a signal handler that the program installed earlier is still called. `signal-hook` and tokio can
    /// register for the same signal at any time. If the earlier signal handler is one-shot (`SA_RESETHAND`), the
    /// default action is restored after it runs, even while the signal is watched.
    ///
    /// On Windows only [`Signal::Interrupt`] can be watched, and only if the program has no `ctrlc` handler.
    pub fn watch_signal(&mut self, signal: Signal) -> Result<(), Error> {
        taped!(self.watch_signal(signal) => self.state.signals.watch(self.key(), signal))
    }
}

impl<A: ?Sized> Debug for Scope<'_, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(&self.id()).finish()
    }
}
