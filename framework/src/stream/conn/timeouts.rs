//! A stream's timeouts. To add one, add a variant to `Timeout`, and say when it is due and what it does then.
//!
//! A stream has one entry in the loop's deadline queue, for the earliest. While the stream is open, progress and pauses
//! do not move the entry: it moves on when it turns out to have come too early.

use super::stream::Rare;
use super::{Conn, Deferred};
use crate::base::deadline::{Deadline, DeadlineKind, Moment};
use crate::base::error::{Error, ErrorKind};
use crate::driver::CloseMode;
use crate::stream::limits::{Load, Progress, ResetWatch, Silence, Stall};
use crate::stream::options::DEFAULT_FLUSH_TIMEOUT;
use crate::stream::state::{Flags, Phase, WriteState};
use crate::stream::transport::{Connecting, Kind};
use std::io;
use std::time::Duration;

/// An idle loop meets a deadline sooner than this.
const LATE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timeout {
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
    const ALL: [Self; 10] = {
        use Timeout::*;
        [Stall, Handshake, Connect, Progress, Linger, Read, Reset, Rate, Tasks, Retry]
    };

    #[inline(always)]
    fn due(self, conn: &Conn<'_>) -> Option<Moment> {
        let stream = &*conn.stream;
        let rare = stream.rare.as_deref().filter(|_| !stream.has_ended())?;
        let options = stream.options();
        let phase = stream.state.phase();
        let is_connected = !stream.kind.is_connecting();
        let has_eof = stream.state.has(Flags::INPUT_FINISHED);
        let due = match (self, &stream.kind) {
            (Self::Stall, _) => rare.pressure.as_ref()?.stalls_at(),
            (Self::Handshake, _) if stream.awaits_handshake() => rare.handshake_start.after(options.handshake_timeout),
            (Self::Connect, Kind::Connecting(connecting)) => connecting.step_deadline(),
            (Self::Progress, _) if !is_connected || phase >= Phase::Lingering => return None,
            (Self::Progress, _) if conn.shared.driver.has_old_turns() => progress_deadline(conn, rare),
            (Self::Progress, _) => rare.progress.next_check(progress_timeout(conn).0),
            // One that is cut short waits only for its output to arrive, and not for the peer to close.
            (Self::Linger, _) if phase == Phase::Lingering => {
                let period = if rare.outcome.is_cut_short() { Progress::SHORTEST_RECHECK } else { options.linger };
                rare.progress.next_sample(period)
            }
            (Self::Read, _) if stream.is_open() && is_connected && !has_eof => {
                rare.silence.as_ref()?.deadline(options.read_timeout)
            }
            (Self::Reset, _) if stream.is_open() => rare.reset.deadline(),
            (Self::Rate, _) => rare.usage.as_ref()?.resumes_at(),
            (Self::Tasks, _) if stream.is_open() => {
                let load = rare.load.as_ref().filter(|load| !load.awaits_answers() || !conn.has_reply_to_continue())?;
                let is_in_closing_handshake = || has_eof && stream.has_closing_handshake();
                load.deadline(conn.task_limit(), options, conn.has_tasks_to_await(), is_in_closing_handshake)
            }
            (Self::Retry, _) => rare.retry_at,
            _ => return None,
        };
        let is_postponed = rare.postponed_to.is_set() && self.awaits_input();
        due.is_set().then(|| if is_postponed { due.max(rare.postponed_to) } else { due })
    }

    fn awaits_input(self) -> bool {
        matches!(self, Self::Handshake | Self::Progress | Self::Read)
    }

    /// Input may have come while the loop was late. A socket can be asked whether any has. A handshake needs it to be
    /// read, and so does a carried stream, so they get time for that, once.
    fn postpone_if_late(self, conn: &mut Conn<'_>, due: Moment, now: Moment) -> bool {
        let needs_reading = self == Self::Handshake || self.awaits_input() && conn.stream.kind.session().is_some();
        let rare = conn.stream.rare();
        let postpones = needs_reading && now.since(due) > LATE && due != rare.postponed_to;
        if postpones {
            rare.postponed_to = now.after(Progress::SHORTEST_RECHECK);
        }
        postpones
    }

    fn expire(self, conn: &mut Conn<'_>, now: Moment) {
        let rare = conn.stream.rare();
        match self {
            Self::Stall => {
                let released = rare.pressure.iter_mut().flat_map(|pressure| pressure.stall());
                conn.shared.deferred.extend(released.map(Deferred::Release));
            }
            Self::Handshake => fail_handshake(conn),
            Self::Connect => conn.dial(Connecting::on_deadline),
            Self::Progress => check_progress(conn, now),
            Self::Linger => check_linger(conn, now),
            Self::Read => check_silence(conn),
            Self::Reset => on_reset_deadline(conn),
            Self::Rate => {
                if let Some(usage) = &mut rare.usage {
                    usage.resume();
                }
            }
            Self::Tasks => check_tasks(conn, now),
            // Nothing more to do: `expire` retries the output whenever any deadline comes.
            Self::Retry => {}
        }
    }
}

/// The part of `settle` that keeps the stream's entry in the deadline queue.
pub(super) fn arm(conn: &mut Conn<'_>) {
    let earliest = Timeout::ALL.into_iter().filter_map(|timeout| Some((timeout.due(conn)?, timeout))).min();
    let is_open = conn.stream.is_open();
    let armed = &mut conn.stream.rare().armed;
    let deadlines = &conn.shared.clock.deadlines;
    match (earliest, *armed) {
        (None, None) => return,
        (_, Some((armed_at, Timeout::Progress | Timeout::Read)))
            if is_open && armed_at.is_set() && earliest.is_none_or(|(due, _)| due >= armed_at) =>
        {
            return;
        }
        _ if earliest == *armed => return,
        (Some((due, _)), _) => {
            deadlines.set(Deadline {
                nanos: due.0,
                kind: DeadlineKind::Stream,
                serial: conn.key.serial(),
                index: conn.key.index(),
            });
        }
        (None, Some(_)) => deadlines.remove(DeadlineKind::Stream, conn.key.index()),
    }
    *armed = earliest;
}

/// The stream's entry in the deadline queue has come.
pub(super) fn expire(conn: &mut Conn<'_>, now: Moment) {
    let rare = conn.stream.rare();
    rare.rearm();
    rare.retry_at = Moment::NEVER;
    conn.retry_output();
    conn.settle_holds();
    for timeout in Timeout::ALL {
        if timeout.due(conn).is_some_and(|due| due <= now && !timeout.postpone_if_late(conn, due, now)) {
            timeout.expire(conn, now);
        }
    }
}

fn fail_handshake(conn: &mut Conn<'_>) {
    let timeout = conn.stream.options().handshake_timeout;
    let name = conn.stream.codec.layers().and_then(|layers| layers.name_of_unready()).unwrap_or_default();
    let message = format_args!("{name}: the handshake did not finish within {timeout:?}");
    conn.fail(Error::new(ErrorKind::HandshakeTimeout, message), CloseMode::Fin);
}

/// How long the stream may go without progress.
fn progress_timeout(conn: &Conn<'_>) -> (Duration, ErrorKind) {
    let options = conn.stream.options();
    let is_ending = !conn.stream.is_open() || conn.stream.load().is_some_and(Load::awaits_answers);
    // A peer that has been offered nothing cannot take it. A pipe has no peer that would tire of waiting for its jobs.
    let may_wait = || {
        conn.stream.waits_for_source()
            || conn.stream.kind.is_pipe() && conn.stream.is_open() && conn.awaits_ending_tasks()
    };
    if is_ending && options.flush_timeout < options.idle_timeout && !may_wait() {
        (options.flush_timeout, ErrorKind::FlushTimeout)
    } else {
        (options.idle_timeout, ErrorKind::IdleTimeout)
    }
}

fn progress_deadline(conn: &Conn<'_>, rare: &Rare) -> Moment {
    rare.progress.latest().after(progress_timeout(conn).0)
}

/// Returns how much the OS holds for the peer, and whether the stream has gone too long without progress.
fn sample_progress(conn: &mut Conn<'_>, now: Moment) -> (usize, bool) {
    let in_transit = conn.in_transit();
    conn.stream.rare().progress.sample(in_transit, now);
    (in_transit, conn.stream.rare.as_ref().is_some_and(|rare| progress_deadline(conn, rare) <= now))
}

/// Whether input waits only because the loop has not got to it, or holds it back for something else.
fn is_input_waiting_for_loop(conn: &Conn<'_>) -> bool {
    let stream = &*conn.stream;
    if !stream.state.is_paused() || conn.shared.driver.has_old_turns() && stream.queued() == 0 {
        return conn.has_input_waiting();
    }
    // A pause with output queued does not count. Otherwise a peer that keeps sending but never reads would never time
    // out.
    let is_loops_doing = !stream.state.has(Flags::PAUSED) && stream.queued() == 0 && stream.is_open();
    is_loops_doing && (stream.codec.has_input() || conn.unread() > 0)
}

fn check_progress(conn: &mut Conn<'_>, now: Moment) {
    let is_advancing = conn.stream.kind.is_nearer_its_turn();
    let has_output = conn.stream.queued() > 0 || !conn.stream.is_open();
    if is_input_waiting_for_loop(conn) || is_advancing && has_output {
        conn.stream.rare().progress.restart(now);
    }
    let (in_transit, true) = sample_progress(conn, now) else { return };
    let (timeout, kind) = progress_timeout(conn);
    if kind == ErrorKind::FlushTimeout && in_transit == 0 && !has_output {
        let error = Error::new(kind, format_args!("the peer has finished, and its tasks sent nothing for {timeout:?}"));
        // A job or a request would have answered in the end, so the reply is incomplete and the peer must see a reset.
        // A future may be one that never ends, so a clean close is right.
        let end =
            if conn.stream.load().is_some_and(Load::has_ending_tasks) { Conn::cut_short } else { Conn::close_with };
        return conn.with_future_in_step(|conn| end(conn, error));
    }
    let what = if kind == ErrorKind::IdleTimeout { "idle" } else { "closing, and the peer took nothing" };
    let is_cut_short = conn.stream.takes_writes() && conn.stream.load().is_some_and(Load::has_ending_tasks);
    let mode = if is_cut_short { CloseMode::Reset } else { CloseMode::Fin };
    conn.note_late_finish();
    conn.fail(Error::new(kind, format_args!("{what} for {timeout:?}")), mode);
}

/// Lingers on while the OS holds output, since closing then would let any late input destroy it.
fn check_linger(conn: &mut Conn<'_>, now: Moment) {
    let (in_transit, is_stuck) = sample_progress(conn, now);
    if in_transit > 0 && is_stuck {
        // A program that has shortened the timeout expects this.
        let is_unusual = conn.stream.has_chosen_peer() && conn.stream.options().flush_timeout >= DEFAULT_FLUSH_TIMEOUT;
        let level = if is_unusual { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "{}: the peer has stopped reading, and its last {in_transit} bytes may not arrive", conn.id());
    }
    if in_transit == 0 || is_stuck {
        conn.end(CloseMode::Fin);
    }
}

fn check_silence(conn: &mut Conn<'_>) {
    // The input may have arrived in time while the loop was busy. If so, restart the timeout.
    if !conn.stream.state.is_paused() && conn.has_input_waiting() {
        conn.stream.rare().silence = Some(Silence::default());
    } else {
        let timeout = conn.stream.options().read_timeout;
        conn.fail(Error::new(ErrorKind::ReadTimeout, format_args!("no input for {timeout:?}")), CloseMode::Reset);
    }
}

fn check_tasks(conn: &mut Conn<'_>, now: Moment) {
    let limit = conn.task_limit();
    let timeout = conn.stream.options().flush_timeout;
    let Some(load) = &mut conn.stream.rare().load else { return };
    let owes_answers = load.has_ending_tasks();
    match load.on_deadline(limit, timeout, &conn.shared.crowd, now) {
        Stall::Wait => conn.apply_task_limit(),
        Stall::Close if owes_answers && conn.stream.takes_writes() => {
            let linger = conn.stream.options().linger;
            let problem = format_args!("the peer has closed, and its tasks did not end within {linger:?}");
            conn.with_future_in_step(|conn| conn.cut_short(Error::new(ErrorKind::FlushTimeout, problem)));
        }
        Stall::Close => conn.close_as_asked(),
        Stall::Overflow { tasks } => {
            let problem = format_args!("it has started {tasks} tasks, and none has ended for {timeout:?}");
            let error = Error::new(ErrorKind::Overflow, problem);
            // No peer may end a socket that others share. It stays paused until tasks end.
            if conn.stream.kind.has_one_peer() { conn.cut_short(error) } else { conn.report_error(error) }
        }
    }
}

/// It is paused, or its input has ended, so no read would find that its peer has gone.
fn is_unread_connection(conn: &Conn<'_>) -> bool {
    let stream = &*conn.stream;
    let is_unread = stream.state.is_paused() || stream.state.has(Flags::INPUT_FINISHED);
    is_unread && stream.is_open() && stream.kind.is_connection() && !stream.kind.is_connecting()
}

/// Both ends have finished sending, so only unread input is left. A later read shows whether any was lost.
fn has_only_input_left(conn: &Conn<'_>) -> bool {
    conn.stream.state.output() == WriteState::Shut && conn.stream.kind.is_closed_by_peer()
}

/// The connection is broken. Unless it was known to be, the stream has `time` to be resumed.
fn end_unless_resumed(conn: &mut Conn<'_>, time: Duration) {
    let reset = &mut conn.stream.rare().reset;
    if !reset.is_broken() {
        *reset = ResetWatch::Broken { ends_at: conn.shared.clock.now().after(time), is_answered: false };
    }
}

/// Follows the stream's part of a turn, which also follows each pause and each failed write.
pub(super) fn watch_for_reset(conn: &mut Conn<'_>) {
    if !is_unread_connection(conn) {
        return;
    }
    // The event may have come before the pause.
    if conn.stream.state.may_have_hung_up() {
        check_for_reset(conn);
    }
    let watch = conn.stream.rare.as_ref().map_or(ResetWatch::Off, |rare| rare.reset);
    if !conn.stream.is_open() || watch.is_broken() {
        return;
    }
    if conn.stream.state.output() != WriteState::Broken {
        if watch == ResetWatch::Off && !conn.shared.driver.reports_resets() {
            conn.stream.rare().reset = ResetWatch::check_from(conn.shared.clock.now());
        }
    } else if !conn.was_reset() {
        // The peer had finished properly, so its input is whole.
        end_unless_resumed(conn, conn.stream.options().flush_timeout);
    } else if conn.stream.codec.has_input() || conn.unread() > 0 {
        end_unless_resumed(conn, conn.stream.options().linger);
    } else {
        conn.end(CloseMode::Fin);
    }
}

/// Whether `error` says only that a peer which has closed cleanly takes no more, as the answer to a keepalive probe
/// does. Nothing is lost then, and the unread input is whole.
fn has_peer_only_gone(conn: &Conn<'_>, error: &io::Error) -> bool {
    let stream = &*conn.stream;
    let has_lost_nothing = stream.queue.is_none() && conn.in_transit() == 0;
    error.kind() == io::ErrorKind::BrokenPipe && !stream.state.has(Flags::INPUT_FINISHED) && has_lost_nothing
}

pub(super) fn check_for_reset(conn: &mut Conn<'_>) {
    if !is_unread_connection(conn) {
        return;
    }
    if has_only_input_left(conn) {
        return end_unless_resumed(conn, conn.stream.options().flush_timeout);
    }
    // With output to send, the next write finds out.
    if conn.stream.state.output() != WriteState::Broken
        && (conn.stream.queue.is_none() || conn.stream.waits_for_source() && !conn.stream.is_job_sending())
        && let Some(error) = conn.stream.kind.take_error(&conn.shared.driver, conn.token())
    {
        if !has_peer_only_gone(conn, &error) || conn.shared.driver.has_old_turns() {
            let operation = if error.kind() == io::ErrorKind::BrokenPipe { "cannot write" } else { "cannot read" };
            conn.break_output(Error::plain_io(operation, error));
        } else if conn.stream.kind.is_closed_by_peer() {
            // It must not keep the connection that it shares for ever.
            end_unless_resumed(conn, conn.stream.options().flush_timeout);
        }
    }
}

pub(super) fn note_write_after_failure(conn: &mut Conn<'_>) {
    if !conn.was_reset() {
        return;
    }
    if conn.stream.load().is_some_and(Load::is_paused) && conn.shared.writer.cause.source() == Some(conn.key) {
        return conn.end(CloseMode::Fin);
    }
    end_unless_resumed(conn, conn.stream.options().linger);
    if let ResetWatch::Broken { is_answered, .. } = &mut conn.stream.rare().reset {
        *is_answered = true;
    }
}

fn on_reset_deadline(conn: &mut Conn<'_>) {
    if !std::mem::take(&mut conn.stream.rare().reset).is_broken() {
        check_for_reset(conn);
        return watch_for_reset(conn);
    }
    let kind = &conn.stream.kind;
    match kind.is_closed_by_peer().then(|| kind.take_error(&conn.shared.driver, conn.token())).flatten() {
        Some(error) => conn.fail(Error::plain_io("cannot read", error), CloseMode::Fin),
        None => conn.end(CloseMode::Fin),
    }
}
