//! Methods for time.

use super::{Context, Scope};
use crate::base::id::{StreamId, TimerId};
use crate::source::timer::TimerPayload;
use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

/// # Timers
///
/// A timer is never early. Timers with one deadline fire in the order they were made. [`Duration::MAX`] means never.
///
/// A timer ends with its handler. [`tie_timer`](Self::tie_timer) makes it end with a stream too.
impl<A: ?Sized> Scope<'_, A> {
    /// The loop's time, read afresh.
    pub fn now(&self) -> Instant {
        self.state.driver.now()
    }

    /// The date and time, which can jump. In a simulation it starts at 2030-01-01 00:00 UTC, and moves with the loop's time.
    pub fn system_time(&self) -> SystemTime {
        self.state.driver.time_source().system_time()
    }

    /// Calls [`on_timer`](crate::Handler::on_timer) once, after `delay`.
    pub fn set_timer(&mut self, delay: Duration) -> TimerId {
        self.add_timer(delay, None, None)
    }

    /// Calls [`on_timer`](crate::Handler::on_timer) once, at `deadline`.
    ///
    /// A past deadline that a timer's own callback sets comes after the timers that are due, so it starves none.
    pub fn set_timer_at(&mut self, deadline: Instant) -> TimerId {
        TimerId(self.state.timers.add(self.me, deadline, Duration::ZERO, None, None))
    }

    /// Calls [`on_timer`](crate::Handler::on_timer) every `period`. It does not drift, and skips ticks that it missed.
    pub fn set_interval(&mut self, period: Duration) -> TimerId {
        self.add_timer(period, Some(period), None)
    }

    /// Makes the timer next due after `delay`. A repeating one keeps its period from there.
    ///
    /// False if the timer has ended. One that fires once ends when its `on_timer` returns, so it can be reset there.
    pub fn reset_timer(&mut self, timer: TimerId, delay: Duration) -> bool {
        self.state.timers.reset(timer.0, self.now(), delay)
    }

    /// Ends the timer, even if it is already due. False if it had ended.
    pub fn cancel_timer(&mut self, timer: TimerId) -> bool {
        self.state.timers.cancel(timer.0)
    }

    /// Cancels the timer, of any kind, after the stream's `on_close`, or now if that has come already.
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
        let Some(extensions) = self.state.streams.extensions_mut(stream.0) else {
            self.cancel_timer(timer);
            return;
        };
        extensions.tied().timers.add(timer.0, |timer| self.state.timers.is_live(timer));
    }

    fn add_timer(&mut self, delay: Duration, period: Option<Duration>, payload: Option<TimerPayload>) -> TimerId {
        TimerId(self.state.timers.add(self.me, self.now(), delay, period, payload))
    }
}

impl<M: 'static> Context<'_, M> {
    /// Gives `message` to this handler's [`on_message`](crate::Handler::on_message) after `delay`.
    /// It does not pass through the mailbox, so it is never refused.
    pub fn send_after(&mut self, delay: Duration, message: M) -> TimerId {
        self.add_timer(delay, None, Some(TimerPayload::Once(Box::new(message))))
    }

    /// Gives `message` to this handler once the turn's input and mail have been served, before the loop sleeps.
    ///
    /// One that is deferred from a timer or a deferred message waits for the next turn, so long work can go on in slices
    /// with I/O between them.
    pub fn defer(&mut self, message: M) -> TimerId {
        self.send_after(Duration::ZERO, message)
    }

    /// Like [`send_after`](Self::send_after), with the message that `make` returns every `period`.
    pub fn send_every(&mut self, period: Duration, make: impl FnMut() -> M + 'static) -> TimerId {
        let make = RefCell::new(make);
        self.add_timer(period, Some(period), Some(TimerPayload::Each(Rc::new(move || Box::new(make.borrow_mut()())))))
    }
}
