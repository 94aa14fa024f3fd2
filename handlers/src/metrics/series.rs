//! What is reported, and how it comes from a loop's `Stats`.

use super::loops;
use maypole::{MemoryBudget, Stats};
use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};
use std::collections::BTreeMap;

/// A name after `maypole_`, what it is, and its value for one loop.
type Reading = (&'static str, &'static str, fn(&Stats) -> u64);

const COUNTERS: [Reading; 6] = [
    ("read_bytes_total", "Bytes taken from the OS.", |stats| stats.bytes_read),
    ("written_bytes_total", "Bytes given to the OS.", |stats| stats.bytes_written),
    ("accepts_total", "Connections that were accepted.", |stats| stats.accepts),
    ("pauses_total", "Times that a loop began to hold a stream back.", |stats| stats.pauses),
    ("restarts_total", "Restarts of supervised handlers.", |stats| stats.restarts),
    ("turns_total", "Times that a loop looked for events.", |stats| stats.turns),
];

const GAUGES: [Reading; 6] = [
    ("streams", "Streams, closing ones included.", |stats| stats.streams as u64),
    ("handlers", "Handlers.", |stats| stats.handlers as u64),
    ("queued_bytes", "Output that peers have not taken yet.", |stats| stats.bytes_queued as u64),
    ("buffered_bytes", "Memory that streams hold for input and output.", |stats| stats.bytes_buffered as u64),
    ("waiting_messages", "Messages in all mailboxes.", |stats| stats.messages as u64),
    ("recordings_stopped", "Loops whose recording has stopped.", |stats| stats.has_recording_stopped.into()),
];

const LAG_BUCKETS: [f64; 9] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0];

pub(super) struct Series {
    registry: Registry,
    counters: [IntCounter; COUNTERS.len()],
    gauges: [IntGauge; GAUGES.len()],
    closes: IntCounterVec,
    pub lag: Histogram,
}

pub(super) fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("maypole")
}

pub(super) fn register<C: Collector + Clone + 'static>(registry: &Registry, made: prometheus::Result<C>) -> C {
    let registered = made.and_then(|series| registry.register(Box::new(series.clone())).map(|()| series));
    registered.expect("the names are fixed, valid and distinct")
}

impl Default for Series {
    fn default() -> Self {
        let registry = Registry::new();
        let closes = IntCounterVec::new(options("closes_total", "Streams that have ended."), &["reason"]);
        let lag = options("turn_lag_seconds", "How late a loop served a timer that is due ten times a second.");
        Self {
            counters: COUNTERS.map(|(name, help, _)| register(&registry, IntCounter::with_opts(options(name, help)))),
            gauges: GAUGES.map(|(name, help, _)| register(&registry, IntGauge::with_opts(options(name, help)))),
            closes: register(&registry, closes),
            lag: register(&registry, Histogram::with_opts(HistogramOpts::from(lag).buckets(LAG_BUCKETS.into()))),
            registry,
        }
    }
}

impl Series {
    /// Adds what has happened on one loop between two readings.
    pub fn count(&self, before: &Stats, now: &Stats) {
        for (counter, (.., read)) in self.counters.iter().zip(COUNTERS) {
            counter.inc_by(read(now) - read(before));
        }
        for ((reason, count), (_, earlier)) in now.closes.iter().zip(before.closes.iter()) {
            self.closes.with_label_values(&[reason]).inc_by(count - earlier);
        }
    }

    /// Replaces one loop's part of the gauges.
    pub fn gauge(&self, before: &Stats, now: &Stats) {
        for (gauge, (.., read)) in self.gauges.iter().zip(GAUGES) {
            gauge.add(read(now).cast_signed() - read(before).cast_signed());
        }
    }

    pub fn text(&self, budget: Option<&MemoryBudget>, readings: &BTreeMap<usize, loops::Reading>) -> String {
        let mut families = self.registry.gather();
        let registry = Registry::new();
        loops::add_to(&registry, readings);
        if let Some(budget) = budget {
            let sizes = [
                ("memory_used_bytes", "What counts in the memory budget.", budget.used()),
                ("memory_limit_bytes", "The size of the memory budget.", budget.limit()),
            ];
            for (name, help, bytes) in sizes {
                register(&registry, IntGauge::with_opts(options(name, help))).set(bytes.try_into().unwrap_or(i64::MAX));
            }
        }
        families.extend(registry.gather());
        TextEncoder::new().encode_to_string(&families).expect("each family has a name and a series")
    }
}
