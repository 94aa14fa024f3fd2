//! Running a loop from inside a host's own.

use super::EventLoop;
use crate::base::error::{Error, Result};
use crate::runtime::turn::budget::Budget;
use crate::runtime::turn::pump::WhenIdle;
use crate::sync::park::InLoop;
use std::any::Any;
use std::io;
use std::time::{Duration, Instant};

/// Where a [pump](EventLoop::pump) left the loop. There will never be a fourth, so a `match` needs no wildcard.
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
/// The host keeps its own loop, and handlers run on the host's thread. A game calls [`pump`](Self::pump) once a frame.
/// A host that sleeps also asks to be woken, by [a closure](Self::wake_with), [a future](Self::due) or, on Unix, by a descriptor.
impl EventLoop {
    /// Does the work that is ready, for about `budget` at most, and never waits.
    ///
    /// The budget is checked between callbacks, and allows for flushing what they wrote. So a pump overruns by about
    /// one callback and the flush that it causes. Even with no budget it makes progress, and the next one resumes with
    /// the sources that this one did not reach. A handler's failure comes back once the loop has finished, as from
    /// [`run`](Self::run), and [`shutdown_cause`](Self::shutdown_cause) tells of it before that.
    pub fn pump(&mut self, budget: Duration) -> Result<Status, Error> {
        self.drive(Budget::new(self.state.driver.now(), budget), WhenIdle::Return, None)
    }

    /// Like [`pump`](Self::pump), and lends `host` to the handlers, for [`with_host`](crate::Scope::with_host).
    ///
    /// It is found by its exact type, so lend what is in a `Box` or behind a guard as `&mut *world`.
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
        self.drive(Budget::new(self.state.driver.now(), budget), WhenIdle::Return, Some(host))
    }

    /// Serves, and waits when there is nothing to do, until `deadline` or until the loop has finished.
    ///
    /// This is the rest between two steps of a fixed-step server. It keeps to the deadline as a pump does to its budget.
    pub fn run_until(&mut self, deadline: Instant) -> Result<Status, Error> {
        self.drive(self.budget_until(deadline), WhenIdle::Sleep, None)
    }

    /// Like [`run_until`](Self::run_until), and lends `host` as [`pump_with`](Self::pump_with) does.
    pub fn run_until_with(&mut self, deadline: Instant, host: &mut dyn Any) -> Result<Status, Error> {
        self.drive(self.budget_until(deadline), WhenIdle::Sleep, Some(host))
    }

    /// When a pump is next due if no input or message comes first: now if work is left, and `None` for never.
    pub fn next_deadline(&self) -> Option<Instant> {
        if self.state.is_finished() {
            return None;
        }
        if self.runner.is_due(&self.state) { Some(self.state.driver.now()) } else { self.state.next_deadline() }
    }

    /// Has a helper thread call `wake` when a pump is due: for I/O, a message, a timer or leftover work.
    ///
    /// `wake` should only tell the host's thread to pump. It is not called again until the host has used the loop, and
    /// never while the loop is idle. A second closure replaces the first. Dropping the loop ends the helper without
    /// waiting for it, so a call that has begun may still finish.
    pub fn wake_with(&mut self, wake: impl FnMut() + Send + 'static) -> Result<(), Error> {
        self.set_host_wake(HostWake::Closure, |event_loop| event_loop.state.driver.wake_with(Box::new(wake)))
    }

    /// A descriptor that is readable while a pump is due: for I/O, a message, a timer or leftover work.
    ///
    /// Watch it in level mode, and never read it. On Linux it is the poller's own; elsewhere a helper thread stands
    /// behind it. A loop takes either this or [`wake_with`](Self::wake_with), not both.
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

    fn budget_until(&self, deadline: Instant) -> Budget {
        let now = self.state.driver.now();
        Budget::new(now, deadline.saturating_duration_since(now))
    }

    fn drive(&mut self, budget: Budget, when_idle: WhenIdle, host: Option<&mut dyn Any>) -> Result<Status, Error> {
        let is_simulated = self.is_pumped_by_test() && when_idle == WhenIdle::Return;
        if !is_simulated {
            self.check_not_simulated()?;
        }
        let is_due = self.in_control(|Self { runner, state, reader, .. }| {
            let mut turn = crate::runtime::turn::Turn { runner, state, budget, host };
            if is_simulated { turn.pump_without_time(reader) } else { turn.pump(reader, when_idle) }
        })?;
        if self.state.is_finished() {
            return self.runner.take_failure().map_or(Ok(Status::Finished), Err);
        }
        Ok(if is_due { Status::Busy } else { Status::Idle })
    }

    /// Only one thread may wait at a time, so whoever waits for the host stands aside while `code` runs.
    #[inline]
    pub(super) fn in_control<T>(&mut self, code: impl FnOnce(&mut Self) -> T) -> T {
        let _in_loop = InLoop::enter();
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
        result
    }
}
