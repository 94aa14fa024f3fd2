//! Making one callback: who watches it, how long it took, and what its error or panic costs.

use super::Turn;
use super::observer::Subject;
use super::tracing;
use crate::base::error::{BoxError, Error, Panic, Result, catch};
use crate::base::id::{HandlerId, StreamId};
use crate::base::table::Index;
use crate::driver::replay;
use crate::runtime::context::Scope;
use crate::runtime::dyn_handler::{Call, DynHandler};
use crate::sync::pulse::Site;
use std::time::Instant;

pub(super) trait Callback: FnOnce(&mut dyn DynHandler, Scope<'_, ()>) -> Result {}
impl<F: FnOnce(&mut dyn DynHandler, Scope<'_, ()>) -> Result> Callback for F {}

impl Turn<'_> {
    #[inline]
    pub(super) fn dyn_handler(&mut self, handler: Index) -> &mut dyn DynHandler {
        self.runner.handlers[handler as usize]
            .as_deref_mut()
            .expect("a handler starts before anything else happens to it")
    }

    /// Makes a callback whose error fails the handler.
    #[inline]
    pub(super) fn call(&mut self, handler: Index, call: Call<'_>) {
        self.observe(handler, call.site(), Subject::Other(&call));
        self.invoke_or_fail(handler, call.site(), call.stream(), |dyn_handler, scope| dyn_handler.call(scope, call));
    }

    #[inline(always)]
    pub(super) fn invoke_or_fail(
        &mut self,
        handler: Index,
        site: Site,
        stream: Option<StreamId>,
        callback: impl Callback,
    ) {
        if let Err(error) = self.invoke(handler, site, stream, callback) {
            self.fail(handler, error);
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, handler: Index, error: Error) {
        if let Some(observer) = &mut self.runner.observer {
            observer.fail(&error);
        }
        tracing::failed(self.state, handler, &error);
        self.state.actors.fail(self.state.actors.key_at(handler), error);
    }

    #[inline(always)]
    pub(super) fn observe(&mut self, handler: Index, site: Site, subject: Subject<'_>) {
        if let Some(observer) = &mut self.runner.observer {
            let id = HandlerId(self.state.actors.key_at(handler));
            self.runner.has_replay_ended =
                !observer.begin(id, self.state.actors.name_at(handler), site.name(), subject);
        }
    }

    #[inline(always)]
    pub(super) fn has_replay_ended(&self) -> bool {
        replay::IS_BUILT && self.runner.has_replay_ended
    }

    /// Returns the callback's error. A panic is dealt with here.
    #[inline(always)]
    pub(super) fn invoke(
        &mut self,
        handler: Index,
        site: Site,
        stream: Option<StreamId>,
        callback: impl Callback,
    ) -> Result<(), Error> {
        if self.has_replay_ended() {
            return Ok(());
        }
        let outcome = self.enter(handler, site, stream, callback);
        self.take_outcome(handler, site, stream, outcome)
    }

    /// Like `invoke`, for a loop that is not `is_watched`.
    #[inline(always)]
    pub(super) fn invoke_unwatched(
        &mut self,
        handler: Index,
        site: Site,
        stream: Option<StreamId>,
        callback: impl Callback,
    ) -> Result<(), Error> {
        let outcome = {
            let _span = tracing::enter_callback(self.state, handler, site.name(), stream);
            self.state.pulse.enter(handler, site);
            self.guard(handler, callback)
        };
        self.state.pulse.leave();
        self.take_outcome(handler, site, stream, outcome)
    }

    #[inline(always)]
    fn take_outcome(
        &mut self,
        handler: Index,
        site: Site,
        stream: Option<StreamId>,
        outcome: Result<Result, Panic>,
    ) -> Result<(), Error> {
        match outcome {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) => Err(self.callback_error(handler, site, error)),
            Err(panic) => self.take_panic(handler, site, stream, panic),
        }
    }

    #[cold]
    fn callback_error(&mut self, handler: Index, site: Site, error: BoxError) -> Error {
        Error::custom(format_args!("{}::{}", self.state.actors.name_at(handler), site.name()), error)
    }

    /// Returns it as the callback's error, if it is to cost only the stream.
    #[cold]
    fn take_panic(&mut self, handler: Index, site: Site, stream: Option<StreamId>, panic: Panic) -> Result<(), Error> {
        let Some(stream) = stream.filter(|_| self.state.actors.isolates_panics(handler)) else {
            self.on_panic(handler, site.name(), panic);
            return Ok(());
        };
        self.state.streams.writer().end_pacing(None);
        let error = Error::panic(format_args!("{}::{}", self.state.actors.name_at(handler), site.name()), panic);
        log::error!("{stream}: {error}");
        self.fail_if_tested(&error);
        // An `Err` from these two callbacks would fail the whole handler, so the panic is only logged.
        if matches!(site, Site::Close | Site::Error) { Ok(()) } else { Err(error) }
    }

    /// An unchecked replay is a test, which must not pass with a panic, whoever handles that.
    pub(super) fn fail_if_tested(&mut self, panic: &Error) {
        if self.state.driver.journal().is_some_and(replay::Journal::is_regression_test) {
            self.runner.failure.get_or_insert(panic.clone());
        }
    }

    #[inline]
    pub(super) fn enter<T>(
        &mut self,
        handler: Index,
        site: Site,
        stream: Option<StreamId>,
        code: impl FnOnce(&mut dyn DynHandler, Scope<'_, ()>) -> T,
    ) -> Result<T, Panic> {
        self.timed(handler, site, stream, |turn| turn.guard(handler, code))
    }

    #[inline(always)]
    fn guard<T>(
        &mut self,
        handler: Index,
        code: impl FnOnce(&mut dyn DynHandler, Scope<'_, ()>) -> T,
    ) -> Result<T, Panic> {
        let dyn_handler =
            self.runner.handlers[handler as usize].as_deref_mut().expect("only started handlers are called");
        catch(|| code(dyn_handler, Scope::new(self.state, self.host.as_deref_mut(), handler)))
    }

    #[inline(always)]
    pub(super) fn timed<T>(
        &mut self,
        handler: Index,
        site: Site,
        stream: Option<StreamId>,
        code: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let _span = tracing::enter_callback(self.state, handler, site.name(), stream);
        let start = self.runner.slow_callback.map(|_| self.state.driver.now());
        self.state.pulse.enter(handler, site);
        let result = code(self);
        self.state.pulse.leave();
        if let Some(start) = start {
            self.report_if_slow(handler, site.name(), start);
        }
        result
    }

    #[cold]
    fn report_if_slow(&mut self, handler: Index, callback: &str, start: Instant) {
        let time = self.state.driver.now() - start;
        if self.runner.slow_callback.is_some_and(|limit| time >= limit) {
            let id = HandlerId(self.state.actors.key_at(handler));
            log::warn!("{}::{callback} of {id} held up its loop for {time:.1?}", self.state.actors.name_at(handler));
        }
    }
}
