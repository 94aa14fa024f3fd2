//! Pausing a stream: for its handler, for full queues, for its tasks, for its rates and for the memory budget.

use super::stream::Rare;
use super::{Allowance, Conn, Deferred, Stream};
use crate::base::deadline::Moment;
use crate::base::error::{Error, ErrorKind};
use crate::buffer::Counted;
use crate::driver::{CloseMode, Output, PEEK_SIZE};
use crate::stream::limits::{Holder, LEAST_SHARE, Level, Load, PATIENCE, ResetWatch, TaskLimit, TaskShare, Usage};
use crate::stream::options::StreamOptions;
use crate::stream::state::{Flags, Work};
use std::mem;
use std::time::Duration;

impl Conn<'_> {
    pub fn set_paused(&mut self, is_paused: bool) {
        self.stream.state.assign(Flags::PAUSED, is_paused);
        self.schedule(Work::Read);
    }

    /// Pauses the stream until a matching `release_hold`.
    pub fn hold(&mut self) {
        self.stream.rare().holds += 1;
    }

    /// Undoes one `hold`. The stream joins the queue of streams to read now, even if other holds remain.
    pub fn release_hold(&mut self) {
        self.stream.rare().holds -= 1;
        self.schedule(Work::Read);
    }

    /// The part of `settle` that lets writers go, and finds whether the loop holds the stream back.
    pub(super) fn settle_holds(&mut self) {
        let own_holds = self.count_own_holds();
        if own_holds < mem::replace(&mut self.stream.rare().own_holds, own_holds) {
            self.schedule(Work::Read);
        }
        let was_reset = self.was_reset();
        let Self { key, stream, shared, .. } = self;
        let Some(rare) = stream.rare.as_deref_mut() else { return };
        let is_held = rare.holds > 0 || own_holds > 0;
        let has_changed = stream.state.assign(Flags::HELD, is_held);
        if let Some(silence) = &mut rare.silence {
            silence.set_counting(!is_held, || shared.clock.now());
            if has_changed && !is_held {
                rare.rearm();
            }
        }
        if has_changed && is_held {
            shared.counts.pauses += 1;
            // Otherwise the end of the stream's part of the turn sees to that.
            if shared.visiting != Some(*key) && rare.reset == ResetWatch::Off && !shared.driver.reports_resets() {
                rare.reset = ResetWatch::check_from(shared.clock.now());
            }
        }
        // Resuming normally cancels the deadline that follows a reset. Keep it for a stream that is answered or
        // rate-limited: such a stream is resumed again and again, so a flood of input could keep it open long after the
        // reset.
        let keeps_watch =
            matches!(rare.reset, ResetWatch::Broken { is_answered: true, .. }) || rare.usage.is_some() && was_reset;
        if stream.state.delivers() && !stream.state.has(Flags::DELIVERED) && !keeps_watch {
            rare.reset = ResetWatch::Off;
        }
    }

    /// Counts how many of the stream's own limits pause it: its write queue, its rates and its tasks. Also frees the
    /// state of those that are no longer in use.
    fn count_own_holds(&mut self) -> u8 {
        let low_mark = self.stream.options().low_mark.min(self.shared.memory.share() / 4);
        if self.stream.queued() <= low_mark || !self.stream.is_open() {
            self.relieve_pressure();
        }
        let stream = &mut *self.stream;
        let Some(rare) = stream.rare.as_deref_mut() else { return 0 };
        rare.pressure.take_if(|_| stream.queue.is_none());
        rare.load.take_if(|load| load.is_blank());
        let has_input = stream.state.has(Work::Read.flag());
        u8::from(rare.pressure.as_mut().is_some_and(|pressure| pressure.holds_own_input(has_input)))
            + u8::from(rare.usage.as_ref().is_some_and(|usage| usage.resumes_at().is_set()))
            + u8::from(rare.load.as_deref().is_some_and(Load::is_paused))
    }

    fn relieve_pressure(&mut self) {
        let Some(rare) = self.stream.rare.as_deref_mut() else { return };
        let Some(pressure) = rare.pressure.as_mut().filter(|pressure| !pressure.is_low()) else { return };
        let mut released = pressure.relieve();
        // The first to go on fills the queue again, and the others get in one write each. So they take turns.
        if !released.is_empty() && !self.shared.driver.has_old_turns() {
            released.rotate_left(1);
        }
        self.shared.deferred.extend(released.into_iter().map(Deferred::Release));
        rare.rearm();
    }

    /// Follows a change of its options, so that the new limits hold at once.
    pub(super) fn leave_old_limits(&mut self, old: &StreamOptions) {
        if self.shared.driver.has_old_turns() {
            return;
        }
        let new = self.stream.options();
        if new.high_mark > old.high_mark && self.stream.queued() <= self.shared.high_mark(new) {
            self.relieve_pressure();
        }
        if let Some(usage) = self.stream.rare.as_mut().and_then(|rare| rare.usage.as_mut()) {
            usage.change_rates(old, &self.stream.settings.options, self.shared.clock.now());
        }
    }

    /// What it has used of its rates goes with it to another loop.
    pub(super) fn take_usage(&mut self) -> Option<Box<Usage>> {
        let usage = self.stream.rare.as_mut()?.usage.take()?;
        Some(usage.leave(self.stream.options(), self.shared.clock.now()))
            .filter(|_| !self.shared.driver.has_old_turns())
    }

    /// Comes before `begin`.
    pub fn set_usage(&mut self, mut usage: Box<Usage>) {
        usage.arrive(self.shared.clock.now());
        self.stream.rare().usage = Some(usage);
    }

    /// The stream has ended. Its layers and its state count against the budget until they are dropped.
    pub(super) fn leave_limits(&mut self) {
        if let Some(rare) = &mut self.stream.rare {
            rare.load = None;
        }
        if self.shared.memory.is_tight() {
            self.shared.eviction.note_ended(self.key, self.owner.is_some());
            self.shared.turns.forget(self.key);
        }
    }

    /// Whether its owner has input or an EOF to come without the peer doing more.
    pub fn has_input_waiting(&self) -> bool {
        let stream = &*self.stream;
        if !stream.is_open() || stream.state.has(Flags::INPUT_FINISHED) {
            return false;
        }
        // Otherwise what it holds is the start of a frame.
        let may_hold_a_frame = stream.state.is_paused() || stream.state.has(Work::Read.flag());
        stream.state.has_socket_eof()
            || may_hold_a_frame && (stream.codec.has_input() || stream.kind.has_undelivered())
            || stream.kind.has_input(&self.shared.driver, self.token())
    }

    /// How many bytes there are to read, as far as `PEEK_SIZE`.
    pub(super) fn unread(&self) -> usize {
        self.stream.kind.unread(&self.shared.driver, self.token())
    }
}

/// The tasks that it has started.
impl Conn<'_> {
    pub(super) fn task_limit(&self) -> TaskLimit {
        TaskLimit::new(self.stream.options(), self.stream.kind.has_one_peer(), &self.shared.memory)
    }

    /// Follows a change in its tasks or its options. A budget that grows tight does not by itself pause it for them.
    pub(super) fn apply_task_limit(&mut self) {
        let limit = self.task_limit();
        if let Some(load) = self.stream.rare.as_mut().and_then(|rare| rare.load.as_mut()) {
            load.update_pause(limit, &self.shared.crowd, || self.shared.clock.now());
        }
    }

    pub fn job_count(&self) -> usize {
        self.stream.load().map_or(0, Load::jobs)
    }

    /// Whether only jobs or requests keep it open, after its EOF.
    pub fn awaits_ending_tasks(&self) -> bool {
        self.stream.load().is_some_and(|load| load.awaits_answers() && load.has_ending_tasks())
    }

    /// Follow it with `end_task`.
    pub fn add_task(&mut self, share: TaskShare) {
        if !self.stream.has_ended() {
            self.stream.rare().load.get_or_insert_default().add(share);
            self.apply_task_limit();
        }
    }

    pub fn end_task(&mut self, share: TaskShare) {
        let limit = self.task_limit();
        let Some(load) = self.stream.rare.as_mut().and_then(|rare| rare.load.as_mut()) else { return };
        load.remove(share, limit, &mut self.shared.crowd, || self.shared.clock.now());
        // A finished task counts as progress, since its result may have gone to another stream. Only tasks started by
        // input count, because a chain of tasks may never end.
        if share.input > 0 && load.awaits_answers() {
            self.stream.note_progress(&self.shared.clock);
        }
        self.apply_task_limit();
    }

    /// One of its processes has given output, or `is_held` by backpressure. More of them would then only wait too.
    pub fn note_busy_task(&mut self, is_held: bool) {
        let now = self.shared.clock.now();
        let is_pipe = self.stream.kind.is_pipe();
        let Some(Rare { load: Some(load), progress, .. }) = self.stream.rare.as_deref_mut() else { return };
        if is_held {
            load.restart_pause(now);
        }
        // A connection goes by what it sends, since its peer may have left.
        if is_pipe && load.awaits_answers() {
            progress.restart(now);
        }
    }

    /// Whether an `on_write` is to come, from which the owner may go on with its reply.
    pub fn has_reply_to_continue(&self) -> bool {
        let Stream { state, codec, .. } = &*self.stream;
        let is_owed = state.has(Flags::OWES_ON_WRITE) && !state.has(Flags::NO_ON_WRITE) && codec.future().is_none();
        // A peer that has sent a closing message wants no more.
        self.stream.is_sending()
            && is_owed
            && !self.stream.has_closing_handshake()
            && !self.shared.driver.has_old_turns()
    }

    /// After its EOF. A server that has finished waits for no feed that came with the connection, but one that has only
    /// half-closed may be taking an upload.
    pub(super) fn has_tasks_to_await(&self) -> bool {
        let stream = &*self.stream;
        let takes_output = || stream.is_sending() && !stream.has_closing_handshake();
        stream.load().is_some_and(Load::has_tasks)
            && (!stream.settings.is_outbound || stream.awaits_answer() || takes_output())
    }

    /// Closes the stream once its tasks have ended and `on_write` writes no more, or once nothing has been sent for
    /// the flush timeout.
    pub fn close_after_tasks(&mut self, has_on_write: bool) {
        // Its deadline looks at the tasks once they have had their part of the turn.
        let has_more = self.stream.load().is_some_and(Load::has_tasks) || has_on_write && self.has_reply_to_continue();
        if !has_more || !self.stream.is_open() {
            return self.close_as_asked();
        }
        let now = self.shared.clock.now();
        let rare = self.stream.rare();
        let load = rare.load.get_or_insert_default();
        if !load.awaits_answers() {
            load.await_answers(now);
            rare.progress.restart(now);
        }
    }

    pub(super) fn close_as_asked(&mut self) {
        self.shared.driver.note_output(self.id(), Output::Close, &[]);
        self.with_future_in_step(Self::close);
    }
}

/// How much it may read.
impl Conn<'_> {
    /// Follow the stream's part of the turn with `use_allowance`.
    pub fn allowance(&mut self) -> Allowance {
        let bytes_read = self.shared.counts.bytes_read;
        // What a closing stream reads is discarded.
        if !self.stream.is_open() {
            return Allowance { bytes: usize::MAX, frames: usize::MAX, bytes_read };
        }
        self.note_fresh_start();
        let for_memory = self.memory_allowance();
        // A handshake is read even while the stream is paused, so it cannot be made to wait.
        let is_handshake = self.stream.awaits_handshake();
        let usage = self.stream.rare.as_mut().and_then(|rare| rare.usage.as_mut());
        let (bytes, frames) = usage.map_or((usize::MAX, usize::MAX), |usage| {
            usage.allowance(&self.stream.settings.options, self.shared.clock.now())
        });
        let for_handshake = if self.shared.driver.has_old_turns() { usize::MAX } else { LEAST_SHARE };
        let bytes = for_memory.min(if is_handshake { bytes.max(for_handshake) } else { bytes });
        Allowance { bytes, frames: frames.max(usize::from(is_handshake)), bytes_read }
    }

    /// Counts what was read, and pauses the stream if it wants more than it may have.
    pub fn use_allowance(&mut self, allowance: Allowance, frames: usize) {
        let bytes = (self.shared.counts.bytes_read - allowance.bytes_read) as usize;
        if !self.stream.is_blocked() && self.stream.is_open() && bytes > 0 {
            self.note_moved(bytes);
        }
        let wants_more = self.stream.is_about_to_read() && !self.stream.awaits_handshake();
        if let Some(usage) = self.stream.rare.as_mut().and_then(|rare| rare.usage.as_mut()) {
            usage.spend(&self.stream.settings.options, bytes, frames, wants_more);
            self.settle();
        }
        if !self.shared.memory.is_tight() {
            return;
        }
        self.shared.turns.note_read(self.key, frames > 0);
        if frames > 0 && !self.stream.is_blocked() {
            self.note_moved(LEAST_SHARE);
        } else if frames == 0 && self.stream.is_about_to_read() && self.memory_allowance() == 0 {
            self.shared.turns.wait(self.key, self.stream.input_held(), self.shared.clock.now());
            self.hold();
        }
    }

    fn memory_allowance(&self) -> usize {
        let memory = &self.shared.memory;
        // Reading its datagrams adds nothing to what its substreams hold.
        if !memory.is_tight() || self.shared.turns.current() == Some(self.key) || self.stream.kind.has_substreams() {
            usize::MAX
        } else if self.shared.turns.has_extra_read(self.key) {
            PEEK_SIZE
        } else if self.stream.awaits_handshake() {
            // It reads even while it is paused.
            memory.share()
        } else {
            memory.share().saturating_sub(self.stream.input_held())
        }
    }

    pub fn keeps_turn(&self) -> bool {
        let is_read = self.stream.state.delivers() || self.waits_only_for_byte_rate();
        let needs_turn = is_read && self.stream.input_held() >= LEAST_SHARE;
        let is_moving =
            || self.shared.eviction.time_without_progress(self.key.index(), self.shared.clock.now()) < PATIENCE;
        // When the budget is full, a stream keeps its turn while it waits for its peer or its rate. Otherwise one
        // stream after another would get the turn and take more memory.
        needs_turn && (self.stream.is_about_to_read() || self.shared.memory.level() == Level::Full && is_moving())
    }

    fn waits_only_for_byte_rate(&self) -> bool {
        let rare = self.stream.rare.as_deref().filter(|rare| rare.holds == 0 && rare.own_holds == 1);
        let lacks_bytes = rare.and_then(|rare| rare.usage.as_deref()).is_some_and(Usage::lacks_only_bytes);
        lacks_bytes && self.stream.is_open() && !self.stream.state.has(Flags::PAUSED)
    }
}

/// Its memory.
impl Conn<'_> {
    /// Follows calls to the stream's layers.
    pub(super) fn count_layers(&mut self) {
        if let Some(layers) = self.stream.codec.layers().filter(|_| !self.stream.has_ended()) {
            self.set_layer_memory(layers.buffered());
        }
    }

    pub(super) fn set_layer_memory(&mut self, bytes: usize) {
        self.claim_memory(bytes, |rare| &mut rare.layer_memory);
    }

    pub fn set_program_memory(&mut self, bytes: usize) {
        self.claim_memory(if self.owner.is_some() { bytes } else { 0 }, |rare| &mut rare.program_memory);
    }

    fn claim_memory(&mut self, bytes: usize, claim: fn(&mut super::stream::Rare) -> &mut Option<Counted>) {
        if bytes > 0 || self.stream.rare.is_some() {
            let claim = claim(self.stream.rare());
            *claim = None;
            *claim = self.shared.memory.count_claim(bytes, &self.shared.pool);
        }
    }

    /// Its transport holds `bytes` for its substreams, and has passed `moved` on since it last said so.
    #[cfg(feature = "quic")]
    pub fn set_transport_memory(&mut self, bytes: usize, moved: usize) {
        if !self.stream.has_ended() {
            self.note_fresh_start();
            self.set_layer_memory(bytes);
            self.note_moved(moved);
            if moved > 0 {
                self.stream.note_progress(&self.shared.clock);
            }
        }
    }

    /// Bytes have been sent, or read while the output is not stuck.
    pub(super) fn note_moved(&mut self, bytes: usize) {
        if self.shared.memory.is_tight() && !self.stream.has_ended() {
            self.shared.eviction.add_progress(self.key.index(), bytes, || self.shared.clock.now());
        }
    }

    /// Comes before a read. A stream that holds nothing has not been stuck, however long it has been quiet.
    fn note_fresh_start(&mut self) {
        if self.shared.memory.is_tight() && self.stream.queued() + self.stream.input_held() == 0 {
            self.note_moved(LEAST_SHARE);
        }
    }

    /// Returns whether the peer is to blame if the stream makes no progress.
    fn depends_on_peer(&mut self) -> bool {
        let awaits_answer = self.stream.load().is_some_and(Load::has_ending_tasks) && !self.stream.codec.has_input();
        if self.stream.waits_for_source() || awaits_answer && !self.stream.is_blocked() {
            return false;
        }
        if !self.shared.turns.is_waiting(self.key) {
            return !self.stream.kind.is_connecting() && (self.stream.is_blocked() || !self.stream.state.is_paused());
        }
        if self.unread() == PEEK_SIZE {
            return self.stream.is_blocked();
        }
        // Only a few bytes are waiting. They may complete the frame, so allow one extra read. If that has been tried,
        // the peer is trickling bytes and a turn would not help.
        let has_a_chance = self.shared.eviction.take_extra_read(self.key.index());
        if has_a_chance {
            self.shared.turns.allow_extra_read(self.key);
            self.release_hold();
        }
        !has_a_chance
    }

    /// First offers the peer its output, since what it takes is progress and may be room enough.
    pub fn as_holder(&mut self, now: Moment) -> Option<Holder> {
        self.retry_output();
        self.settle();
        let mut bytes = self.stream.input_held();
        if let Some(queue) = &mut self.stream.queue {
            queue.free_sent_batch();
            bytes += queue.own_part();
        }
        let is_its_fault = self.depends_on_peer();
        let stuck_for = if is_its_fault {
            self.shared.eviction.time_without_progress(self.key.index(), now)
        } else {
            Duration::ZERO
        };
        (bytes > 0).then_some(Holder { key: self.key, bytes, stuck_for })
    }

    /// Returns how much it holds until its `on_close`.
    pub fn evict(&mut self, &Holder { bytes, stuck_for, .. }: &Holder, limit: usize) -> usize {
        let state = if stuck_for >= PATIENCE { " and made no progress" } else { "" };
        let message = format_args!("the memory limit of {limit} bytes is reached, and this stream held {bytes}{state}");
        self.fail(Error::new(ErrorKind::MemoryLimit, message), CloseMode::Reset);
        self.stream.codec.discard_saved();
        if self.owner.is_some() { self.stream.input_held() } else { 0 }
    }
}
