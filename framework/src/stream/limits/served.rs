//! Whether a stream whose tasks do not end is only waiting its turn, in a queue that it shares with other streams.
//!
//! The loop cannot see such a queue, as at a database. But it sees that older tasks of other paused streams are ending.
//! There are only so many of those, so a stream whose tasks wait for its own input does not wait for ever.

use crate::base::deadline::Moment;
use crate::base::table::Key;
use std::time::Duration;

/// Two of these fit in the time for which a stream is paused before its limit doubles.
const PERIOD: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
struct Period {
    start: Moment,
    /// The lowest number of a task that has ended in it, and that task's stream.
    oldest: (u64, Key),
}

/// The tasks of paused streams that have ended lately.
#[derive(Default)]
pub(crate) struct Served {
    latest: Option<Period>,
    previous: Option<Period>,
}

impl Served {
    pub fn note_end(&mut self, stream: Key, task: u64, now: Moment) {
        match &mut self.latest {
            Some(period) if now.since(period.start) < PERIOD => period.oldest = period.oldest.min((task, stream)),
            _ => self.previous = self.latest.replace(Period { start: now, oldest: (task, stream) }),
        }
    }

    /// Whether a task of another stream than `own`, and older than `task`, has ended after `since`.
    pub fn has_older(&self, own: Key, task: u64, since: Moment) -> bool {
        let periods = [self.latest, self.previous].into_iter().flatten().filter(|period| period.start > since);
        periods.map(|period| period.oldest).any(|(number, stream)| number < task && stream != own)
    }
}
