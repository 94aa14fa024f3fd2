//! Methods for time.

use super::{Context, Scope};
use crate::base::id::{StreamId, TimerId};
use crate::base::sweep::sweep_and_push;
use crate::runtime::recorded::taped;
use crate::source::timer::TimerPayload;
use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

/// # Timers
///
/// A timer never fires early. Timers with the same deadline fire in the order they were created. [`Duration::MAX`]
/// means never.
///
/// A timer ends with its handler. [`tie_timer`](Self::tie_timer) makes it end with a stream too.
impl<A: ?Sized> Scope<'_, A> {
    /// Returns the current time on the loop's clock. The value is not cached.
    pub fn now(&self) -> Instant {
        self.state.tape.now(&self.state.driver)
    }

    /// Returns the wall-clock time, which can jump.
    ///
    /// In a simulation it starts at 2030-01-01 00:00 UTC, and advances with the loop's clock.
    pub fn system_time(&self) -> SystemTime {
        self.state.tape.system_time(&self.state.driver)
    }

    /// Calls [`on_timer`](crate::Handler::on_timer) once, after `delay`.
    pub fn set_timer(&mut self, delay: Duration) -> TimerId {
        self.add_timer(delay, None, None)
    }

    /// Calls [`on_timer`](crate::Handler::on_timer) every `period`. It does not drift, and skips ticks that it missed.
    /// For a fixed step, compute the steps that are due from [`now`](Self::now).
    pub fn set_interval(&mut self, period: Duration) -> TimerId {
        self.add_timer(period, Some(period), None)
    }

    /// Reschedules the timer to fire after `delay`. A repeating timer then continues with its usual period.
    ///
    /// Returns `false` if the timer has ended. A one-shot timer ends when its `on_timer` returns, so that callback can
    /// still reset it.
    pub fn reset_timer(&mut self, timer: TimerId, delay: Duration) -> bool {
        taped!(self.reset_timer(timer, delay) => self.state.timers.reset(timer.0, self.state.driver.now(), delay))
    }

    /// Cancels the timer, even if it is already due. Returns `false` if it had already ended.
    pub fn cancel_timer(&mut self, timer: TimerId) -> bool {
        taped!(self.cancel_timer(timer) => self.state.timers.cancel(timer.0))
    }

    /// Ties a timer of any kind to a stream, so that the timer is cancelled after the stream's `on_close`.
    ///
    /// If `on_close` has already been called, the timer is cancelled immediately.
    ///
    /// ```
    /// # use maypole::{Context, StreamId};
    /// # use std::time::Duration;
    /// # fn callback(cx: &mut Context<StreamId>, stream: StreamId) {
    /// let ping = cx.send_every(Duration::from_secs(20), move || stream);
    /// cx.tie_timer(ping, stream);
    /// # }
    /// ```
    pub fn tie_timer(&mut self, timer: TimerId, stream: StreamId) {
        taped!(self.tie_timer(timer, stream) => match self.state.streams.extensions_mut(stream.0) {
            Some(extensions) => sweep_and_push(&mut extensions.tied().timers, timer.0, |&timer| self.state.timers.is_live(timer)),
            None => _ = self.state.timers.cancel(timer.0),
        });
    }

    fn add_timer(&mut self, delay: Duration, period: Option<Duration>, payload: Option<TimerPayload>) -> TimerId {
        taped!(self.set_timer(delay, period.unwrap_or_default()) => {
            TimerId(self.state.timers.add(self.me, self.state.driver.now(), delay, period, payload))
        })
    }
}

impl<M: 'static> Context<'_, M> {
    /// Gives `message` to this handler's [`on_message`](crate::Handler::on_message) after `delay`.
    /// It does not pass through the mailbox, so it is never refused.
    pub fn send_after(&mut self, delay: Duration, message: M) -> TimerId {
        self.add_timer(delay, None, Some(TimerPayload::Once(Box::new(message))))
    }

    /// Delivers `message` to this handler after the current turn's input and messages, before the loop sleeps.
    ///
    /// When called from a timer callback or for a deferred message, delivery waits for the next turn. This lets you
    /// split long work into steps, with I/O between them.
    pub fn defer(&mut self, message: M) -> TimerId {
        self.send_after(Duration::ZERO, message)
    }

    /// Like [`send_after`](Self::send_after), with the message that `make` returns every `period`.
    pub fn send_every(&mut self, period: Duration, make: impl FnMut() -> M + 'static) -> TimerId {
        let make = RefCell::new(make);
        self.add_timer(period, Some(period), Some(TimerPayload::Each(Rc::new(move || Box::new(make.borrow_mut()())))))
    }
}
