//! Whether a stream whose tasks do not end is only waiting its turn, in a queue that it shares with other streams.
//!
//! The loop cannot see such a queue, as at a database. But it sees that paused streams' older tasks of the same kind are
//! ending. There are only so many of those, so a stream whose tasks wait for its own input does not wait for ever.

use crate::base::deadline::Moment;
use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

/// How often a paused stream's place moves back. Each step of a request queues anew, but a heartbeat would for ever.
const MOST_MOVES: u32 = 4;
/// A task that ends sooner has been in no long queue. Two of these fit between two checks of a paused stream.
const SLOW: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default)]
pub(crate) struct Start {
    pub at: Moment,
    /// The type that says most about the task.
    pub kind: &'static str,
}

/// It lasts for `SLOW`.
#[derive(Clone, Copy)]
struct Period {
    first_end: Moment,
    last_end: Moment,
    earliest_start: Moment,
}

/// The slow tasks of paused streams that have ended last, by their kind. Those of a kind may have been in several
/// queues, of different lengths.
#[derive(Default)]
pub(super) struct Served(BTreeMap<&'static str, [Period; 2]>);

impl Served {
    pub fn note_end(&mut self, Start { at, kind }: Start, now: Moment) {
        if now.since(at) < SLOW {
            return;
        }
        let new = Period { first_end: now, last_end: now, earliest_start: at };
        let [previous, latest] = self.0.entry(kind).or_insert([new; 2]);
        if now.since(latest.first_end) < SLOW {
            latest.last_end = now;
            latest.earliest_start = latest.earliest_start.min(at);
        } else {
            *previous = mem::replace(latest, new);
        }
    }

    /// Whether a task that may have been ahead of `tail` has ended after `since`.
    pub fn has_moved(&self, tail: &Tail, since: Moment) -> bool {
        let mut periods = self.0.get(tail.start.kind).into_iter().flatten();
        periods.any(|period| period.last_end > since && period.earliest_start <= tail.start.at)
    }
}

/// A stream's last place in such a queue.
#[derive(Default)]
pub(super) struct Tail {
    start: Start,
    /// How many of the stream's tasks had begun by then.
    ahead: usize,
    moves: u32,
}

impl Tail {
    /// The stream has `tasks` with the new one.
    pub fn on_start(&mut self, start: Start, tasks: usize, is_paused: bool) {
        if !is_paused {
            *self = Self { start, ahead: tasks, moves: 0 };
        } else if self.ahead <= tasks / 4 && self.moves < MOST_MOVES {
            *self = Self { start, ahead: tasks, moves: self.moves + 1 };
        }
    }

    pub fn on_end(&mut self, start: Start) {
        self.ahead = self.ahead.saturating_sub(usize::from(start.at <= self.start.at));
    }
}
