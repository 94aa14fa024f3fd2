//! Whether a source whose work does not end is only waiting its turn, in a queue that it shares with other sources.
//!
//! The loop cannot see such a queue, as at a database. But it sees that older work of paused sources is ending. There
//! is only so much of that, so a source whose work waits for its own input does not wait for ever.

use crate::base::deadline::Moment;
use std::time::Duration;

/// Work that ends sooner has been in no long queue. Two of these fit between two looks at a paused source.
const SLOW: Duration = Duration::from_millis(500);

/// It lasts for `SLOW`.
#[derive(Clone, Copy)]
struct Period {
    first_end: Moment,
    last_end: Moment,
    earliest_start: Moment,
}

/// The slow work of paused sources that has ended last. It may have been in several queues, of different lengths.
#[derive(Default)]
pub(crate) struct Served {
    latest: Option<Period>,
    previous: Option<Period>,
}

impl Served {
    pub fn note_end(&mut self, start: Moment, now: Moment) {
        if now.since(start) < SLOW {
            return;
        }
        match &mut self.latest {
            Some(period) if now.since(period.first_end) < SLOW => {
                period.last_end = now;
                period.earliest_start = period.earliest_start.min(start);
            }
            _ => self.previous = self.latest.replace(Period { first_end: now, last_end: now, earliest_start: start }),
        }
    }

    /// Whether work that had begun by `start` has ended after `since`.
    pub fn has_older(&self, start: Moment, since: Moment) -> bool {
        let mut periods = [self.latest, self.previous].into_iter().flatten();
        periods.any(|period| period.last_end > since && period.earliest_start <= start)
    }
}
