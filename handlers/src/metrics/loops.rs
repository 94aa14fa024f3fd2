//! The series that have a loop's index as their label.

use super::series::{options, register};
use maypole::Stats;
use prometheus::{CounterVec, GaugeVec, Registry};
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Default)]
pub(super) struct Reading {
    pub stats: Stats,
    pub lag: Duration,
    pub is_stuck: bool,
}

/// A name after `maypole_`, what it is, and its value. A name that ends in `_total` is a counter's.
type Column = (&'static str, &'static str, fn(&Reading) -> f64);

const COLUMNS: [Column; 7] = [
    ("loop_stuck", "Whether the loop has been in one turn for 5 s.", |reading| u8::from(reading.is_stuck).into()),
    ("loop_lag_seconds", "The worst lag of the loop's timer in about 5 s.", |reading| reading.lag.as_secs_f64()),
    ("loop_streams", "The loop's streams.", |reading| reading.stats.streams as f64),
    ("loop_buffered_bytes", "Memory that the loop's streams hold.", |reading| reading.stats.bytes_buffered as f64),
    ("loop_waiting_messages", "Messages in the loop's mailboxes.", |reading| reading.stats.messages as f64),
    ("loop_turns_total", "Times that the loop looked for events.", |reading| reading.stats.turns as f64),
    ("loop_busy_seconds_total", "The loop's busy time, if it measures that.", |reading| {
        reading.stats.busy.as_secs_f64()
    }),
];

pub(super) fn add_to(registry: &Registry, readings: &BTreeMap<usize, Reading>) {
    for (name, help, value) in COLUMNS {
        let values = readings.iter().map(|(index, reading)| ([index.to_string()], value(reading)));
        if name.ends_with("_total") {
            let counters = register(registry, CounterVec::new(options(name, help), &["loop"]));
            values.for_each(|(label, value)| counters.with_label_values(&label).inc_by(value));
        } else {
            let gauges = register(registry, GaugeVec::new(options(name, help), &["loop"]));
            values.for_each(|(label, value)| gauges.with_label_values(&label).set(value));
        }
    }
}
