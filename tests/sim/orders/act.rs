//! The random orders, and what each means for the ledger.

use super::HOSTS;
use super::ledger::{Ledger, Life, Timer, bytes_at};
use super::monkey::{Cx, Monkey, Note, rule};
use crate::prelude::*;
use maypole::framing::Exactly;

const QUEUE_LIMIT: usize = 200 * KIB;

/// The stall time keeps a ring of full queues from waiting on each other for ever.
pub fn options() -> StreamOptions {
    StreamOptions::new().marks(2 * KIB, 8 * KIB).stall_time(200 * MS).queue_limit(QUEUE_LIMIT).flush_timeout(3 * SECOND)
}

/// Passes bytes on unchanged, a few at a time.
struct Sieve {
    takes_shortcuts: bool,
}

impl Layer for Sieve {
    fn decode(&mut self, link: &mut Link, input: &mut [u8]) -> Result<maypole::Decoded> {
        if self.takes_shortcuts && input.first().is_some_and(|byte| byte.is_multiple_of(2)) {
            let taken = input.len().min(3000);
            return Ok(maypole::Decoded::Message(maypole::framing::Frame::new(0..taken, taken)));
        }
        self.read(link, input).map(maypole::Decoded::Consumed)
    }

    fn joins_writes(&self) -> bool {
        self.takes_shortcuts
    }

    fn encoding_key(&self, _: Option<&dyn std::any::Any>, _: &[u8]) -> Option<u64> {
        self.takes_shortcuts.then_some(0)
    }

    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        let taken = input.len().min(5000);
        link.deliver(&input[..taken]);
        Ok(taken)
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        Ok(link.send(data))
    }
}

/// Mostly one of the newest, which may be live, but also any that is stale or of the other host.
fn pick<T>(cx: &mut Cx, items: impl DoubleEndedIterator<Item = T> + ExactSizeIterator) -> Option<T> {
    let reach = if cx.random(0..8) == 0 { items.len() } else { items.len().min(8) };
    items.rev().nth(cx.random(0..reach as u64) as usize)
}

impl Monkey {
    pub fn act(&self, cx: &mut Cx, ledger: &mut Ledger, about: Option<StreamId>) {
        for _ in 0..(cx.random(0..3) as usize).min(ledger.orders_left) {
            ledger.orders_left -= 1;
            match cx.random(0..100) {
                0..66 => {
                    let stream =
                        about.filter(|_| cx.random(0..2) == 0).or_else(|| pick(cx, ledger.streams.keys().copied()));
                    stream.into_iter().for_each(|stream| self.order_stream(cx, ledger, stream));
                }
                66..73 => {
                    let to = (HOSTS[cx.random(0..2) as usize], if cx.random(0..10) == 0 { 2 } else { 1 });
                    let stream = cx.connect_with(to, &ConnectOptions::new().timeout(SECOND).stream(options()));
                    ledger.streams.insert(stream, self.new_stream(ledger, cx, Rc::default(), false));
                }
                73..83 => self.order_timer(cx, ledger),
                83..97 => self.order_handler(cx, ledger),

                97 => pick(cx, ledger.listeners.iter()).into_iter().for_each(|&listener| cx.close_listener(listener)),
                _ => {
                    ledger.listeners.extend(cx.listen_with(("0.0.0.0", 1), &ListenOptions::new().stream(options())));
                }
            }
        }
    }

    fn order_stream(&self, cx: &mut Cx, ledger: &mut Ledger, stream: StreamId) {
        let heir = pick(cx, ledger.actors.iter())
            .map(|(id, actor)| (*id, actor.incarnation, actor.host, actor.address.clone()));
        let (heir, incarnation, heirs_host, address) = heir.unwrap();
        let is_heir_doomed = ledger.is_doomed(heir) || cx.is_shutting_down();
        let Ledger { streams, violations, token, .. } = ledger;
        let known = streams.get_mut(&stream).unwrap();
        let order = cx.random(0..48);
        if known.host != self.host || known.has_closed {
            // All of this must reach nothing.
            [Scope::close, Scope::abort, Scope::pause, Scope::shutdown_write].into_iter().for_each(|order| {
                if known.host != self.host || cx.peer_addr(stream).is_err_and(|error| error.kind() == ErrorKind::Gone) {
                    order(cx, stream)
                }
            });
            cx.write(stream, [255]);
            return violations.check(cx.hand_over(stream, heir).is_err(), || format!("{stream} is handed over"));
        }
        match order {
            0 => (cx.close(stream), known.close()).1,
            1 => (cx.abort(stream), known.close()).1,
            2 => (cx.shutdown_write(stream), known.takes_writes = false).1,
            3 | 4 => (cx.pause(stream), known.is_paused = true).1,
            5..9 => (cx.resume(stream), known.is_paused = false).1,
            9 | 10 if known.takes_input => {
                known.frame = Some(cx.random(100..20_000) as usize);
                cx.set_framing(stream, Exactly::new(known.frame.unwrap(), usize::MAX).unwrap());
            }
            11 | 12 => (cx.clear_framing(stream), known.frame = None).1,
            13 => {
                let takes_shortcuts = cx.random(0..2) == 0;
                cx.add_layer(stream, Sieve { takes_shortcuts })
            }
            14 => cx.set_state(stream, token.clone()),
            15 => _ = cx.configure(stream, |options| options.idle_timeout(100 * MS)),
            16 | 17 => {
                if cx.hand_over(stream, heir).is_ok() {
                    violations.check(heirs_host == self.host, || format!("{stream} goes to another loop's {heir}"));
                    (known.owner, known.awaits_adopt, known.is_late) = ((heir, incarnation), true, is_heir_doomed);
                    known.is_paused = false;
                }
            }
            18 if heirs_host == self.host && known.is_connected => {
                if cx.move_to(stream, &address).is_ok() {
                    known.close();
                }
            }
            _ => {
                let len = cx.random(0..if order < 24 { 60_000 } else { 2000 }) as usize;
                let written = &known.flow.written;
                let data =
                    if known.takes_writes { bytes_at(written.replace(written.get() + len), len) } else { &[255] };
                let before = cx.queued(stream);
                if order.is_multiple_of(10) {
                    cx.write_from(stream, data)
                } else if order.is_multiple_of(2) {
                    cx.write(stream, data)
                } else {
                    cx.write_owned(stream, data)
                }
                // What paused its source does not count: at most two orders of each of the few streams there are.
                violations.check(before < 4 * QUEUE_LIMIT, || format!("{stream} has {before} bytes queued"));
            }
        }
    }

    fn order_timer(&self, cx: &mut Cx, ledger: &mut Ledger) {
        let delay = cx.random(0..50) as u32 * MS;
        let (due, old) = (Some(cx.now() + delay), pick(cx, ledger.timers.keys().copied()));
        match (cx.random(0..6), old) {
            (0, Some(timer)) if cx.cancel_timer(timer) => ledger.timers.get_mut(&timer).unwrap().due = None,
            (1, Some(timer)) if cx.reset_timer(timer, delay) => {
                rule!(ledger, ledger.timers[&timer].host == self.host, "another loop's {timer} is reset");
                ledger.timers.get_mut(&timer).unwrap().due = due;
            }
            (choice, _) => {
                let period = (choice == 2 && delay > 20 * MS).then_some(delay);
                let timer = if period.is_some() { cx.set_interval(delay) } else { cx.set_timer(delay) };
                ledger.timers.insert(timer, Timer { owner: self.me(), host: self.host, due, period });
            }
        }
    }

    fn order_handler(&self, cx: &mut Cx, ledger: &mut Ledger) {
        let other = pick(cx, ledger.actors.keys().copied()).unwrap();
        let (host, parent, shared) = (self.host, Some(cx.id()), self.ledger.clone());
        let (is_wanted, token) = (Rc::new(Cell::new(true)), ledger.token.clone());
        let note = Note::FromTask(is_wanted.clone());
        match cx.random(0..16) {
            0 => {
                cx.stop_handler(other);
                (ledger.actors[&other].host == host).then(|| ledger.doom(other));
            }
            1 => _ = cx.spawn(Monkey::new(host, parent, &shared)),
            2 => {
                _ = cx.supervise(&Restart::new().limit(2).backoff(MS, 20 * MS), move || {
                    Monkey::new(host, parent, &shared)
                })
            }
            3 | 4 => {
                let sleep = cx.clock().sleep(20 * MS);
                ledger.tasks.insert(cx.spawn_future(async { (sleep.await, drop(token), note).2 }), (host, is_wanted));
            }
            5 => ledger.tasks.extend(cx.spawn_job(|| {}, |_| note).map(|task| (task, (host, is_wanted)))),
            6 | 7 => {
                if let Some((&task, (owner, is_wanted))) = pick(cx, ledger.tasks.iter())
                    && cx.cancel_task(task)
                {
                    rule!(
                        ledger,
                        *owner == host && is_wanted.replace(false),
                        "{task} is cancelled twice, or from afar"
                    );
                }
            }
            _ => {
                let actor = ledger.actors.get_mut(&other).unwrap();
                for _ in 0..cx.random(1..4) * u64::from(actor.host == host) {
                    match actor.address.send(Note::Numbered(actor.notes_sent, token.clone())) {
                        Ok(()) => actor.notes_sent += 1,
                        Err(SendError::Gone(_)) if actor.life == Life::Running => {
                            ledger.violations.check(false, || format!("{other} is running, but its address is dead"));
                        }
                        Err(_) => {}
                    }
                }
            }
        }
    }
}

pub fn relax(cx: &mut Cx, ledger: &mut Ledger, me: (HandlerId, usize)) {
    for (&stream, known) in ledger.streams.iter_mut().filter(|(_, known)| known.owner == me) {
        cx.resume(stream);
        cx.clear_framing(stream);
        (known.is_paused, known.frame) = (false, None);
    }
    for (&timer, known) in ledger.timers.iter_mut().filter(|(_, known)| known.owner == me && known.period.is_some()) {
        cx.cancel_timer(timer);
        known.due = None;
    }
}
