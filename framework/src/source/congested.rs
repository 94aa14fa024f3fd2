//! The queues and mailboxes that plain messages have congested.
//!
//! A congestion ends when its target has drained. It also ends when the target is stuck, since its senders may have
//! other work, or be what it waits for, and when a mailbox is kept full by others than those who are paused. That target
//! then causes no other until it has drained.

use crate::base::deadline::{DeadlineKind, Deadlines};
use crate::base::lock::lock;
use crate::base::table::Key;
use crate::driver::SharedDriver;
use crate::mailbox::congestion::Congestion;
use crate::mailbox::pause::Pause;
use crate::mailbox::shared::MailboxShared;
use crate::stream::{DEFAULT_FLUSH_TIMEOUT, Drained, STALL_TIME, Streams};
use std::collections::BTreeMap;
use std::mem;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

/// It is woken, on any thread, when the target has drained.
struct Ending {
    pause: Mutex<Option<Pause>>,
    has_drained: AtomicBool,
}

impl Ending {
    fn end(&self) {
        let pause = lock(&self.pause).take();
        drop(pause);
    }
}

impl Wake for Ending {
    fn wake(self: Arc<Self>) {
        self.has_drained.store(true, Relaxed);
        self.end();
    }
}

enum Target {
    Stream {
        stream: Key,
        /// Where its reader answers. If those were paused, it might stop reading.
        answers: Vec<Key>,
        _flushed: Drained,
    },
    Mailbox {
        mailbox: Arc<MailboxShared>,
        /// How many messages it had been sent and had taken, at the last check.
        counts: Option<(u64, u64)>,
    },
}

struct Entry {
    target: Target,
    congestion: Congestion,
    ending: Arc<Ending>,
    /// Its bytes or messages, at the last check.
    level: usize,
    fell_at: Instant,
    patience: Duration,
}

impl Entry {
    fn has_drained(&self) -> bool {
        self.ending.has_drained.load(Relaxed)
    }

    fn is_active(&self) -> bool {
        self.congestion.obstacle.is_in_the_way()
    }

    fn check(&mut self, streams: &mut Streams, now: Instant) {
        let (level, is_refilled) = match &mut self.target {
            Target::Stream { stream, .. } => (streams.queued(*stream), false),
            Target::Mailbox { mailbox, counts } => {
                let (sent, taken) = (mailbox.sent_in_all(), mailbox.taken_in_all());
                let news = counts.replace((sent, taken)).map(|before| (sent - before.0, taken - before.1));
                (mailbox.depth() as usize, news.is_some_and(|(sent, taken)| taken > 0 && 2 * sent > taken))
            }
        };
        if mem::replace(&mut self.level, level) > level {
            self.fell_at = now;
        }
        if is_refilled || now - self.fell_at >= self.patience {
            self.ending.end();
            if let Target::Stream { stream, .. } = self.target {
                streams.with(stream, |conn| conn.restore_limit());
            }
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.ending.end();
    }
}

pub(crate) struct Congested {
    driver: SharedDriver,
    deadlines: Deadlines,
    /// By stream or handler.
    entries: BTreeMap<Key, Entry>,
}

impl Congested {
    pub fn new(driver: SharedDriver, deadlines: Deadlines) -> Self {
        Self { driver, deadlines, entries: BTreeMap::new() }
    }

    /// The congestion of a queue that `Writer::congested` has named.
    pub fn of_stream(&mut self, stream: Key, streams: &mut Streams) -> Option<Congestion> {
        if self.has_none(stream) {
            let (mut flushed, answers, patience) = streams.with(stream, |conn| conn.begin_congestion())??;
            let (congestion, ending) = begin();
            let waker = Waker::from(ending.clone());
            if Pin::new(&mut flushed).poll(&mut Context::from_waker(&waker)).is_ready() {
                return None;
            }
            self.insert(stream, Target::Stream { stream, answers, _flushed: flushed }, congestion, ending, patience);
        }
        let congestion = self.get(stream)?;
        // It spreads by one mailbox for each batch of messages that passes, and all those batches end up here.
        streams.with(stream, |conn| conn.raise_limit(1 + 2 * congestion.reach().max(1)));
        Some(congestion)
    }

    /// The congestion of a mailbox that `is_overloaded`.
    pub fn of_mailbox(&mut self, mailbox: &Arc<MailboxShared>) -> Option<Congestion> {
        let handler = mailbox.id.0;
        if self.has_none(handler) {
            let (congestion, ending) = begin();
            mailbox.wake_when_low(ending.clone().into());
            let target = Target::Mailbox { mailbox: mailbox.clone(), counts: None };
            self.insert(handler, target, congestion, ending, DEFAULT_FLUSH_TIMEOUT);
        }
        self.get(handler)
    }

    /// Whether the reader of a congested queue answers on this stream.
    pub fn is_answered_on(&self, stream: Key) -> bool {
        let answers_there =
            |entry: &Entry| matches!(&entry.target, Target::Stream { answers, .. } if answers.contains(&stream));
        self.entries.values().any(|entry| answers_there(entry) && entry.is_active())
    }

    fn has_none(&self, key: Key) -> bool {
        self.entries.get(&key).is_none_or(Entry::has_drained)
    }

    fn get(&self, key: Key) -> Option<Congestion> {
        self.entries.get(&key).filter(|entry| entry.is_active()).map(|entry| entry.congestion.clone())
    }

    fn insert(&mut self, key: Key, target: Target, congestion: Congestion, ending: Arc<Ending>, patience: Duration) {
        let now = self.driver.now();
        self.entries.insert(key, Entry { target, congestion, ending, level: 0, fell_at: now, patience });
        self.deadlines.set_no_later_than(DeadlineKind::Congested, now + STALL_TIME);
    }

    pub fn on_deadline(&mut self, streams: &mut Streams) {
        self.deadlines.remove(DeadlineKind::Congested, 0);
        let now = self.driver.now();
        self.entries.retain(|_, entry| !entry.has_drained());
        for entry in self.entries.values_mut() {
            if entry.patience < Duration::MAX && entry.is_active() {
                entry.check(streams, now);
                self.deadlines.set_no_later_than(DeadlineKind::Congested, now + STALL_TIME);
            }
        }
    }
}

fn begin() -> (Congestion, Arc<Ending>) {
    let (congestion, pause) = Congestion::begin();
    (congestion, Arc::new(Ending { pause: Mutex::new(Some(pause)), has_drained: AtomicBool::new(false) }))
}
