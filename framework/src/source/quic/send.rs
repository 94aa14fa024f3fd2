//! What a flush does for a connection: takes it a step towards its end if that has begun, sends its packets, and sets
//! its timer.

use super::connection::{Attachment, Connection, Handshake, Role, Stage};
use super::info::Loss;
use super::options::STREAMS_IN_WINDOW;
use super::report::Change;
use super::{Quic, congestion};
use crate::base::deadline::{Deadline, DeadlineKind};
use crate::base::error::{Error, ErrorKind};
use crate::base::table::Index;
use crate::stream::Session;
use crate::stream::Streams;
use quinn_proto::{EndpointEvent, VarInt};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// As many full packets as the OS takes in one run.
const RUN: usize = 44;
/// The most runs that one connection sends in a flush: about 1 MiB.
const MOST_RUNS: usize = 16;
/// The peer's round-trip time says how long to drain, and the peer can make that long.
const LONGEST_DRAIN: Duration = Duration::from_secs(1);

impl Quic {
    #[inline(never)]
    pub fn flush(&mut self, streams: &mut Streams) {
        self.close_listeners();
        let now = self.driver.now();
        for key in self.agenda.take_connections() {
            let Some(connection) = self.connections.get(key).cloned() else { continue };
            connection.is_scheduled.set(false);
            connection.limit_output(streams.memory_share());
            self.report_events(&connection, streams);
            if connection.has_room_again() {
                self.note_arrival(&connection);
            }
            connection.advance(streams, now);
            if !streams.is_memory_tight() {
                connection.lend_credit();
            }
            self.transmit(&connection, now);
            connection.count_memory(streams);
            self.set_timer_or_remove(&connection, now);
        }
        self.send_unsent();
    }

    pub fn on_deadline(&mut self, index: Index, now: Instant, streams: &mut Streams) {
        self.deadlines.remove(DeadlineKind::Quic, index);
        let Some(connection) = self.connections.key_at(index).and_then(|key| self.connections.get(key)).cloned() else {
            return;
        };
        connection.on_timer(now);
        self.report_events(&connection, streams);
        if connection.handshake_deadline().is_some_and(|deadline| deadline <= now) {
            let timeout = connection.settings.handshake_timeout;
            let problem = format!("the handshake did not finish within {timeout:?}");
            connection.lose(Loss::Failed(ErrorKind::HandshakeTimeout, problem));
        } else if connection.with_dialer(|dialer| dialer.next_attempt).flatten().is_some_and(|next| next <= now) {
            self.try_next_address(&connection);
        }
    }

    pub(super) fn transmit(&mut self, connection: &Connection, now: Instant) {
        let Some(Attachment { endpoint: key, handle }) = connection.attachment.get() else { return };
        let Some(endpoint) = self.endpoints.get_mut(key) else { return };
        connection.memory.note_peak();
        let has_more = connection.guard(|protocol| {
            while let Some(event) = protocol.poll_endpoint_events() {
                // `detach` tells the endpoint of that, once.
                if !event.is_drained()
                    && let Some(answer) = endpoint.protocol.handle_event(handle, event)
                {
                    protocol.handle_event(answer);
                }
            }
            for _ in 0..MOST_RUNS {
                if endpoint.socket.is_blocked() {
                    break;
                }
                let mut buffer = endpoint.socket.take_buffer();
                let Some(transmit) = protocol.poll_transmit(now, RUN, &mut buffer) else {
                    endpoint.socket.recycle(buffer);
                    return false;
                };
                endpoint.socket.push(transmit, buffer);
            }
            true
        });
        if has_more == Some(true) && endpoint.socket.is_blocked() {
            endpoint.blocked.insert(connection.key);
        } else if has_more == Some(true) {
            connection.schedule();
        }
        self.note_unsent(key);
    }

    fn set_timer_or_remove(&mut self, connection: &Connection, now: Instant) {
        let index = connection.key.index();
        let endpoint = connection.attachment.get().and_then(|attachment| self.endpoints.get(attachment.endpoint));
        let is_client = matches!(*connection.role.borrow(), Role::Client(_));
        // A closed listener's port should be free soon.
        let may_drain = endpoint.is_some_and(|endpoint| is_client || endpoint.acceptor.is_some());
        if let Stage::Draining(until) = connection.stage.get()
            && (until <= now || !may_drain || connection.with_protocol(|protocol| protocol.is_drained()) != Some(false))
        {
            self.detach(connection);
            self.deadlines.remove(DeadlineKind::Quic, index);
            self.connections.remove(connection.key);
            self.deadlines.fit(DeadlineKind::Quic, self.connections.extent());
            return;
        }
        let Some(nanos) = connection.next_timer().map(|at| self.deadlines.nanos_at(at)) else { return };
        // Most packets move it later. It then stays, and is set again when it turns out to have come too early.
        if self.deadlines.get(DeadlineKind::Quic, index).is_none_or(|set| nanos < set) {
            self.deadlines.set(Deadline { nanos, kind: DeadlineKind::Quic, serial: connection.key.serial(), index });
        }
    }

    /// Takes the connection off its endpoint.
    pub(super) fn detach(&mut self, connection: &Connection) {
        let Some(Attachment { endpoint: key, handle }) = connection.attachment.take() else { return };
        if let Some(endpoint) = self.endpoints.get_mut(key) {
            endpoint.protocol.handle_event(handle, EndpointEvent::drained());
            endpoint.connections.remove(&handle);
            endpoint.blocked.remove(&connection.key);
        }
        self.remove_endpoint_if_unused(key);
    }
}

impl Connection {
    fn handshake_deadline(&self) -> Option<Instant> {
        let is_waiting = self.handshake.get() == Handshake::UnderWay && !self.is_lost() && !self.has_ended();
        self.handshake_deadline.filter(|_| is_waiting)
    }

    fn next_timer(&self) -> Option<Instant> {
        let drain = if let Stage::Draining(until) = self.stage.get() { Some(until) } else { None };
        let attempt = self.with_dialer(|dialer| dialer.next_attempt).flatten();
        let protocol = self.with_protocol(quinn_proto::Connection::poll_timeout).flatten();
        let ping = self.keepalive.next_ping().filter(|_| !self.is_lost() && !self.has_ended());
        [protocol, self.handshake_deadline(), attempt, drain, ping].into_iter().flatten().min()
    }

    /// `share` is what the memory budget allows each stream.
    fn limit_output(&self, share: usize) {
        let goal = self.settings.window.min(share.saturating_mul(self.streams.borrow().open.len().max(1)));
        // Some of what is acknowledged makes room, or no stream could write until a whole backlog had gone.
        let output = self.memory.output().min(self.send_window.get());
        let window = goal.max(output + goal.min((self.send_window.get() - output) / 2));
        if self.send_window.replace(window) != window {
            self.with_protocol(|protocol| protocol.set_send_window(window as u64));
        }
    }

    /// A window that grows and shrinks again gives the credit once. quinn takes it back from later reads.
    fn lend_credit(&self) {
        let window = self.settings.window;
        let unread = || self.streams.borrow().open.values().filter(|stream| !stream.is_all_read()).count();
        let Some(more) = self.memory.lend(window, || unread().saturating_mul(window / STREAMS_IN_WINDOW)) else {
            return;
        };
        for bytes in [window.saturating_add(more), window] {
            let bytes = VarInt::try_from(bytes).unwrap_or(VarInt::MAX);
            self.with_protocol(|protocol| protocol.set_receive_window(bytes));
        }
    }

    fn count_memory(&self, streams: &mut Streams) {
        let is_all_read = || self.streams.borrow().open.values().all(|stream| stream.is_all_read());
        if !self.has_arrivals.get() && (!self.has_streams() || self.memory.may_be_too_high() && is_all_read()) {
            self.memory.clear_input();
        }
        if let Some(key) = self.stream.get()
            && let Some((held, freed)) = self.memory.take_change()
        {
            Change::Memory { held, freed }.apply(streams, key);
        }
    }

    fn advance(self: &Rc<Self>, streams: &mut Streams, now: Instant) {
        if let Stage::Closing { is_cut_short } = self.stage.get() {
            self.stage.set(Stage::Flushing);
            for stream in self.all_streams() {
                let change = if is_cut_short { Change::CutShort } else { Change::Close };
                change.apply(streams, stream.key);
            }
        }
        if self.is_lost() && !self.has_ended() {
            self.report_loss(streams);
        }
        if self.stage.get() == Stage::Flushing
            && self.is_flushed()
            && let Some(key) = self.stream.get()
        {
            self.stage.set(Stage::Flushed);
            let refusal = self.refusal();
            if refusal.is_some() {
                // The peer knows what it has refused.
                self.close_code.borrow_mut().get_or_insert_default();
            }
            refusal.map_or(Change::WRITABLE, |error| Change::End(Some(error))).apply(streams, key);
        }
        if matches!(self.stage.get(), Stage::Ended { .. }) {
            for stream in self.all_streams() {
                let kind = ErrorKind::Io(io::ErrorKind::ConnectionAborted);
                let error = Error::new(kind, "the QUIC connection was aborted");
                Change::End(Some(error)).apply(streams, stream.key);
            }
            self.tell_peer(now);
        }
    }

    pub fn tell_peer(&self, now: Instant) {
        let Stage::Ended { is_clean } = self.stage.get() else { return };
        // What is aborted for its memory must not keep that.
        let drains = (is_clean || self.close_code.borrow().is_some()) && !self.is_lost();
        let (code, reason) = self.close_frame(is_clean);
        self.guard(|protocol| {
            congestion::lift_limit(protocol);
            protocol.close(now, code, reason);
        });
        self.stage.set(Stage::Draining(if drains { now + LONGEST_DRAIN } else { now }));
    }

    fn is_flushed(&self) -> bool {
        !self.has_streams() && !self.has_unacknowledged_streams() && self.unsent() == 0
    }

    /// Its streams deliver what they have received, and it ends after the last of them.
    fn report_loss(&self, streams: &mut Streams) {
        if !self.has_reported_loss.replace(true) {
            for stream in self.all_streams() {
                Change::BOTH.apply(streams, stream.key);
            }
        }
        let Some(loss) = self.loss.borrow().clone().filter(|_| !self.has_streams() && !self.has_arrivals.get()) else {
            return;
        };
        // A pump's budget has ended before its last datagrams.
        if self.stream.get().and_then(|key| streams.get(key)).is_some_and(|stream| stream.is_about_to_read()) {
            return self.schedule();
        }
        let error = match &*self.role.borrow() {
            Role::Client(Some(dialer)) => {
                Some(loss.to_error(format_args!("cannot connect to {} over QUIC", dialer.place)))
            }
            _ if self.stage.get() == Stage::Flushing && self.has_undelivered_output() => {
                Some(loss.to_error("the QUIC connection has ended before the peer acknowledged all output"))
            }
            _ if !loss.is_clean() => Some(loss.to_error("the QUIC connection has ended")),
            _ => self.refusal().filter(|_| self.stage.get() == Stage::Flushing),
        };
        match self.stream.get() {
            Some(key) => Change::End(error).apply(streams, key),
            None => {
                if let Some((peer, error)) = self.peer().zip(error) {
                    log::info!("a client at {peer} never connected: {error}");
                }
                self.close(false);
            }
        }
    }
}
