//! `Reactor` for a journal. Each wait is an entry, which those of other threads follow.

use super::format::{Entry, SIGNALS};
use super::player::{ENTRY_OVERHEAD, LATEST, MOST_KEPT};
use super::{Failure, Inlet, Journal, Op, Source};
use crate::driver::{Event, Interest, Reactor, Readable, SharedDriver, TimeSource, Token, Wait};
use std::io;
use std::sync::Weak;
use std::task::Waker;
use std::time::{Duration, Instant, SystemTime};

const READABLE: u8 = 1;
/// Only a read that would block shows that there is no more.
const MAY_HAVE_MORE: u8 = 2;
const WRITABLE: u8 = 4;

/// So that an unchecked replay of handlers that are never idle still goes on.
const MOST_EXTRA_TURNS: usize = 1000;

/// How long it was since the last reading of the clock, until when the loop would have slept, and what is ready.
type Turn<Ready> = (u64, Option<u64>, Ready);

/// In nanoseconds since 1970.
pub fn date_of(driver: &SharedDriver) -> u64 {
    let date = driver.time_source().system_time();
    date.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

impl Journal {
    fn nanos_at(&self, instant: Instant) -> u64 {
        instant.saturating_duration_since(self.start).as_nanos().try_into().unwrap_or(u64::MAX)
    }

    fn limit_of(&self, wait: Wait) -> Option<u64> {
        match wait {
            Wait::No => Some(0),
            Wait::Until(deadline) => Some(self.nanos_at(deadline)),
            Wait::Forever => None,
        }
    }

    /// Returns how far it has moved.
    fn read_clock(&self) -> u64 {
        let nanos = self.nanos_at(self.inner.now()).max(self.nanos.get());
        nanos - self.nanos.replace(nanos)
    }

    pub fn system_time(&self) -> SystemTime {
        let nanos = match self.call(Op::Date, 0, "", || date_of(&self.inner)) {
            Some(nanos) => nanos,
            None => self.date.get().saturating_add(self.player().map_or(0, |player| player.nanos)),
        };
        if let Some(player) = self.player() {
            self.date.set(nanos.saturating_sub(player.nanos));
        }
        SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)
    }

    pub fn add_inlet(&self, handler: u64, inlet: Weak<dyn Inlet>) {
        let mut inlets = self.inlets.borrow_mut();
        if inlets.len() >= self.next_inlet_sweep.get() {
            inlets.retain(|_, inlet| inlet.strong_count() > 0);
            self.next_inlet_sweep.set(2 * inlets.len() + 16);
        }
        inlets.insert(handler, inlet);
    }

    pub fn inlet(&self, handler: u64) -> Option<std::sync::Arc<dyn Inlet>> {
        self.inlets.borrow().get(&handler)?.upgrade()
    }

    pub fn request_shutdown(&self) {
        self.put(Op::Shutdown, 0, &(), &[]);
        let shutdown = self.shutdown.borrow().clone();
        shutdown.inspect(|shutdown| shutdown.wake_by_ref());
    }

    fn record_turn(&self, op: Op, wait: Wait, events: &mut Vec<Event>) {
        let mut ready = self.ready.take();
        events.retain(|&event| match event {
            Event::Ready { token: Token::Quic(_), .. } => {
                self.quic_events.borrow_mut().push(event);
                false
            }
            Event::Ready { token: Token::Watch(_), .. } => true,
            Event::Ready { token, readable, writable } => {
                let source = self.source(token);
                let readable = match readable {
                    Readable::No => 0,
                    Readable::UntilShort => READABLE,
                    Readable::UntilBlocked | Readable::Eof => READABLE | MAY_HAVE_MORE,
                };
                ready.extend((source != 0).then_some((source, readable | if writable { WRITABLE } else { 0 })));
                source != 0
            }
            Event::Signal(signal) => {
                ready.extend(SIGNALS.iter().position(|&known| known == signal).map(|number| (0, number as u8)));
                true
            }
        });
        let arrivals = self.outside.take();
        if op == Op::Wait || !ready.is_empty() || !arrivals.is_empty() {
            let turn: Turn<_> = (self.read_clock(), self.limit_of(wait), &ready);
            self.put(op, 0, &turn, &[]);
        }
        ready.clear();
        self.ready.set(ready);
        for arrival in arrivals {
            arrival(self);
        }
    }

    /// Plays the next entry if it is one of these.
    fn play(&self, ops: &[Op], events: &mut Vec<Event>) -> bool {
        let entry = self.player().and_then(|mut player| {
            player.peek().filter(|next| ops.contains(&next.op))?;
            player.pop()
        });
        let Some(entry) = entry else { return false };
        match entry.op {
            Op::Result => self.play_result(entry),
            Op::Message => self.play_message(&entry),
            Op::Shutdown => self.request_shutdown(),
            _ => self.play_events(&entry, events),
        }
        true
    }

    fn play_arrivals(&self, events: &mut Vec<Event>) {
        let mut bytes = 0;
        loop {
            if let Some(mut player) = self.player() {
                bytes += player.peek().map_or(0, |next| next.data.len() + ENTRY_OVERHEAD);
                if bytes > MOST_KEPT {
                    player.overflow();
                }
            }
            if !self.play(&[Op::Result, Op::Message, Op::Shutdown], events) {
                return;
            }
        }
    }

    fn play_message(&self, Entry { source: handler, data, .. }: &Entry) {
        let replayed = self.inlet(*handler).map(|inlet| inlet.replay(data));
        let Some(mut player) = self.player() else { return };
        match replayed {
            Some(Ok(())) => {}
            Some(Err(error)) => player.end(Err(error)),
            None => {
                let event = player.callbacks.count;
                player
                    .differ(event, format_args!("handler {handler} got a message, and now is gone or has no encoding"));
            }
        }
    }

    fn play_events(&self, entry: &Entry, events: &mut Vec<Event>) {
        let Some(mut player) = self.player() else { return };
        let Some((nanos, _, ready)): Option<Turn<Vec<(Source, u8)>>> = player.decode(&entry.value) else { return };
        player.advance(nanos);
        self.extra_turns.set(0);
        let sources = self.sources.borrow();
        events.extend(ready.into_iter().filter_map(|(source, flags)| {
            if source == 0 {
                return SIGNALS.get(usize::from(flags)).copied().map(Event::Signal);
            }
            let readable = match flags & (READABLE | MAY_HAVE_MORE) {
                0 => Readable::No,
                READABLE => Readable::UntilShort,
                _ => Readable::UntilBlocked,
            };
            Some(Event::Ready { token: sources.token(source)?, readable, writable: flags & WRITABLE != 0 })
        }));
    }

    /// Tells changed handlers again of the input that they have not taken.
    fn offer_leftovers(&self, events: &mut Vec<Event>) {
        for (source, op) in self.player().map(|mut player| player.leftovers()).unwrap_or_default() {
            if op == Op::Result && self.awaited.borrow().contains_key(&source) {
                let kept = self.player().and_then(|mut player| player.take_kept(op, source));
                kept.into_iter().for_each(|entry| self.play_result(entry));
            } else if let Some(token) = self.sources.borrow().token(source) {
                events.push(Event::Ready { token, readable: Readable::UntilBlocked, writable: true });
            }
        }
    }

    /// Changed handlers may have work or a timer before the next recorded turn. This moves the clock there.
    fn takes_extra_turn(&self, wait: Wait, has_leftovers: bool) -> bool {
        let Some(mut player) = self.player().filter(|player| !player.options.checks_output) else { return false };
        let next = player.peek().filter(|next| next.op == Op::Wait);
        let next: Option<Turn<()>> = next.and_then(|next| Some(postcard::take_from_bytes(&next.value).ok()?.0));
        let is_woken = player.peek().is_some_and(|next| next.op == Op::Woken);
        let limit = if has_leftovers && next.is_none() && !is_woken { Some(0) } else { self.limit_of(wait) };
        let (nanos, recorded_limit, ()) = next.unwrap_or((0, None, ()));
        let Some(limit) = limit.filter(|&limit| {
            !is_woken
                && limit < recorded_limit.unwrap_or(u64::MAX)
                && limit <= player.recorded_nanos.saturating_add(nanos).min(LATEST)
        }) else {
            return false;
        };
        self.extra_turns.update(|turns| if limit > player.nanos { 0 } else { turns + 1 });
        player.nanos = player.nanos.max(limit);
        self.extra_turns.get() < MOST_EXTRA_TURNS && !player.has_ended()
    }

    fn replay_wait(&self, wait: Wait, events: &mut Vec<Event>) -> io::Result<()> {
        loop {
            self.player().into_iter().for_each(|mut player| player.end_turn());
            self.play_arrivals(events);
            if !self.play(&[Op::Woken], events) {
                break;
            }
        }
        let before = events.len();
        self.offer_leftovers(events);
        if self.takes_extra_turn(wait, events.len() > before) {
            return Ok(());
        }
        if self.play(&[Op::Wait], events) {
            self.play_arrivals(events);
            return Ok(());
        }
        if let Some(mut player) = self.player() {
            player.check_for_end();
            player.end(Ok(()));
        }
        Err(io::Error::other("the replay has ended"))
    }
}

impl Reactor for Journal {
    fn now(&self) -> Instant {
        let moved = self.call(Op::Clock, 0, "", || self.read_clock());
        let nanos = self.player().map_or(self.nanos.get(), |mut player| {
            moved.inspect(|&moved| player.advance(moved));
            player.nanos
        });
        self.start + Duration::from_nanos(nanos)
    }

    fn time_source(&self) -> TimeSource {
        TimeSource::of_journal(self.shared())
    }

    fn watch(&self, token: Token, interest: Interest) -> io::Result<()> {
        let source = self.source(token);
        if self.is_replay() {
            let failed = self.player().and_then(|mut player| Some(player.peek()?.op == Op::WatchFailed));
            let failure = failed.filter(|&failed| failed).and_then(|_| self.take::<Failure>(Op::WatchFailed, source));
            return failure.map_or(Ok(()), |(failure, _)| Err(failure.into_io()));
        }
        self.inner
            .watch(token, interest)
            .inspect_err(|error| self.put(Op::WatchFailed, source, &Failure::of_io(error), &[]))
    }

    fn reports_resets(&self) -> bool {
        self.reports_resets
    }

    fn wait(&self, wait: Wait, events: &mut Vec<Event>) -> io::Result<()> {
        self.has_begun.set(true);
        if self.is_replay() {
            return self.replay_wait(wait, events);
        }
        self.put_broadcast();
        let waited = self.inner.wait(wait.until(self.quic_deadline.get()), events);
        waited.inspect_err(|error| self.stop(format_args!("cannot wait for events: {error}")))?;
        self.record_turn(Op::Wait, wait, events);
        Ok(())
    }

    fn waker(&self) -> Waker {
        self.inner.waker()
    }

    fn wake_with(&self, wake: Box<dyn FnMut() + Send>) -> io::Result<()> {
        self.inner.wake_with(wake)
    }

    #[cfg(unix)]
    fn descriptor(&self) -> io::Result<std::os::fd::OwnedFd> {
        self.inner.descriptor()
    }

    fn hand_off(&self, wait: Wait) {
        self.inner.hand_off(match self.player() {
            Some(player) if player.has_ended() => Wait::Forever,
            Some(_) => Wait::No,
            // The wake-up for those may have been taken already.
            None if self.outside.has_arrivals() => Wait::No,
            None => wait.until(self.quic_deadline.get()),
        });
    }

    fn take_back(&self, events: &mut Vec<Event>) {
        self.inner.take_back(events);
        if !self.is_replay() {
            self.record_turn(Op::Woken, Wait::No, events);
        } else if self.play(&[Op::Woken], events) {
            self.play_arrivals(events);
        }
    }
}
