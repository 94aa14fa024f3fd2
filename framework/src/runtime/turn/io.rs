//! The part of a turn that serves listeners and streams.

use super::Turn;
use super::calls::Callback;
use super::observer::Subject;
use super::tracing;
use crate::base::error::{Error, ErrorKind};
use crate::base::id::{ListenerId, StreamId};
use crate::base::table::{Index, Key};
use crate::mailbox::backpressure::{self, Obstacle, Tracked, Tracking};
use crate::runtime::actors::OnWrite;
use crate::runtime::dyn_handler::Call;
use crate::runtime::handler::ErrorOrigin;
use crate::runtime::state::Shutdown;
use crate::source::listener::Accepted;
use crate::source::quic::Arrival;
use crate::stream::StreamEvent;
use crate::stream::{Cause, Origin};
use crate::stream::{Input, ReadEvent, Reader, Steady, Work};
use crate::sync::pulse::Site;
use crate::sync::remote::Notice;
use std::net::SocketAddr;

impl Turn<'_> {
    #[inline(never)]
    pub(super) fn serve_listeners(&mut self) {
        for _ in 0..self.state.listeners.waiting() {
            if !self.budget.is_spent
                && let Some((listener, owner)) = self.state.listeners.next_ready()
            {
                self.serve_listener(listener, owner);
            }
        }
    }

    fn serve_listener(&mut self, listener: Key, owner: Index) {
        let mut is_done = false;
        self.steps(self.runner.limits.accepts(), |turn| {
            match turn.state.listeners.accept(listener, owner, &mut turn.state.streams) {
                Accepted::Stream(key) => turn.call_for_stream(key, Call::Accept(StreamId(key), ListenerId(listener))),
                Accepted::Dispatched | Accepted::Missed => {}
                Accepted::Failed(error) => {
                    turn.call(owner, Call::Error(ErrorOrigin::Listener(ListenerId(listener)), error));
                    turn.end_step();
                    is_done = true;
                }
                Accepted::Done => is_done = true,
            }
            !is_done
        });
        if !is_done {
            self.state.listeners.requeue(listener);
        }
    }

    /// What the packets bring for streams is then read like a socket's input.
    #[inline(never)]
    pub(super) fn serve_quic(&mut self) {
        // First, so that a flood of packets that uses up a pump's budget keeps no new stream waiting.
        self.serve_quic_arrivals();
        // With nothing else to do, short turns cost little, and each connection is answered while it is in the CPU's cache.
        let is_alone = self.state.streams.work().len(Work::Read) == 0 && self.state.actors.mail_waiting() == 0;
        self.state.quic.begin_receiving(is_alone);
        self.steps(self.runner.limits.callbacks, |turn| {
            turn.state.quic.receive_one(&mut turn.state.streams, &turn.state.listeners)
        });
        self.serve_quic_arrivals();
    }

    fn serve_quic_arrivals(&mut self) {
        self.steps(self.runner.limits.events, |turn| {
            match turn.state.quic.next_arrival(&mut turn.state.streams, &mut turn.state.listeners) {
                None => return false,
                Some(Arrival::Connection(key)) => turn.call_for_stream(key, Call::Connect(StreamId(key))),
                Some(Arrival::Stream(key, None)) => turn.call_for_stream(key, Call::Adopt(StreamId(key))),
                Some(Arrival::Stream(key, Some(listener))) => {
                    turn.call_for_stream(key, Call::Accept(StreamId(key), listener))
                }
            }
            true
        });
    }

    #[inline(never)]
    pub(super) fn serve_streams(&mut self, reader: &mut Reader) {
        let expects_bulk = self.state.streams.expects_bulk() && !self.state.driver.has_old_turns();
        for _ in 0..self.state.streams.work().len(Work::Read).min(self.runner.limits.events) {
            let Some(key) = self.state.streams.next_readable() else { break };
            reader.begin();
            if expects_bulk {
                self.make_way(key, reader);
            }
            if self.state.streams.limits_input(key) {
                self.read_within_allowance(key, reader);
            } else {
                self.read_stream(key, reader);
            }
            if self.budget.is_spent {
                break;
            }
        }
        self.state.streams.end_work(Work::Read);
    }

    /// Before a bulk client is read, the replies that are ready go out. Beside light clients, it gets only one read.
    #[inline(never)]
    fn make_way(&mut self, key: Key, reader: &mut Reader) {
        if !self.state.streams.take_bulk(key) {
            return;
        }
        if self.state.streams.work().has(Work::Flush) {
            self.flush_streams();
        }
        if self.state.streams.has_light_clients() {
            reader.limit_bytes(Reader::READ_SIZE);
        }
    }

    #[inline(always)]
    fn read_stream(&mut self, key: Key, reader: &mut Reader) {
        loop {
            match self.state.streams.next_frame(key, reader) {
                Steady::Frame(owner, data) => self.deliver_frame(key, owner, data),
                Steady::End => return,
                Steady::Unknown => {
                    if self.deliver_next(key, reader).is_none() {
                        return self.end_step();
                    }
                }
            }
            let is_over =
                if self.is_step_done() { self.state.streams.is_visit_over() } else { self.ends_reading(key, reader) };
            if is_over {
                return;
            }
        }
    }

    /// Ends a step. If that was the last for the budget, it ends the stream's part of the turn too.
    #[inline(never)]
    fn ends_reading(&mut self, key: Key, reader: &mut Reader) -> bool {
        self.end_step();
        if self.budget.is_spent {
            self.state.streams.end_reading(key, reader);
        }
        self.budget.is_spent || self.state.streams.is_visit_over()
    }

    #[inline(never)]
    fn read_within_allowance(&mut self, key: Key, reader: &mut Reader) {
        let Some(allowance) = self.state.streams.with(key, |conn| conn.allowance()) else { return };
        reader.limit_bytes(allowance.bytes);
        let mut frames = 0;
        for callback in 0.. {
            if callback == allowance.frames {
                self.state.streams.end_reading(key, reader);
                break;
            }
            if let Steady::Frame(owner, data) = self.state.streams.next_frame(key, reader) {
                self.deliver_frame(key, owner, data);
                frames += 1;
            } else if let Some(is_input) = self.deliver_next(key, reader) {
                frames += usize::from(is_input);
            } else {
                break;
            }
            if self.ends_reading(key, reader) {
                break;
            }
        }
        self.state.streams.with(key, |conn| conn.use_allowance(allowance, frames));
        self.end_step();
    }

    /// Returns whether the callback has brought input, or `None` at the end of the stream's part of the turn.
    #[inline(never)]
    fn deliver_next(&mut self, key: Key, reader: &mut Reader) -> Option<bool> {
        let stream = StreamId(key);
        match self.state.streams.next_input(key, reader) {
            Input::End => return None,
            Input::Frame(owner, data) => {
                self.deliver_frame(key, owner, data);
                return Some(true);
            }
            Input::Event(ReadEvent::Datagram(from)) => {
                self.deliver_datagram(key, from, reader.datagrams().latest());
                return Some(true);
            }
            Input::Event(ReadEvent::Handshake) => self.call_for_stream(key, Call::Handshake(stream)),
            Input::Event(ReadEvent::BadFrame(error)) => self.deliver_bad_frame(key, error),
            Input::Event(ReadEvent::Eof) => {
                self.call_for_stream(key, Call::Eof(stream));
                self.state.streams.command(key, |conn| conn.after_eof());
            }
        }
        Some(false)
    }

    #[inline(never)]
    pub(super) fn serve_backlogs(&mut self) {
        self.steps(self.state.streams.work().len(Work::Backlog), |turn| {
            turn.state.streams.serve_backlog();
            true
        });
        self.state.streams.end_work(Work::Backlog);
    }

    /// Sends what has been written, whatever the budget says.
    #[inline(always)]
    pub(super) fn flush(&mut self) {
        if self.state.streams.work().has(Work::Flush) {
            self.flush_streams();
        }
        if self.state.quic.has_output() {
            self.state.quic.flush(&mut self.state.streams);
        }
        if self.state.jobs.has_due() {
            self.state.jobs.start_due();
        }
    }

    #[inline(always)]
    fn flush_streams(&mut self) {
        if self.budget.deadline.is_some() { self.flush_within_budget() } else { self.state.streams.flush_all() }
    }

    #[inline(never)]
    fn flush_within_budget(&mut self) {
        let streams = self.state.streams.work().len(Work::Flush);
        let start = self.state.driver.now();
        self.state.streams.flush_all();
        let time = self.state.driver.now() - start;
        self.runner.flush_cost = self.budget.note_flush(streams, time, self.runner.flush_cost);
    }

    #[inline(always)]
    fn deliver_frame(&mut self, key: Key, owner: Index, data: &[u8]) {
        let stream = StreamId(key);
        let tracking = self.begin_as_source(key, data.len());
        let read = if self.runner.is_watched {
            self.read_watched(owner, stream, data)
        } else {
            self.invoke_unwatched(owner, Site::Read, Some(stream), |dyn_handler, scope| {
                dyn_handler.read(scope, stream, data)
            })
        };
        if let Err(error) = read {
            self.on_read_error(key, error);
        }
        self.end_as_source(key, tracking);
    }

    #[inline(never)]
    fn read_watched(&mut self, owner: Index, stream: StreamId, data: &[u8]) -> Result<(), Error> {
        self.observe(owner, Site::Read, Subject::Input(stream, data));
        self.invoke(owner, Site::Read, Some(stream), |dyn_handler, scope| dyn_handler.read(scope, stream, data))
    }

    #[cold]
    fn on_read_error(&mut self, key: Key, error: Error) {
        if error.kind() == ErrorKind::BadMessage {
            self.deliver_bad_frame(key, error.into_cause());
        } else {
            self.cut_short(key, error);
        }
    }

    #[cold]
    fn deliver_bad_frame(&mut self, key: Key, error: Error) {
        let continues = self.state.owner(key).is_some_and(|owner| owner.on_write == OnWrite::Continues);
        let owes_answers = self.state.streams.get(key).is_some_and(|stream| stream.awaits_answer())
            || continues && self.state.streams.with(key, |conn| conn.has_reply_to_continue()) == Some(true);
        self.call_for_stream(key, Call::BadFrame(StreamId(key), &error));
        if owes_answers {
            self.cut_short(key, error);
        } else {
            self.state.streams.command(key, |conn| conn.close_with(error));
        }
    }

    /// Until `end_as_source`, a write to a full queue or mailbox pauses the stream.
    #[inline(always)]
    fn begin_as_source(&mut self, key: Key, len: usize) -> Tracking {
        self.state.streams.writer().cause = Cause::Input(key, len);
        Tracking::begin(Tracked::Source)
    }

    #[inline(always)]
    fn end_as_source(&mut self, key: Key, tracking: Tracking) {
        self.state.streams.writer().cause = Cause::Other;
        if tracking.end() {
            self.hold_for(key, self.take_obstacles(Some(key)));
        }
    }

    #[cold]
    pub(super) fn take_obstacles(&self, stream: Option<Key>) -> Vec<Obstacle> {
        let mut obstacles = backpressure::take_found();
        if stream.is_some_and(|stream| self.state.congested.is_answered_on(stream)) {
            obstacles.retain(|obstacle| !matches!(obstacle, Obstacle::Congestion(_)));
        }
        if obstacles.iter().any(|obstacle| matches!(obstacle, Obstacle::Pause(_))) {
            self.state.driver.end_recording("a queue outside the loop pauses its source");
        }
        obstacles
    }

    #[inline(never)]
    pub(super) fn hold_for(&mut self, key: Key, obstacles: Vec<Obstacle>) {
        for obstacle in obstacles {
            self.state.streams.with(key, |conn| conn.hold());
            obstacle.wake_when_gone(self.state.inbox.remote.waker(Notice::Drained, key));
        }
    }

    fn deliver_datagram(&mut self, key: Key, from: SocketAddr, data: &[u8]) {
        let Some(owner) = self.state.streams.owner(key) else { return };
        let call = Call::Datagram(StreamId(key), from, data);
        self.observe(owner, call.site(), Subject::Other(&call));
        let tracking = self.begin_as_source(key, data.len());
        let result =
            self.invoke(owner, call.site(), Some(StreamId(key)), |dyn_handler, scope| dyn_handler.call(scope, call));
        if let Err(error) = result {
            self.call(owner, Call::Error(ErrorOrigin::Stream(StreamId(key)), error));
        }
        self.end_as_source(key, tracking);
    }

    #[inline(never)]
    pub(super) fn serve_stream_events(&mut self) {
        self.steps(self.state.streams.work().len(Work::Event), |turn| {
            if let Some((key, event)) = turn.state.streams.next_event() {
                turn.deliver_stream_event(key, event);
            }
            true
        });
        self.state.streams.end_work(Work::Event);
    }

    #[inline]
    pub(super) fn deliver_stream_event(&mut self, key: Key, event: StreamEvent) {
        let stream = StreamId(key);
        match event {
            StreamEvent::Adopted => self.call_for_stream(key, Call::Adopt(stream)),
            StreamEvent::Connected => self.call_for_stream(key, Call::Connect(stream)),
            StreamEvent::Written => self.deliver_written(key),
            StreamEvent::Error(error) => self.tell_owner(key, Call::Error(ErrorOrigin::Stream(stream), error)),
            StreamEvent::Closed(closed) => {
                tracing::closed(self.state, key, &closed);
                self.state.stop_tied_handlers(key);
                self.tell_owner(key, Call::Close(stream, closed));
                self.state.disown(key);
            }
        }
    }

    fn deliver_written(&mut self, key: Key) {
        let stream = StreamId(key);
        let next_task = self.state.tasks.next_key();
        self.observe_for_stream(key, Site::Write, Subject::Other(&stream));
        // Its tasks fetch the rest of a reply.
        let origin = Origin { stream: key, is_request: true };
        self.invoke_for_stream(origin, Site::Write, |dyn_handler, scope| dyn_handler.write(scope, stream));
        let has_started_task = self.state.tasks.next_key() != next_task;
        if self.state.streams.note_continuation(key, has_started_task)
            && let Some(owner) = self.state.owner_mut(key)
        {
            owner.on_write = OnWrite::Continues;
        }
    }

    /// Makes a callback whose error fails the handler. Its jobs are the stream's, so they use up no room of others.
    fn tell_owner(&mut self, stream: Key, call: Call<'_>) {
        let Some(owner) = self.state.streams.owner(stream) else { return };
        self.state.streams.writer().cause = Cause::Event(Origin { stream, is_request: false });
        self.call(owner, call);
        self.state.streams.writer().cause = Cause::Other;
    }

    pub(super) fn call_for_stream(&mut self, stream: Key, call: Call<'_>) {
        let is_new = matches!(call, Call::Accept(..) | Call::Adopt(_) | Call::Connect(_));
        let origin = Origin { stream, is_request: matches!(call, Call::Eof(_)) };
        self.observe_for_stream(stream, call.site(), Subject::Other(&call));
        self.invoke_for_stream(origin, call.site(), |dyn_handler, scope| dyn_handler.call(scope, call));
        if is_new && self.state.shutdown != Shutdown::No {
            self.state.note_new_stream(stream);
        }
    }

    #[inline(always)]
    fn observe_for_stream(&mut self, stream: Key, site: Site, subject: Subject<'_>) {
        if self.runner.observer.is_some()
            && let Some(owner) = self.state.streams.owner(stream)
        {
            self.observe(owner, site, subject);
        }
    }

    /// Makes a callback whose error costs only the stream.
    #[inline(always)]
    fn invoke_for_stream(&mut self, origin: Origin, site: Site, callback: impl Callback) {
        self.state.streams.writer().cause = Cause::Event(origin);
        let result = self.invoke_owner(origin.stream, site, callback);
        self.state.streams.writer().cause = Cause::Other;
        if let Err(error) = result {
            self.cut_short(origin.stream, error);
        }
    }

    #[inline(always)]
    fn invoke_owner(&mut self, stream: Key, site: Site, callback: impl Callback) -> Result<(), Error> {
        let Some(owner) = self.state.streams.owner(stream) else { return Ok(()) };
        self.invoke(owner, site, Some(StreamId(stream)), callback)
    }

    #[cold]
    fn cut_short(&mut self, stream: Key, error: Error) {
        self.state.streams.command(stream, |conn| conn.cut_short(error));
    }
}
