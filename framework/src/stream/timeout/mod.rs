//! A stream's timeouts. To add one, add a variant to `Timeout`, and say when it is due and what it does then.
//!
//! A stream has one entry in the loop's deadline queue, for the earliest. Progress only notes the time: the entry
//! stays where it was, and moves on when it turns out to have come too early.

mod read;
mod reset;
mod retry;

use super::conn::{Conn, Phase};
use crate::base::deadline::{Deadline, DeadlineKind, Deadlines};
use crate::base::error::{Error, ErrorKind};
use crate::base::table::Sparse;
use crate::driver::CloseMode;
use std::time::{Duration, Instant};

/// However short the linger time, a stream whose output the OS still holds is checked no more often than this.
const SHORTEST_RECHECK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
enum Timeout {
    /// Its full queue has paused others for the stall time.
    Stall,
    Handshake,
    /// A look-up, or one of the addresses to connect to, has not answered.
    Connect,
    /// No byte has moved for the idle timeout, or for the flush timeout while it closes.
    Progress,
    Linger,
    /// No input has come for the read timeout.
    Read,
    /// A stream that is not being read is to be checked for a reset, or has had its time since one.
    Reset,
    /// Its rate allows more input.
    Rate,
    /// The tasks that it waits for have ended, or have stalled.
    Tasks,
    /// A send is to be tried again.
    Retry,
}

impl Timeout {
    /// In the order in which they are checked.
    const ALL: [Self; 10] = [
        Self::Stall,
        Self::Handshake,
        Self::Connect,
        Self::Progress,
        Self::Linger,
        Self::Read,
        Self::Reset,
        Self::Rate,
        Self::Tasks,
        Self::Retry,
    ];
}

/// The times from which one stream's timeouts count.
#[derive(Default)]
struct Times {
    /// When a byte last moved. `None` unless some timeout depends on it.
    progress: Option<Instant>,
    /// What the OS held for the peer when last asked. A slow reader moves this long before it causes an event.
    in_transit: usize,
    handshake_start: Option<Instant>,
    /// When a lingering stream was last checked.
    linger_check: Option<Instant>,
}

pub(super) struct Timeouts {
    deadlines: Deadlines,
    times: Sparse<Times>,
    silences: Sparse<read::Silence>,
    resets: Sparse<reset::ResetWatch>,
    retries: Sparse<Option<Instant>>,
}

impl Timeouts {
    pub fn new(deadlines: Deadlines) -> Self {
        Self {
            deadlines,
            times: Sparse::default(),
            silences: Sparse::default(),
            resets: Sparse::default(),
            retries: Sparse::default(),
        }
    }

    /// No stream from `extent` on is left.
    pub fn fit(&mut self, extent: usize) {
        self.times.fit(extent);
        self.silences.fit(extent);
        self.resets.fit(extent);
        self.retries.fit(extent);
        self.deadlines.fit(DeadlineKind::Stream, extent);
    }
}

impl Conn<'_> {
    fn deadline(&self, timeout: Timeout) -> Option<Instant> {
        let is_connecting = self.stream.kind.is_connecting();
        let phase = self.stream.phase;
        match timeout {
            _ if phase == Phase::Ended => None,
            Timeout::Stall => self.stalls_at(),
            Timeout::Handshake if self.stream.awaits_handshake() => {
                self.times()?.handshake_start?.checked_add(self.options().handshake_timeout)
            }
            Timeout::Connect => self.stream.kind.connect_deadline(),
            Timeout::Progress if !is_connecting && phase < Phase::Lingering => self.progress_deadline(),
            Timeout::Linger if phase == Phase::Lingering => self.linger_deadline(),
            Timeout::Handshake | Timeout::Progress | Timeout::Linger => None,
            Timeout::Read => self.read_deadline(),
            Timeout::Reset => self.reset_deadline(),
            Timeout::Rate => self.rate_deadline(),
            Timeout::Tasks => self.task_deadline(),
            Timeout::Retry => self.retry_deadline(),
        }
    }

    fn expire(&mut self, timeout: Timeout, now: Instant) {
        match timeout {
            Timeout::Stall => self.stall(),
            Timeout::Handshake => self.fail_handshake(),
            Timeout::Connect => self.on_connect_deadline(now),
            Timeout::Progress => self.check_progress(now),
            Timeout::Linger => self.check_linger(now),
            Timeout::Read => self.check_silence(),
            Timeout::Reset => self.on_reset_deadline(),
            Timeout::Rate => self.end_rate_pause(),
            Timeout::Tasks => self.on_task_deadline(),
            // Each deadline begins with one.
            Timeout::Retry => {}
        }
    }

    pub(super) fn on_deadline(&mut self, now: Instant) {
        self.shared.timeouts.retries.remove(self.key.index());
        self.retry_output();
        for timeout in Timeout::ALL {
            if self.deadline(timeout).is_some_and(|deadline| deadline <= now) {
                self.expire(timeout, now);
            }
        }
        self.update_deadline();
    }

    /// Follows any change that can make a timeout due earlier, or end one.
    pub(super) fn update_deadline(&mut self) {
        let deadlines = &self.shared.timeouts.deadlines;
        let index = self.key.index();
        match Timeout::ALL.into_iter().filter_map(|timeout| self.deadline(timeout)).min() {
            Some(at) => {
                let nanos = deadlines.nanos_at(at);
                deadlines.set(Deadline { nanos, kind: DeadlineKind::Stream, serial: self.key.serial(), index });
            }
            None => deadlines.remove(DeadlineKind::Stream, index),
        }
    }

    /// The stream has ended.
    pub(super) fn cancel_timeouts(&mut self) {
        self.apply_rates();
        self.forget_tasks();
        self.shared.timeouts.silences.remove(self.key.index());
        self.shared.timeouts.resets.remove(self.key.index());
        self.shared.timeouts.retries.remove(self.key.index());
        self.shared.timeouts.times.remove(self.key.index());
        self.shared.timeouts.deadlines.remove(DeadlineKind::Stream, self.key.index());
    }

    fn times(&self) -> Option<&Times> {
        self.shared.timeouts.times.get(self.key.index())
    }

    fn change_times(&mut self, change: impl FnOnce(&mut Times)) {
        if self.stream.phase == Phase::Ended {
            return;
        }
        let times = self.shared.timeouts.times.get_or_default(self.key.index());
        change(times);
        if times.progress.is_none() && times.handshake_start.is_none() {
            self.shared.timeouts.times.remove(self.key.index());
        }
    }

    /// A byte has moved.
    #[inline]
    pub(super) fn note_progress(&mut self) {
        if let Some(Times { progress: Some(progress), .. }) = self.shared.timeouts.times.get_mut(self.key.index()) {
            *progress = self.shared.driver.now();
        }
    }

    /// The flush timeout or the linger time counts from now.
    pub(super) fn restart_progress(&mut self) {
        let now = self.shared.driver.now();
        self.change_times(|times| times.progress = Some(now));
    }

    /// The idle timeout, if there is one, counts from now.
    #[inline]
    pub(super) fn restart_idle_timeout(&mut self) {
        if self.options().idle_timeout != Duration::MAX {
            self.restart_progress();
            self.update_deadline();
        } else if self.stream.is_open() && self.times().is_some() && !self.awaits_answers() {
            self.change_times(|times| times.progress = None);
        }
    }

    pub(super) fn set_handshake_timer(&mut self, is_running: bool) {
        let start = is_running.then(|| self.shared.driver.now());
        self.change_times(|times| times.handshake_start = start);
    }

    /// How long the stream may go without progress.
    fn progress_timeout(&self) -> (Duration, ErrorKind) {
        let options = self.options();
        let is_ending = !self.stream.is_open() || self.awaits_answers();
        if is_ending && options.flush_timeout < options.idle_timeout {
            (options.flush_timeout, ErrorKind::FlushTimeout)
        } else {
            (options.idle_timeout, ErrorKind::IdleTimeout)
        }
    }

    fn progress_deadline(&self) -> Option<Instant> {
        self.times()?.progress?.checked_add(self.progress_timeout().0)
    }

    /// Counts a change in what the OS holds for the peer as progress, and returns how much that is.
    fn sample_in_transit(&mut self, now: Instant) -> usize {
        let in_transit = self.in_transit();
        self.change_times(|times| {
            if std::mem::replace(&mut times.in_transit, in_transit) != in_transit {
                times.progress = Some(now);
            }
        });
        in_transit
    }

    /// Whether input waits only because the loop has not got to it, or holds it back for something else.
    fn is_input_waiting_for_loop(&self) -> bool {
        let flow = self.stream.flow;
        if !flow.is_paused() {
            return self.has_input_waiting();
        }
        // A peer that keeps sending but never reads is paused by its own queue, and must not live for ever by that.
        let is_loops_doing = !flow.is_paused_by_handler() && self.stream.queued() == 0 && self.stream.is_open();
        is_loops_doing && (self.stream.pipeline.has_input() || self.unread_in_transport() > 0)
    }

    fn check_progress(&mut self, now: Instant) {
        let is_advancing = self.stream.kind.channel().is_some_and(|channel| channel.is_nearer_its_turn());
        let has_output = self.stream.queued() > 0 || !self.stream.is_open();
        if self.is_input_waiting_for_loop() || is_advancing && has_output {
            self.change_times(|times| times.progress = Some(now));
        }
        let is_delivered = self.sample_in_transit(now) == 0 && !has_output;
        if self.progress_deadline().is_none_or(|deadline| deadline > now) {
            return;
        }
        let (timeout, kind) = self.progress_timeout();
        if kind == ErrorKind::FlushTimeout && is_delivered {
            let problem = format_args!("the peer has finished, and its tasks sent nothing for {timeout:?}");
            let error = Error::new(kind, problem);
            // A job would have answered. A future may be one that never ends.
            let end = if self.job_count() > 0 { Self::cut_short } else { Self::close_with };
            return self.with_future_in_step(|conn| end(conn, error));
        }
        let what = if kind == ErrorKind::IdleTimeout { "idle" } else { "closing, and the peer took nothing" };
        self.fail(Error::new(kind, format_args!("{what} for {timeout:?}")), CloseMode::Fin);
    }

    fn linger_deadline(&self) -> Option<Instant> {
        let times = self.times()?;
        // It waits only for its output to arrive, and not for the peer to close.
        let linger = if self.is_cut_short() { SHORTEST_RECHECK } else { self.options().linger };
        match times.linger_check {
            Some(checked) => checked.checked_add(linger.max(SHORTEST_RECHECK)),
            None => times.progress?.checked_add(linger),
        }
    }

    /// Lingers on while the OS holds output, since closing then would let any late input destroy it.
    fn check_linger(&mut self, now: Instant) {
        let in_transit = self.sample_in_transit(now);
        self.change_times(|times| times.linger_check = Some(now));
        if in_transit == 0 || self.progress_deadline().is_some_and(|deadline| deadline <= now) {
            self.end(CloseMode::Fin);
        }
    }

    fn fail_handshake(&mut self) {
        let timeout = self.options().handshake_timeout;
        let name = self.stream.pipeline.layers().and_then(|layers| layers.name_of_unready()).unwrap_or_default();
        let message = format_args!("{name}: the handshake did not finish within {timeout:?}");
        self.fail(Error::new(ErrorKind::HandshakeTimeout, message), CloseMode::Fin);
    }
}
