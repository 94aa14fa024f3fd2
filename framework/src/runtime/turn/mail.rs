//! The part of a turn that serves notices and mailboxes, and so tasks too.

use super::Turn;
use super::observer::Subject;
use crate::base::error::{catch, drop_guarded};
use crate::base::id::{StreamId, TaskId};
use crate::base::table::{Index, Key};
use crate::mailbox::backpressure::{self, Obstacle, Tracked, Tracking};
use crate::mailbox::congestion::Sender;
use crate::mailbox::queue::Mail;
use crate::mailbox::shared::SystemMessage;
use crate::runtime::actors::Intake;
use crate::runtime::config::TurnLimits;
use crate::runtime::dyn_handler::Call;
use crate::source::task::{Claims, Output};
use crate::stream::{Cause, DetachedStream, Origin, sources};
use crate::sync::asker::Asker;
use crate::sync::pulse::Site;
use crate::sync::remote::Notice;
use std::any::Any;
use std::sync::Arc;

/// How far a turn has come with its mail.
#[derive(Default)]
struct MailProgress {
    /// An empty mailbox counts as one.
    delivered: usize,
    is_last_round: bool,
}

impl Turn<'_> {
    /// Serves mailboxes repeatedly, up to the turn's limit. Otherwise two handlers that exchange messages would cost
    /// one poll of the OS for each message.
    #[inline(never)]
    pub(super) fn serve_mail(&mut self) {
        let TurnLimits { events, callbacks, .. } = self.runner.limits;
        let mut progress = MailProgress::default();
        while progress.delivered < callbacks && !progress.is_last_round && !self.budget.is_spent {
            if self.state.inbox.has_notices() {
                progress.is_last_round = self.take_notices();
                if self.budget.is_spent {
                    break;
                }
            }
            // No other mailbox is waiting, so skip the queue and serve the woken handler directly.
            if self.state.actors.mail_waiting() == 0 {
                let Some(handler) = self.state.inbox.next_local_wakeup() else { break };
                self.serve_mailbox(handler, &mut progress);
                continue;
            }
            for _ in 0..events {
                let Some(handler) = self.state.inbox.next_local_wakeup() else { break };
                self.state.actors.on_mail(handler);
            }
            for _ in 0..self.state.actors.mail_waiting().min(events) {
                if !self.budget.is_spent
                    && let Some(handler) = self.state.actors.next_with_mail()
                {
                    self.serve_mailbox(handler, &mut progress);
                }
            }
        }
    }

    /// Returns whether a future wrote, which can take as long as a stream's whole part of a turn.
    #[inline(never)]
    fn take_notices(&mut self) -> bool {
        let state = &mut *self.state;
        let mut has_written = false;
        for _ in 0..self.runner.limits.events {
            match state.inbox.next() {
                None => break,
                Some(Notice::Mail(handler)) => state.actors.on_mail(handler),
                Some(Notice::Drained(stream)) => _ = state.streams.with(stream, |conn| conn.release_hold()),
                Some(Notice::Relieved(handler)) => state.actors.add_holds(handler, -1),
                Some(Notice::AsyncIo(stream)) => {
                    state.streams.with(stream, |conn| conn.serve_future());
                    has_written = true;
                }
                Some(Notice::Room(listener)) => state.listeners.on_room(listener),
                Some(Notice::Resolved(stream, addresses)) => {
                    _ = state.streams.with(stream, |conn| conn.on_resolved(addresses))
                }
                Some(Notice::QuicResolved(connection, addresses)) => state.quic.on_resolved(connection, addresses),
                Some(Notice::Chunk(stream, chunk)) => {
                    let mut chunk = Some(chunk);
                    state.streams.with(stream, |conn| sources::on_chunk(conn, &mut chunk));
                    drop_guarded(chunk);
                }
                Some(Notice::JobEnded { job, outcome, may_overtake }) => state.on_job_end(job, outcome, may_overtake),
                Some(Notice::Exited(process)) => state.processes.on_exited(process),
                Some(Notice::Memory) => {
                    if state.streams.memory_budget().loop_count() > 1 {
                        state.driver.end_recording("the memory budget is shared with another loop");
                    }
                    state.streams.on_memory_notice();
                }
                Some(Notice::Shutdown) => state.shut_down(),
                Some(Notice::ShutdownNow) => state.shut_down_now(),
                Some(Notice::Lull(lull)) => state.on_lull(lull),
                Some(Notice::Dump(reply)) => state.send_dump(reply),
                Some(Notice::PeerFinished) => state.peers_running = state.peers_running.saturating_sub(1),
            }
        }
        self.settle();
        has_written
    }

    #[inline(always)]
    fn serve_mailbox(&mut self, handler: Key, progress: &mut MailProgress) {
        let mut delivered = 0;
        let mut last = Mail::Message;
        let mut sender = None;
        let index = handler.index();
        self.steps(self.runner.limits.callbacks, |turn| {
            last = match turn.state.actors.next_intake(handler) {
                Intake::Mail => turn.dyn_handler(index).next_mail(),
                Intake::Nothing => Mail::Nothing,
                Intake::Result(task) => {
                    turn.serve_task(index, task);
                    delivered += 1;
                    return true;
                }
            };
            match last {
                Mail::Message if sender.is_none() => turn.deliver_message(index),
                Mail::Message => turn.on_behalf_of(sender.take(), |turn| turn.deliver_message(index)),
                Mail::SystemMessage => sender = turn.handle_system_message(index),
                Mail::Later | Mail::Nothing => return false,
            }
            delivered += 1;
            true
        });
        if !matches!(last, Mail::Nothing) {
            self.state.actors.on_mail(handler);
        }
        progress.delivered += delivered.max(1);
        progress.is_last_round |= matches!(last, Mail::Later);
    }

    #[inline(always)]
    fn deliver_message(&mut self, handler: Index) {
        self.observe(handler, Site::Message, Subject::Mail);
        self.state.streams.writer().cause = Cause::Mail;
        let tracking = Tracking::begin(Tracked::Message);
        self.invoke_or_fail(handler, Site::Message, None, |dyn_handler, scope| dyn_handler.message(scope));
        self.state.streams.writer().cause = Cause::Other;
        let found = if tracking.end() { backpressure::take_found() } else { Vec::new() };
        self.state.spread_congestion(handler, &found);
    }

    #[inline(never)]
    fn on_behalf_of(&mut self, sender: Option<Arc<Sender>>, deliver: impl FnOnce(&mut Self)) {
        let outer = backpressure::replace_sender(sender);
        deliver(self);
        backpressure::replace_sender(outer);
    }

    /// A handler that stops with its loop first gets the messages that it has accepted. False once it has.
    pub(super) fn deliver_last_message(&mut self, handler: Key) -> bool {
        let index = handler.index();
        let Some(actor) = self.state.actors.get_mut(handler).filter(|actor| actor.failure.is_none()) else {
            return false;
        };
        let Some(dyn_handler) = &self.runner.handlers[index as usize] else { return false };
        let left = *actor.last_messages.get_or_insert_with(|| dyn_handler.seal_mailbox());
        let Some(start) = (left > 0).then(|| self.state.begin_last_message(handler)).flatten() else { return false };
        match self.dyn_handler(index).next_mail() {
            Mail::Message => {
                if let Some(actor) = self.state.actors.get_mut(handler) {
                    actor.last_messages = Some(left - 1);
                }
                self.deliver_message(index);
                self.state.charge_overtime(start);
            }
            Mail::SystemMessage => drop(self.dyn_handler(index).system_message()),
            Mail::Later => {}
            Mail::Nothing => return false,
        }
        true
    }

    /// Delivers a task's message. Returns what the callback has met.
    fn deliver_for(
        &mut self,
        handler: Index,
        message: Box<dyn Any>,
        cause: Cause,
        producer: Option<Key>,
    ) -> Vec<Obstacle> {
        let writer = self.state.streams.writer();
        writer.cause = cause;
        writer.has_missed_origin = false;
        self.state.tasks.producing = producer;
        let stream = cause.origin().map(|origin| origin.stream);
        let tracking = Tracking::begin(if stream.or(producer).is_some() { Tracked::Source } else { Tracked::Message });
        self.call(handler, Call::BoxedMessage(message));
        self.state.tasks.producing = None;
        self.state.streams.writer().cause = Cause::Other;
        if tracking.end() { self.take_obstacles(stream) } else { Vec::new() }
    }

    /// Follows a callback that a producer has led to. One that feeds a closed stream would never be held back again.
    fn end_if_feeding_nothing(&mut self, producer: Key) {
        if self.state.streams.writer().has_missed_origin {
            log::debug!("{} ends, since the stream that it feeds has closed", TaskId(producer));
            self.state.cancel_task(producer);
        }
    }

    fn deliver_item(&mut self, handler: Index, producer: Key, message: Box<dyn Any>, origin: Option<Origin>) {
        let outer = self.state.streams.writer().begin_pacing();
        let obstacles = self.deliver_for(handler, message, origin.map_or(Cause::Other, Cause::Event), Some(producer));
        let queues = self.state.streams.writer().end_pacing(outer);
        self.end_if_feeding_nothing(producer);
        self.state.tasks.wait_for(producer, queues.drained(), &obstacles);
        self.state.tasks.wake(producer);
    }

    /// A producer that has no stream may serve many clients, and one that does not read must not stop it. So only a
    /// congested queue pauses it.
    fn deliver_streamless_result(&mut self, handler: Index, message: Box<dyn Any>, producer: Option<Key>) {
        let found = self.deliver_for(handler, message, Cause::Task, producer);
        let congestions = self.state.spread_congestion(handler, &found);
        if let Some(producer) = producer {
            self.state.tasks.wait_for(producer, None, &found);
            self.state.tasks.follow_ups.push(producer);
        }
        while let Some(task) = self.state.tasks.follow_ups.pop() {
            self.state.tasks.wait_for(task, None, &congestions);
        }
    }

    /// Delivers a task's result. A queue or mailbox that the callback fills pauses the task's stream, its producer, and
    /// the tasks that the callback starts.
    fn deliver_result(&mut self, handler: Index, message: Box<dyn Any>, claims: &Claims) {
        let producer = claims.producer.filter(|&producer| self.state.tasks.owner(producer).is_some());
        let Some(origin) = claims.origin() else {
            let deliver = |turn: &mut Self| turn.deliver_streamless_result(handler, message, producer);
            return self.on_behalf_of(claims.sender.clone(), deliver);
        };
        let outer = self.state.streams.writer().begin_pacing();
        let obstacles = self.deliver_for(handler, message, Cause::Result(origin), producer);
        let queues = self.state.streams.writer().end_pacing(outer);
        // An earlier task may have a list of streams from before the close.
        if let Some(producer) = producer.filter(|_| claims.is_after_close) {
            self.end_if_feeding_nothing(producer);
        }
        self.state.tasks.follow_ups.extend(producer);
        while let Some(task) = self.state.tasks.follow_ups.pop() {
            self.state.tasks.wait_for(task, queues.drained(), &obstacles);
        }
        self.hold_for(origin.stream, obstacles);
    }

    #[inline(never)]
    fn serve_task(&mut self, handler: Index, task: Key) {
        if self.has_replay_ended() {
            return;
        }
        let asker = self.state.tasks.stream(task).and_then(|stream| self.state.streams.get(stream)?.asker());
        let outer = Asker::replace_current(asker);
        let polled = self.timed(handler, Site::Future, None, |turn| catch(|| turn.state.tasks.poll(task)));
        Asker::replace_current(outer);
        match polled {
            Ok(None) => {}
            Ok(Some(Output::Last(message, claims))) => {
                if let Some(message) = message {
                    self.deliver_result(handler, message, &claims);
                }
                self.state.release(claims);
            }
            Ok(Some(Output::Item(message, origin))) => self.deliver_item(handler, task, message, origin),
            Err(panic) => self.on_panic(handler, "future", panic),
        }
    }

    /// Returns the sender of the next message, if that is what it announces.
    #[inline(never)]
    fn handle_system_message(&mut self, handler: Index) -> Option<Arc<Sender>> {
        match self.dyn_handler(handler).system_message()? {
            SystemMessage::Sender(sender) => return Some(sender),
            SystemMessage::ChildStopped(exit) => {
                self.state.streams.writer().cause = Cause::Mail;
                self.call(handler, Call::ChildStop(exit));
                self.state.streams.writer().cause = Cause::Other;
                self.state.spread_congestion(handler, &[]);
            }
            SystemMessage::BufferPanic(panic) => self.on_panic(handler, "write_owned", panic),
            SystemMessage::Task(task) => self.serve_task(handler, task),
            SystemMessage::Stream(detached) => {
                let mut detached = detached.downcast::<DetachedStream>().expect("only detached streams are sent so");
                if let Some(stream) = self.state.streams.attach(handler, &mut detached)
                    && let Some(listener) = detached.listener()
                {
                    self.call_for_stream(stream, Call::Accept(StreamId(stream), listener));
                }
            }
        }
        None
    }
}
