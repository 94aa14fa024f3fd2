//! Running a loop from inside a host's own.

use super::EventLoop;
use crate::base::error::{Error, Result};
use crate::runtime::turn::Turn;
use crate::runtime::turn::budget::Budget;
use crate::runtime::turn::pump::WhenIdle;
use crate::sync::park::InLoop;
use std::any::Any;
use std::io;
use std::time::{Duration, Instant};

/// The state of the loop after a [pump](EventLoop::pump). No variants will be added, so a `match` needs no wildcard.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Status {
    /// There is nothing to do until the next event.
    Idle,
    /// The time ran out with work left.
    Busy,
    /// Every handler has stopped, and every closing stream is done.
    Finished,
}

/// How the host learns that a pump is due.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum HostWake {
    Closure,
    Future,
    #[cfg(unix)]
    Descriptor,
    #[cfg(feature = "sim")]
    Simulation,
}

/// # Embedding
///
/// These methods run the loop inside an application that has its own main loop, called the *host*. Handlers run on the
/// host's thread. A game calls [`pump`](Self::pump) once per frame. A host that sleeps also needs to be woken, by
/// [a closure](Self::wake_with), [a future](Self::due) or, on Unix, a file descriptor.
impl EventLoop {
    /// Processes ready events for up to about `budget`, and returns without waiting for more.
    ///
    /// The budget is checked between callbacks, and includes time to flush their writes. A call can therefore overrun
    /// by about one callback and its flush. A call makes progress even with a zero budget. The next call starts with
    /// the sources that this call did not reach.
    ///
    /// As with [`run`](Self::run), a handler's failure is returned once the loop has finished.
    /// [`shutdown_cause`](Self::shutdown_cause) reports it earlier.
    pub fn pump(&mut self, budget: Duration) -> Result<Status, Error> {
        self.drive(self.state.driver.now(), budget, WhenIdle::Return, None)
    }

    /// Like [`pump`](Self::pump), but lets handlers borrow `host` through [`with_host`](crate::Scope::with_host).
    ///
    /// `host` is matched by its exact type. If the value is in a `Box` or behind a guard, pass `&mut *world`.
    ///
    /// ```
    /// # use maypole::{Context, EventLoop, Handler, Result};
    /// # use std::time::Duration;
    /// struct World { score: u32 }
    /// struct Scorer;
    ///
    /// impl Handler<u32> for Scorer {
    ///     fn on_message(&mut self, cx: &mut Context<u32>, points: u32) -> Result {
    ///         Ok(cx.with_host(|world: &mut World, _| world.score += points)?)
    ///     }
    /// }
    ///
    /// # fn main() -> Result {
    /// let (mut event_loop, mut world) = (EventLoop::new()?, World { score: 0 });
    /// event_loop.spawn(Scorer).address().send(3)?;
    /// while world.score < 3 {
    ///     event_loop.pump_with(Duration::from_millis(2), &mut world)?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn pump_with(&mut self, budget: Duration, host: &mut dyn Any) -> Result<Status, Error> {
        self.drive(self.state.driver.now(), budget, WhenIdle::Return, Some(host))
    }

    /// Runs the loop until `deadline` or until it has finished, sleeping when there is nothing to do.
    ///
    /// Use this between the ticks of a fixed-step server. It can overrun the deadline as much as `pump` can overrun its
    /// budget.
    pub fn run_until(&mut self, deadline: Instant) -> Result<Status, Error> {
        self.drive_until(deadline, None)
    }

    /// Like [`run_until`](Self::run_until), but makes `host` available to handlers, as [`pump_with`](Self::pump_with)
    /// does.
    pub fn run_until_with(&mut self, deadline: Instant, host: &mut dyn Any) -> Result<Status, Error> {
        self.drive_until(deadline, Some(host))
    }

    /// Returns when `pump` must next be called, if no input or message arrives first.
    ///
    /// Returns the current time if work is pending, and `None` if nothing is scheduled.
    pub fn next_deadline(&self) -> Option<Instant> {
        if self.state.is_finished() {
            return None;
        }
        let deadline =
            if self.runner.is_due(&self.state) { Some(self.state.driver.now()) } else { self.state.next_deadline() };
        deadline.into_iter().chain(self.journal.next_deadline()).min()
    }

    /// Has a helper thread call `wake` when a pump is due: for I/O, a message, a timer or leftover work.
    ///
    /// `wake` should only notify the host's thread to call `pump`. It is not called again until the host has used the
    /// loop, and is never called while the loop is idle. A second call to this method replaces the closure. Dropping
    /// the loop stops the helper thread without joining it, so a call to `wake` that is in progress may finish
    /// afterwards.
    pub fn wake_with(&mut self, wake: impl FnMut() + Send + 'static) -> Result<(), Error> {
        self.set_host_wake(HostWake::Closure, |event_loop| event_loop.state.driver.wake_with(Box::new(wake)))
    }

    /// A descriptor that is readable while a pump is due: for I/O, a message, a timer or leftover work.
    ///
    /// Poll the descriptor level-triggered, and never read from it. On Linux it is the poller's own descriptor. On
    /// other systems a helper thread signals it. A loop can use either this or [`wake_with`](Self::wake_with), but not
    /// both.
    #[cfg(unix)]
    pub fn descriptor(&mut self) -> Result<std::os::fd::OwnedFd, Error> {
        self.set_host_wake(HostWake::Descriptor, |event_loop| event_loop.state.driver.descriptor())
    }

    pub(super) fn set_host_wake<T>(
        &mut self,
        host_wake: HostWake,
        set_up: impl FnOnce(&Self) -> io::Result<T>,
    ) -> Result<T, Error> {
        if self.host_wake.is_some_and(|other| other != host_wake) && !self.state.driver.is_simulated() {
            let has_future = host_wake == HostWake::Future || self.host_wake == Some(HostWake::Future);
            let ways = if has_future { "`due` or in another way" } else { "a closure or a descriptor" };
            return Err(Error::invalid(format_args!("a loop wakes its host through {ways}, not both")));
        }
        self.in_control(|event_loop| {
            let result = set_up(event_loop).map_err(|error| Error::io("cannot arrange to wake the host", error))?;
            event_loop.host_wake = Some(host_wake);
            Ok(result)
        })
    }

    /// Any other simulated loop has its `Sim` for a host.
    fn is_pumped_by_test(&self) -> bool {
        self.state.driver.is_simulated() && self.host_wake.is_none()
    }

    fn drive_until(&mut self, deadline: Instant, host: Option<&mut dyn Any>) -> Result<Status, Error> {
        let now = self.state.driver.now();
        let left = deadline.saturating_duration_since(now);
        let left = self.state.driver.journal().map_or(left, |journal| journal.time_left(left));
        self.drive(now, left, WhenIdle::Sleep, host)
    }

    fn drive(
        &mut self,
        now: Instant,
        length: Duration,
        when_idle: WhenIdle,
        host: Option<&mut dyn Any>,
    ) -> Result<Status, Error> {
        let budget = Budget::new(now, length);
        let is_simulated = self.is_pumped_by_test() && when_idle == WhenIdle::Return;
        if !is_simulated {
            self.check_not_simulated()?;
        }
        if self.journal.replays_handlers() {
            return self.replay_handlers(host).map(|()| Status::Finished);
        }
        if host.is_some() {
            self.journal.note_host_access("the state that the host lends");
        }
        let pumped = self.in_control(|Self { runner, state, reader, .. }| {
            let mut turn = Turn { runner, state, budget, host, is_pump: when_idle == WhenIdle::Return };
            turn.catch_up(now);
            if is_simulated { turn.pump_without_time(reader) } else { turn.pump(reader, when_idle) }
        });
        let replayed = self.journal.conclude(self.state.is_finished());
        let has_replay_ended = replayed.transpose()?.is_some();
        let is_due = !has_replay_ended && pumped?;
        if self.state.is_finished() || has_replay_ended {
            return self.runner.take_failure(&self.state).map_or(Ok(Status::Finished), Err);
        }
        Ok(if is_due { Status::Busy } else { Status::Idle })
    }

    /// Only one thread may wait at a time, so whoever waits for the host stands aside while `code` runs.
    #[inline]
    pub(super) fn in_control<T>(&mut self, code: impl FnOnce(&mut Self) -> T) -> T {
        let _in_loop = InLoop::enter();
        self.journal.enter();
        if self.host_wake.is_some() {
            self.turn().take_back();
        }
        self.state.note_busy(true);
        let result = code(self);
        self.state.note_busy(false);
        if self.host_wake.is_some() {
            if let Some(due) = &self.due {
                due.clear();
            }
            self.turn().hand_off();
        }
        self.journal.leave();
        result
    }
}
