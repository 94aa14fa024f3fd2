//! What a callback can do. This file has the methods for handlers and the loop, and the others here have the rest.

mod datagrams;
mod files;
mod listeners;
mod processes;
#[cfg(feature = "quic")]
mod quic;
mod streams;
mod tasks;
mod timers;
mod watches;

use super::diagnostics::Stats;
use super::handle::Handle;
use super::handler::Handler;
use super::restart::Restart;
use super::state::{Shutdown, State};
use crate::base::error::{Error, Result};
use crate::base::id::{HandlerId, StreamId};
use crate::base::table::{Index, Key};
use crate::buffer::MemoryCharge;
use crate::driver::Signal;
use crate::mailbox::address::Address;
use std::any::{Any, type_name};
use std::fmt::{self, Debug};
use std::ops::Range;

/// What every callback gets: a [`Scope`] that knows its handler's message type `M`.
pub type Context<'a, M = ()> = Scope<'a, &'a Address<M>>;

/// What a handler can ask of its loop.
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
/// `A` is there only to tell the two apart, so never name it. The methods that involve messages need a [`Context`].
///
/// Calls take effect in order, and their events come in later callbacks. What a handler opens or sets is
/// its own, and ends with it, but any handler may use any id of its loop. A call with a stale id does nothing, or
/// returns [`Gone`](crate::ErrorKind::Gone) if it returns anything.
// Coercion and not `Deref`, through which `cx.set_timer_at(cx.now() + delay)` would fail the borrow checker.
pub struct Scope<'a, A: ?Sized = dyn Debug + 'a> {
    state: &'a mut State,
    host: Option<&'a mut dyn Any>,
    me: Index,
    address: A,
}

impl<'a> Scope<'a, ()> {
    #[inline]
    pub(crate) fn new(state: &'a mut State, host: Option<&'a mut dyn Any>, me: Index) -> Self {
        Self { state, host, me, address: () }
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
        HandlerId(self.key())
    }

    /// Adds a child, which starts after this callback and ends no later than this handler.
    pub fn spawn<H: Handler<M>, M: 'static>(&mut self, handler: H) -> Handle<H, M> {
        self.spawn_boxed(Box::new(handler))
    }

    /// Like [`spawn`](Self::spawn), for a `Box<dyn Handler>` whose type is chosen at run time.
    pub fn spawn_boxed<H: Handler<M> + ?Sized, M: 'static>(&mut self, handler: Box<H>) -> Handle<H, M> {
        self.state.spawn(Some(self.me), handler)
    }

    /// Adds a child that serves one stream. It gets the stream in [`on_adopt`](Handler::on_adopt), with its unread input,
    /// and is stopped after the stream's `on_close`.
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
            extensions.tied().handlers.add(child.id().0, |handler| self.state.actors.table().get(handler).is_some());
        }
        self.hand_over(stream, child.id()).map(|()| child)
    }

    /// Adds a child that `factory` makes, and makes it anew whenever it fails, within the limit of `policy`.
    ///
    /// Its id, its address and its waiting messages survive a restart. The message that it failed on, and whatever it
    /// owned, do not. Each failure is logged, and only the final one comes to [`on_child_stop`](Handler::on_child_stop).
    /// A child that stops, or fails during a shutdown, is not restarted.
    pub fn supervise<H: Handler<M>, M: 'static>(
        &mut self,
        policy: &Restart,
        factory: impl FnMut() -> H + 'static,
    ) -> Handle<H, M> {
        self.state.supervise(Some(self.me), policy, factory)
    }

    /// Stops this handler after this callback: first its children, then `on_close` for each stream, then `on_stop`.
    /// The loop goes on to flush those streams. Messages that are still waiting are dropped.
    pub fn stop(&mut self) {
        self.stop_handler(self.id());
    }

    /// Does to `handler` what [`stop`](Self::stop) does to this one.
    pub fn stop_handler(&mut self, handler: HandlerId) {
        self.state.actors.stop(handler.0);
    }

    /// Stops this handler from keeping the loop alive: it is stopped once all others have, and their streams are done.
    pub fn run_in_background(&mut self) {
        self.state.actors.run_in_background(self.key());
    }

    /// Shuts the loop down: closes every listener, calls each [`on_shutdown`](Handler::on_shutdown), and aborts
    /// whatever is left when the [grace time](crate::Builder::grace) ends.
    pub fn shutdown(&mut self) {
        self.note_shutdown_request();
        self.state.shut_down();
    }

    /// Like [`shutdown`](Self::shutdown) with no grace time. It also cuts short a shutdown that is under way.
    pub fn shutdown_now(&mut self) {
        self.note_shutdown_request();
        self.state.shut_down_now();
    }

    fn note_shutdown_request(&mut self) {
        if !self.is_shutting_down() {
            self.state.shut_down_by = Some(self.id());
        }
    }

    /// Whether a shutdown has begun.
    pub fn is_shutting_down(&self) -> bool {
        self.state.shutdown != Shutdown::No
    }

    /// Whether this loop is a host in a simulation, where a part that needs threads or real I/O must do without them.
    pub fn is_simulated(&self) -> bool {
        self.state.inbox.remote.is_simulated()
    }

    /// For a failure that no handler deals with.
    pub(crate) fn report_unhandled(&self, failure: &Error) {
        self.state.inbox.remote.report_unhandled(failure);
    }

    /// Counts `bytes` that the program holds for its clients in the loop's [`MemoryBudget`](crate::MemoryBudget), for as
    /// long as the result is kept. Streams then get that much less. Without a budget this does nothing.
    pub fn charge_memory(&self, bytes: usize) -> MemoryCharge {
        self.state.streams.memory_budget().map(|budget| budget.charge(bytes)).unwrap_or_default()
    }

    /// The same as [`EventLoop::stats`](crate::EventLoop::stats).
    pub fn stats(&self) -> Stats {
        self.state.stats()
    }

    /// The same as [`EventLoop::dump`](crate::EventLoop::dump).
    pub fn dump(&self) -> String {
        self.state.dump()
    }

    /// A random number in `range`, for jitter and the like, and not for secrets. An empty range gives its start.
    ///
    /// In a simulation it comes from the seed.
    pub fn random(&mut self, range: Range<u64>) -> u64 {
        if range.is_empty() { range.start } else { self.state.random.u64(range) }
    }

    /// Lends `code` the state that the host gave to [`pump_with`](crate::EventLoop::pump_with) or the like, beside the context.
    ///
    /// It is an error if the host lent nothing or another type, or if an enclosing `with_host` has it.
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
    /// Every handler that watches gets it, on every loop. Once none does, the signal does what it did before.
    /// On Unix a handler that the program had for it is still called, and `signal-hook` and tokio can join at any time.
    /// If that handler is to run once (`SA_RESETHAND`), the default action returns after it, watched or not.
    ///
    /// On Windows only [`Signal::Interrupt`] can be watched, and only if the program has no `ctrlc` handler.
    pub fn watch_signal(&mut self, signal: Signal) -> Result<(), Error> {
        self.state.signals.watch(self.key(), signal)
    }

    /// Ends this handler's watch on `signal`.
    pub fn unwatch_signal(&mut self, signal: Signal) {
        self.state.signals.unwatch(self.key(), |watched| watched == signal);
    }
}

impl<A: ?Sized> Debug for Scope<'_, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(&self.id()).finish()
    }
}
