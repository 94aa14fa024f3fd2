//! Child processes: who owns each, and when its exit may be told.

mod options;

pub use options::ProcessOptions;

use crate::base::deadline::{DeadlineKind, Deadlines};
use crate::base::error::{Error, Result};
use crate::base::id::{ProcessId, StreamId};
use crate::base::table::{Index, Key, Table};
use crate::driver::{Child, ProcessGroup, SharedDriver, Signal};
use crate::source::task::StreamClaim;
use crate::stream::Streams;
use crate::sync::remote::{Notice, Remote};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A pipe that stays open and silent for this long after the exit is held by a grandchild.
const SILENCE: Duration = Duration::from_millis(250);
/// So is one that brings more than this, which is twice what Linux lets a pipe hold.
const FLOOD: u64 = 2 * 1024 * 1024;
/// And one that still brings a little now and then after this long.
const TRICKLE: Duration = Duration::from_secs(2);

/// How often a group that has outlived its leader is checked for being empty, after which its number may be reused.
const GROUP_RECHECK: Duration = Duration::from_secs(1);

/// A child process that has been started. Dropping this does nothing to it.
#[derive(Debug, Clone, Copy)]
#[cfg_attr(feature = "record", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Process {
    /// The id used by [`on_exit`](crate::Handler::on_exit) and by the context's methods.
    pub id: ProcessId,
    /// The OS process id.
    pub pid: u32,
    /// Present if the command asked for [`Stdio::piped`](std::process::Stdio::piped). Close it to send EOF. If it
    /// is still open at `on_exit`, it is closed then. No flush timeout applies while the process runs, unless it is
    /// detached.
    pub stdin: Option<StreamId>,
    /// Present if the command asked for a pipe.
    pub stdout: Option<StreamId>,
    /// Present if the command asked for a pipe.
    pub stderr: Option<StreamId>,
    /// The stream for the process's [terminal](ProcessOptions::terminal), if it has one. The process receives writes as
    /// typed input.
    pub terminal: Option<StreamId>,
}

/// How far the output of a process that has exited has been read.
struct Drain {
    exited: Instant,
    at_exit: u64,
    /// When it was last seen to move, and to where.
    since: Instant,
    received: u64,
}

struct Running {
    child: Child,
    is_detached: bool,
    /// Output that nobody takes then delays the exit no more than a grandchild's silence does.
    is_killed: bool,
    stdin: Option<StreamId>,
    outputs: Vec<(Key, Option<Drain>)>,
    /// On the stream whose request has started it.
    claim: Option<StreamClaim>,
    /// How much output it had given at the last `report_to`.
    reported: u64,
}

impl Running {
    /// When to look again, unless its output is done.
    fn drain(&mut self, streams: &mut Streams, now: Instant, trickle: Duration) -> Option<Instant> {
        self.outputs.retain_mut(|(stream, drain)| {
            let Some(received) = streams.get(*stream).map(|stream| stream.kind().bytes_received()) else {
                return false;
            };
            let drain = drain.get_or_insert(Drain { exited: now, at_exit: received, since: now, received });
            let is_silent = !self.is_killed && now >= drain.since + SILENCE;
            let is_waiting = is_silent
                && streams.with(*stream, |conn| conn.has_input_waiting() || conn.awaits_ending_tasks()) == Some(true);
            if received != drain.received && now - drain.exited < trickle || is_waiting {
                drain.since = now;
                drain.received = received;
            }
            now < drain.since + SILENCE && received - drain.at_exit <= FLOOD
        });
        self.outputs.iter().filter_map(|(_, drain)| Some(drain.as_ref()?.since + SILENCE)).min()
    }
}

/// The group of a process that has had its `on_exit`.
struct Orphans {
    group: Box<dyn ProcessGroup>,
    is_detached: bool,
}

impl Orphans {
    fn abandon(self) {
        if !self.is_detached
            && self.group.has_members()
            && let Err(error) = self.group.signal(None)
            && error.kind() != io::ErrorKind::NotFound
        {
            log::warn!("cannot kill what is left of a process group: {error}");
        }
    }
}

pub(crate) struct Exit {
    pub owner: Index,
    pub process: ProcessId,
    pub status: Result<ExitStatus, Error>,
    pub claim: Option<StreamClaim>,
}

pub(crate) struct Processes {
    driver: SharedDriver,
    remote: Arc<Remote>,
    table: Table<Running>,
    /// Those with claims, by the indices of their streams and their own.
    by_stream: BTreeMap<(Index, Index), Key>,
    /// Those that have exited, and may have no output left.
    due: VecDeque<Key>,
    /// Those that had some when last looked at.
    draining: Vec<Key>,
    /// By their owners, and the keys that their leaders had.
    orphans: BTreeMap<Index, BTreeMap<Key, Orphans>>,
    deadlines: Deadlines,
}

impl Processes {
    pub fn new(driver: SharedDriver, remote: Arc<Remote>, deadlines: Deadlines) -> Self {
        Self {
            driver,
            remote,
            table: Table::new(),
            by_stream: BTreeMap::new(),
            due: VecDeque::new(),
            draining: Vec::new(),
            orphans: BTreeMap::new(),
            deadlines,
        }
    }

    pub fn spawn(
        &mut self,
        owner: Index,
        command: &mut Command,
        options: &ProcessOptions,
        streams: &mut Streams,
    ) -> Result<Process, Error> {
        let on_exit = self.remote.waker(Notice::Exited, self.table.next_key());
        let mut child = self.driver.spawn(command, options.launch(), on_exit).map_err(|error| {
            let place = command.get_current_dir().map_or(String::new(), |folder| format!(" in {folder:?}"));
            Error::io(format_args!("cannot run {:?}{place}", command.get_program()), error)
        })?;
        let pid = child.pid;
        let pipes = std::mem::take(&mut child.pipes);
        let key = self.table.insert(
            Some(owner),
            Running {
                child,
                is_detached: false,
                is_killed: false,
                stdin: None,
                outputs: Vec::new(),
                claim: None,
                reported: 0,
            },
        );
        let opened = pipes.map(|pipe| pipe.map(|pipe| streams.open_pipe(owner, pipe, true).map(StreamId)).transpose());
        let [Ok(stdin), Ok(stdout), Ok(stderr), Ok(terminal)] = opened else {
            for stream in opened.iter().flatten().flatten() {
                streams.abandon(stream.0);
            }
            self.abandon(key);
            return Err(opened.into_iter().find_map(Result::err).expect("one of them failed"));
        };
        if let Some(running) = self.table.get_mut(key) {
            let outputs = options.outputs.iter().chain(&stdout).chain(&stderr).chain(&terminal);
            running.outputs = outputs.map(|stream| (stream.0, None)).collect();
            running.is_detached = options.is_detached;
            running.stdin = stdin;
            for input in stdin.iter().chain(&terminal).filter(|_| !self.driver.has_old_turns()) {
                let outputs = running.outputs.iter().map(|&(output, _)| output).collect();
                streams
                    .with(input.0, |conn| conn.lead_to_child(outputs, Some(*input) == stdin && !options.is_detached));
            }
        }
        Ok(Process { id: ProcessId(key), pid, stdin, stdout, stderr, terminal })
    }

    pub fn set_claim(&mut self, process: ProcessId, claim: StreamClaim) {
        if let Some(running) = self.table.get_mut(process.0) {
            self.by_stream.insert((claim.stream.index(), process.0.index()), process.0);
            running.claim = Some(claim);
        }
    }

    fn take_claim(&mut self, key: Key) -> Option<StreamClaim> {
        let claim = self.table.get_mut(key)?.claim.take()?;
        self.by_stream.remove(&(claim.stream.index(), key.index()));
        Some(claim)
    }

    /// Comes before a deadline of the stream at that index, which would otherwise take its processes for stuck.
    pub fn report_to(&mut self, stream: Index, streams: &mut Streams) {
        for (_, &key) in self.by_stream.range((stream, 0)..=(stream, Index::MAX)) {
            let Some(Running { outputs, claim: Some(claim), reported, .. }) = self.table.get_mut(key) else { continue };
            let outputs = || outputs.iter().filter_map(|&(output, _)| streams.get(output));
            let is_held = outputs().any(|output| output.has_backpressure());
            let received = outputs().map(|output| output.kind().bytes_received()).sum();
            if std::mem::replace(reported, received) != received || is_held {
                streams.with(claim.stream, |conn| conn.note_busy_task(is_held));
            }
        }
    }

    /// `None` kills it.
    pub fn signal(&mut self, key: Key, signal: Option<Signal>) -> Result<(), Error> {
        let Some(Running { child, is_killed, .. }) = self.table.get_mut(key) else {
            return self.signal_orphans(key, signal);
        };
        *is_killed |= signal.is_none();
        child.control.signal(signal).map_err(|error| match signal {
            Some(signal) => Error::io(format_args!("cannot send {signal} to pid {}", child.pid), error),
            None => Error::io(format_args!("cannot kill pid {}", child.pid), error),
        })
    }

    fn signal_orphans(&self, key: Key, signal: Option<Signal>) -> Result<(), Error> {
        let orphans =
            self.orphans.values().find_map(|groups| groups.get(&key)).filter(|orphans| orphans.group.has_members());
        let signalled = orphans.ok_or_else(|| Error::gone(ProcessId(key)))?.group.signal(signal);
        signalled.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::gone(ProcessId(key)),
            _ => Error::io(format_args!("cannot reach the group of {}", ProcessId(key)), error),
        })
    }

    pub fn recheck_groups(&mut self) {
        self.deadlines.remove(DeadlineKind::GroupRecheck, 0);
        self.orphans.retain(|_, groups| {
            groups.retain(|_, orphans| orphans.group.has_members());
            !groups.is_empty()
        });
        self.schedule_group_recheck();
    }

    fn schedule_group_recheck(&self) {
        if !self.orphans.is_empty() {
            self.deadlines.set_no_later_than(DeadlineKind::GroupRecheck, self.driver.now() + GROUP_RECHECK);
        }
    }

    fn abandon(&mut self, key: Key) {
        if self.table.get(key).is_some_and(|running| !running.is_detached)
            && let Err(error) = self.signal(key, None)
        {
            log::warn!("{error}");
        }
        self.table.remove(key);
    }

    pub fn fit_owners(&mut self, extent: usize) {
        self.table.fit_owners(extent);
    }

    pub fn describe(&self, owner: Index) -> impl Iterator<Item = String> {
        let running = self.table.entries_of(Some(owner));
        running.map(|(key, running)| format!("{}, with the system's id {}", ProcessId(key), running.child.pid))
    }

    /// Abandons one of the owner's processes. False if it has none.
    pub fn abandon_one_of(&mut self, owner: Index, streams: &mut Streams) -> bool {
        if let Some((_, orphans)) = self.orphans.get_mut(&owner).and_then(BTreeMap::pop_first) {
            orphans.abandon();
            return true;
        }
        let Some(key) = self.table.first_of(Some(owner)) else { return false };
        if let Some(stdin) = self.table.get(key).and_then(|running| running.stdin.filter(|_| !running.is_detached)) {
            streams.with(stdin.0, |conn| conn.outlive_child());
        }
        if let Some(claim) = self.take_claim(key) {
            claim.release(streams);
        }
        self.abandon(key);
        true
    }

    pub fn on_exited(&mut self, key: Key) {
        self.due.push_back(key);
    }

    /// A pipe has ended, or the deadline has come.
    #[inline]
    pub fn recheck(&mut self) {
        if !self.draining.is_empty() {
            self.deadlines.remove(DeadlineKind::ProcessRecheck, 0);
            self.due.extend(self.draining.drain(..));
        }
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.due.len()
    }

    /// Looks at the next of those that are waiting.
    pub fn next_exit(&mut self, streams: &mut Streams) -> Option<Exit> {
        let key = self.due.pop_front()?;
        let trickle = if self.driver.has_old_turns() { Duration::MAX } else { TRICKLE };
        if let Some(later) = self.table.get_mut(key)?.drain(streams, self.driver.now(), trickle) {
            self.deadlines.set_no_later_than(DeadlineKind::ProcessRecheck, later);
            self.draining.push(key);
            return None;
        }
        let owner = self.table.owner(key)?;
        let claim = self.take_claim(key);
        let Running { child, stdin, is_detached, .. } = self.table.remove(key)?;
        if let Some(stdin) = stdin {
            if !is_detached {
                streams.with(stdin.0, |conn| conn.outlive_child());
            }
            streams.command(stdin.0, |conn| conn.close());
        }
        let pid = child.pid;
        let (status, group) = child.control.reap();
        if let Some(group) = group {
            self.orphans.entry(owner).or_default().insert(key, Orphans { group, is_detached });
            self.schedule_group_recheck();
        }
        let status = status.map_err(|error| Error::io(format_args!("cannot learn how pid {pid} ended"), error));
        Some(Exit { owner, process: ProcessId(key), status, claim })
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        for key in self.table.keys() {
            self.abandon(key);
        }
        for orphans in std::mem::take(&mut self.orphans).into_values().flat_map(BTreeMap::into_values) {
            orphans.abandon();
        }
    }
}
