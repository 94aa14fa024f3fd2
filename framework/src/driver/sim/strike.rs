//! One fault that strikes at a time, as a test names it and as a simulation keeps it.

use std::fmt;
use std::time::Duration;

/// A fault for [`Sim::inject`](crate::sim::Sim::inject) or a [script](crate::sim::Sim::script), with the hosts that it
/// strikes. Each lasts for the time that it is given.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault<'a> {
    /// One of the host's connections is reset. They count from the oldest, round and round.
    Reset(&'a str, u32),
    /// The host can open no socket.
    NoDescriptors(&'a str),
    /// No packet passes between the two groups.
    Split(&'a [&'a str], &'a [&'a str]),
    /// No packet passes from the first group to the second.
    OneWay(&'a [&'a str], &'a [&'a str]),
    /// The hosts [crash](crate::sim::Sim::crash), and then boot. Their disks lose or tear what was not synced.
    PowerCut(&'a [&'a str]),
    /// The host's program is killed, and then starts again. Its sockets are closed, and its disk loses nothing.
    Kill(&'a str),
    /// The host's program does not run, as in a long garbage collection. Its clocks and its sockets go on. A restart
    /// ends it.
    Pause(&'a str),
    /// None of the host's jobs ends, and so none of its file operations.
    SlowDisk(&'a str),
    /// The host's file operations fail, as with `EIO`.
    DiskErrors(&'a str),
    /// The host's files cannot grow.
    FullDisk(&'a str),
    /// The host's wall clock is ahead by this many milliseconds, or behind.
    ClockStep(&'a str, i64),
    /// The host's wall clock gains this many millionths, or loses them. What it has gained stays.
    ClockDrift(&'a str, i32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    Reset(u32),
    NoDescriptors,
    Split,
    OneWay,
    PowerCut,
    Kill,
    Pause,
    SlowDisk,
    DiskErrors,
    FullDisk,
    ClockStep(i64),
    ClockDrift(i32),
}

#[derive(Clone)]
pub(crate) struct Strike {
    /// Since the start.
    pub at: Duration,
    pub length: Duration,
    pub effect: Effect,
    pub hosts: Vec<String>,
    /// The second group.
    pub others: Vec<String>,
}

impl Strike {
    pub fn new(at: Duration, length: Duration, fault: Fault<'_>) -> Self {
        let (effect, hosts, others): (_, &[&str], &[&str]) = match &fault {
            Fault::Split(one, other) => (Effect::Split, one, other),
            Fault::OneWay(from, to) => (Effect::OneWay, from, to),
            Fault::PowerCut(hosts) => (Effect::PowerCut, hosts, &[]),
            Fault::Reset(host, which) => (Effect::Reset(*which), &[*host], &[]),
            Fault::NoDescriptors(host) => (Effect::NoDescriptors, &[*host], &[]),
            Fault::Kill(host) => (Effect::Kill, &[*host], &[]),
            Fault::Pause(host) => (Effect::Pause, &[*host], &[]),
            Fault::SlowDisk(host) => (Effect::SlowDisk, &[*host], &[]),
            Fault::DiskErrors(host) => (Effect::DiskErrors, &[*host], &[]),
            Fault::FullDisk(host) => (Effect::FullDisk, &[*host], &[]),
            Fault::ClockStep(host, millis) => (Effect::ClockStep(*millis), &[*host], &[]),
            Fault::ClockDrift(host, drift) => (Effect::ClockDrift(*drift), &[*host], &[]),
        };
        let owned = |names: &[&str]| names.iter().map(|&name| name.into()).collect();
        Self { at, length, effect, hosts: owned(hosts), others: owned(others) }
    }
}

/// As a line of a script.
impl fmt::Display for Strike {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { at, length, effect, hosts, others } = self;
        let length = if *length == Duration::MAX { "u64::MAX".into() } else { length.as_millis().to_string() };
        write!(f, "({}, {length}, Fault::", at.as_millis())?;
        let host = hosts.first().map_or("", String::as_str);
        match effect {
            Effect::Split | Effect::OneWay => write!(f, "{effect:?}(&{hosts:?}, &{others:?}))"),
            Effect::PowerCut => write!(f, "PowerCut(&{hosts:?}))"),
            Effect::Reset(which) => write!(f, "Reset({host:?}, {which}))"),
            Effect::ClockStep(millis) => write!(f, "ClockStep({host:?}, {millis}))"),
            Effect::ClockDrift(drift) => write!(f, "ClockDrift({host:?}, {drift}))"),
            _ => write!(f, "{effect:?}({host:?}))"),
        }
    }
}
