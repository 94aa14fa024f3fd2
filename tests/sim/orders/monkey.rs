//! The checks that each callback makes.

use super::ledger::{Actor, Flow, Ledger, Life, Stream, bytes_at};
use crate::prelude::*;

pub type Cx<'a> = Context<'a, Note>;

pub enum Note {
    Numbered(u64, #[expect(dead_code)] Rc<()>),
    /// Whether the task may still give this.
    FromTask(Rc<Cell<bool>>),
    Tick,
    /// Undo whatever keeps work from getting done.
    Relax,
}

pub struct Monkey {
    pub host: usize,
    pub parent: Option<HandlerId>,
    pub ledger: Rc<RefCell<Ledger>>,
    /// Its id and incarnation, once it has started.
    me: Option<(HandlerId, usize)>,
    _token: Rc<()>,
}

macro_rules! rule {
    ($ledger:expr, $holds:expr, $($problem:tt)+) => {
        $ledger.violations.check($holds, || format!($($problem)+))
    };
}
pub(super) use rule;

impl Monkey {
    pub fn new(host: usize, parent: Option<HandlerId>, ledger: &Rc<RefCell<Ledger>>) -> Self {
        let _token = ledger.try_borrow().map(|ledger| ledger.token.clone()).unwrap_or_default();
        Self { host, parent, ledger: ledger.clone(), me: None, _token }
    }

    pub fn me(&self) -> (HandlerId, usize) {
        self.me.expect("on_start comes first")
    }

    /// Checks, then acts. An error from a callback that is `about` a stream closes that; any other fails the handler.
    fn callback(&mut self, cx: &mut Cx, about: Option<StreamId>, check: impl FnOnce(&mut Ledger, &mut Cx)) -> Result {
        let shared = self.ledger.clone();
        let mut ledger = shared.borrow_mut();
        let (id, was_in_callback) = (cx.id(), std::mem::replace(&mut ledger.is_in_callback, true));
        rule!(ledger, !was_in_callback, "callbacks nest");
        let life = self.me.map(|_| ledger.actors[&id].life);
        rule!(ledger, matches!(life, Some(Life::Running | Life::Stopping)), "{id} is called while it is {life:?}");
        if let Some(stream) = about {
            let known = ledger.streams.get(&stream).filter(|known| !known.has_closed).map(|known| known.owner);
            rule!(ledger, known == self.me, "{id} hears of {stream}, whose owner is {known:?}");
        }
        check(&mut ledger, cx);
        self.act(cx, &mut ledger, about);
        ledger.is_in_callback = false;
        let fate = if ledger.orders_left > 0 { cx.random(0..250) } else { u64::MAX };
        match (fate, about.and_then(|stream| ledger.streams.get_mut(&stream)).filter(|stream| !stream.has_closed)) {
            (0, _) => {
                ledger.actors.get_mut(&id).unwrap().life = Life::Panicked;
                drop(ledger);
                std::panic::resume_unwind(Box::new("on purpose"))
            }
            (1 | 2, Some(stream)) => stream.close(),
            (1, None) => ledger.doom(id),
            _ => return Ok(()),
        }
        Err("on purpose".into())
    }

    pub fn new_stream(&self, ledger: &Ledger, cx: &Cx, flow: Rc<Flow>, is_connected: bool) -> Stream {
        flow.is_open.set(true);
        Stream {
            host: self.host,
            owner: self.me(),
            flow,
            is_connected,
            awaits_adopt: false,
            is_paused: false,
            takes_writes: true,
            takes_input: true,
            has_eof: false,
            has_closed: false,
            is_late: ledger.is_doomed(cx.id()) || cx.is_shutting_down(),
            frame: None,
        }
    }
}

impl Stream {
    pub fn close(&mut self) {
        (self.takes_writes, self.takes_input) = (false, false);
        self.flow.is_open.set(false);
    }
}

impl Ledger {
    pub fn doom(&mut self, handler: HandlerId) {
        self.actors
            .get_mut(&handler)
            .filter(|actor| actor.life == Life::Running)
            .into_iter()
            .for_each(|a| a.life = Life::Stopping);
    }

    /// The flow that the stream's addresses name, which is `flow` if they are new.
    fn flow_of(&mut self, cx: &Cx, stream: StreamId, flow: Rc<Flow>) -> Rc<Flow> {
        match cx.local_addr(stream).ok().zip(cx.peer_addr(stream).ok()) {
            Some(addresses) => self.flows.entry(addresses).or_insert(flow).clone(),
            None => flow,
        }
    }

    fn check_input(&mut self, stream: StreamId, what: &str) -> &mut Stream {
        let Stream { is_connected, awaits_adopt, is_paused, takes_input, has_eof, .. } = self.streams[&stream];
        let state = (is_connected, awaits_adopt, is_paused, takes_input, has_eof);
        rule!(self, state == (true, false, false, true, false), "{what} for {stream} in state {state:?}");
        self.streams.get_mut(&stream).unwrap()
    }
}

impl Handler<Note> for Monkey {
    fn on_start(&mut self, cx: &mut Cx) -> Result {
        let mut ledger = self.ledger.borrow_mut();
        rule!(ledger, self.me.is_none(), "{} starts twice", cx.id());
        let (host, parent, address) = (self.host, self.parent, cx.address());
        let fresh = Actor { host, parent, life: Life::Running, address, incarnation: 0, notes_sent: 0, notes_heard: 0 };
        let restart = |actor: &mut Actor| (actor.life, actor.incarnation) = (Life::Running, actor.incarnation + 1);
        self.me = Some((cx.id(), ledger.actors.entry(cx.id()).and_modify(restart).or_insert(fresh).incarnation));
        ledger.listeners.extend(cx.listen_with(("0.0.0.0", 1), &ListenOptions::new().stream(super::act::options())));
        drop(ledger);
        if self.ledger.borrow().orders_left > 0 {
            cx.send_after(10 * MS, Note::Tick);
        }
        self.callback(cx, None, |_, _| {})
    }

    fn on_accept(&mut self, cx: &mut Cx, stream: StreamId, _: ListenerId) -> Result {
        let mut ledger = self.ledger.borrow_mut();
        let flow = ledger.flow_of(cx, stream, Rc::default());
        let known = self.new_stream(&ledger, cx, flow, true);
        let is_new = ledger.streams.insert(stream, known).is_none();
        rule!(ledger, is_new, "{stream} is accepted twice");
        drop(ledger);
        self.callback(cx, Some(stream), |_, _| {})
    }

    fn on_connect(&mut self, cx: &mut Cx, stream: StreamId) -> Result {
        self.callback(cx, Some(stream), |ledger, cx| {
            let Stream { is_connected, takes_input, ref flow, .. } = ledger.streams[&stream];
            rule!(ledger, !is_connected && takes_input, "{stream} connects twice, or after its close");
            ledger.flow_of(cx, stream, flow.clone());
            ledger.streams.get_mut(&stream).unwrap().is_connected = true;
        })
    }

    fn on_adopt(&mut self, cx: &mut Cx, stream: StreamId) -> Result {
        let mut ledger = self.ledger.borrow_mut();
        if !ledger.streams.contains_key(&stream) {
            let flow = ledger.flow_of(cx, stream, Rc::default());
            let moved = self.new_stream(&ledger, cx, flow, true);
            ledger.streams.insert(stream, moved);
        }
        drop(ledger);
        self.callback(cx, Some(stream), |ledger, _| ledger.streams.get_mut(&stream).unwrap().awaits_adopt = false)
    }

    fn on_read(&mut self, cx: &mut Cx, stream: StreamId, data: &[u8]) -> Result {
        self.callback(cx, Some(stream), |ledger, _| {
            let Stream { flow, frame, .. } = ledger.check_input(stream, "data");
            let (offset, len) = (flow.read.replace(flow.read.get() + data.len()), frame.unwrap_or(data.len().max(1)));
            rule!(ledger, data == bytes_at(offset, len), "{stream} has the wrong {} bytes at {offset}", data.len());
        })
    }

    fn on_bad_frame(&mut self, cx: &mut Cx, stream: StreamId, error: &Error) -> Result {
        let result = self.callback(cx, Some(stream), |ledger, _| {
            ledger.check_input(stream, "a bad frame");
            rule!(ledger, error.kind() == ErrorKind::Truncated, "{stream}: {error}");
        });
        self.ledger.borrow_mut().streams.get_mut(&stream).unwrap().close();
        result
    }

    fn on_write(&mut self, cx: &mut Cx, stream: StreamId) -> Result {
        self.callback(cx, Some(stream), |ledger, cx| {
            rule!(ledger, cx.queued(stream) == 0, "on_write for {stream}, with a queue")
        })
    }

    fn on_eof(&mut self, cx: &mut Cx, stream: StreamId) -> Result {
        self.callback(cx, Some(stream), |ledger, _| {
            let known = ledger.check_input(stream, "EOF");
            known.has_eof = true;
            known.flow.has_eof.set(true);
        })
    }

    fn on_close(&mut self, cx: &mut Cx, stream: StreamId, closed: Closed) -> Result {
        let mut ledger = self.ledger.borrow_mut();
        // A stream that moved here may end with this handler before its `on_adopt`.
        if !ledger.streams.contains_key(&stream) {
            let moved = self.new_stream(&ledger, cx, Rc::default(), true);
            ledger.streams.insert(stream, moved);
        }
        drop(ledger);
        self.callback(cx, Some(stream), |ledger, _| {
            let known = ledger.streams.get_mut(&stream).unwrap();
            (known.has_closed, known.takes_writes, known.takes_input) = (true, false, false);
            if !matches!(closed.reason, CloseReason::Moved) {
                known.flow.is_open.set(false);
                known.flow.has_failed.set(closed.error().is_some());
            }
        })
    }

    fn on_timer(&mut self, cx: &mut Cx, timer: TimerId) -> Result {
        let me = self.me();
        self.callback(cx, None, |ledger, cx| {
            let known = ledger.timers.get_mut(&timer).unwrap();
            let (due, owner) = (known.due, known.owner);
            known.due = due.zip(known.period).map(|(due, period)| due + period);
            rule!(
                ledger,
                owner == me && due.is_some_and(|due| due <= cx.now()),
                "{timer} is early, ended or another's"
            );
        })
    }

    fn on_message(&mut self, cx: &mut Cx, note: Note) -> Result {
        let me = self.me();
        self.callback(cx, None, |ledger, cx| match note {
            Note::Numbered(number, _) => {
                let heard = std::mem::replace(&mut ledger.actors.get_mut(&me.0).unwrap().notes_heard, number + 1);
                rule!(ledger, number == heard, "{} gets message {number}, not {heard}", me.0);
            }
            Note::FromTask(is_wanted) => rule!(ledger, is_wanted.replace(false), "a cancelled task gave its message"),
            Note::Tick if ledger.orders_left > 0 => _ = cx.send_after(10 * MS, Note::Tick),
            Note::Tick => {}
            Note::Relax => super::act::relax(cx, ledger, me),
        })
    }

    fn on_child_stop(&mut self, cx: &mut Cx, child: HandlerId, _: Result<(), Error>) -> Result {
        self.callback(cx, None, |ledger, cx| {
            let Actor { life, parent, .. } = ledger.actors[&child];
            rule!(
                ledger,
                matches!(life, Life::Stopped | Life::Panicked) && parent == Some(cx.id()),
                "{child} is {life:?}"
            );
        })
    }

    fn on_shutdown(&mut self, cx: &mut Cx) -> Result {
        self.callback(cx, None, |_, _| {})
    }

    fn on_stop(&mut self, cx: &mut Cx) -> Result {
        let (id, me) = (cx.id(), self.me());
        let result = self.callback(cx, None, |ledger, _| {
            ledger.doom(id);
            for (child, actor) in ledger.actors.iter().filter(|(_, actor)| actor.parent == Some(id)) {
                rule!(
                    ledger,
                    matches!(actor.life, Life::Stopped | Life::Panicked),
                    "{id} stops before its child {child}"
                );
            }
            for (stream, known) in ledger.streams.iter().filter(|(_, known)| known.owner == me) {
                rule!(ledger, known.has_closed || known.is_late, "{id} stops before the on_close of {stream}");
            }
        });
        self.ledger.borrow_mut().actors.get_mut(&id).unwrap().life = Life::Stopped;
        result
    }

    fn mailbox_limit(&self) -> usize {
        64
    }
}

impl Drop for Monkey {
    // Streams that got no `on_close` end here.
    fn drop(&mut self) {
        if let Ok(mut ledger) = self.ledger.try_borrow_mut() {
            for known in ledger.streams.values_mut().filter(|known| Some(known.owner) == self.me && !known.has_closed) {
                known.close();
                known.has_closed = true;
                known.flow.has_failed.set(true);
            }
        }
    }
}
