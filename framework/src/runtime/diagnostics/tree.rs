//! The family of handlers, and what each owns, as text for a person.

use crate::base::id::{HandlerId, StreamId, WatchId};
use crate::base::table::{Index, Key, Owner};
use crate::runtime::actors::Stage;
use crate::runtime::state::{Shutdown, State};
use std::fmt::{self, Formatter};

/// Of one kind under one owner.
const MOST_SHOWN: usize = 20;
const MOST_HANDLERS: usize = 1000;
const DEEPEST_INDENT: usize = 20;

pub(super) fn write(state: &State, f: &mut Formatter<'_>) -> fmt::Result {
    let actors = state.actors.table();
    // Not by recursion, since a chain of children may be long.
    let mut levels = vec![(actors.keys_of(None), 0)];
    for _ in 0..MOST_HANDLERS {
        let next = loop {
            let Some((siblings, shown)) = levels.last_mut() else { break None };
            // Those that keep the loop alive are what the reader is looking for.
            let is_listed = |key: &Key| *shown < MOST_SHOWN || actors.get(*key).is_some_and(|a| a.keeps_loop_alive);
            let mut skipped = 0;
            let found = siblings.find(|key| is_listed(key) || (skipped += 1, false).1);
            *shown += 1;
            if skipped > 0 {
                writeln!(f, "{}and {skipped} more handlers", indent(levels.len() - 1))?;
            }
            match found {
                None => levels.pop(),
                Some(_) => break found,
            };
        };
        let Some(key) = next else { break };
        write_handler(state, key, levels.len() - 1, f)?;
        levels.push((actors.keys_of(Some(key.index())), 0));
    }
    if !levels.is_empty() && actors.len() > MOST_HANDLERS {
        writeln!(f, "the list ends at {MOST_HANDLERS} handlers, of {}", actors.len())?;
    }
    if state.streams.first_of(None).is_some() {
        writeln!(f, "streams that the loop is finishing alone")?;
        write_list(1, "streams", streams(state, None), f)?;
    }
    Ok(())
}

pub(super) fn summary(state: &State) -> String {
    let counts = [
        (state.actors.foreground(), "top-level handlers that have not stopped"),
        (state.streams.entries_of(None).count(), "streams that are still closing"),
        (state.jobs.detached(), "jobs and file writes of handlers that have stopped"),
        (state.peers_running, "other loops of its group"),
    ];
    let reasons = counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{what} ({count})"));
    let reasons = reasons.collect::<Vec<_>>().join(", and ");
    let status = match state.shutdown {
        _ if reasons.is_empty() => return "nothing keeps the loop running".into(),
        Shutdown::No => "is running".into(),
        Shutdown::Graceful { deadline: None } => "is shutting down".into(),
        Shutdown::Graceful { deadline: Some(deadline) } => {
            format!(
                "is shutting down, with {:.1?} of grace left,",
                deadline.saturating_duration_since(state.driver.now())
            )
        }
    };
    format!("the loop {status} and waits for {reasons}")
}

fn indent(depth: usize) -> String {
    "  ".repeat(depth.min(DEEPEST_INDENT))
}

fn write_handler(state: &State, key: Key, depth: usize, f: &mut Formatter<'_>) -> fmt::Result {
    let Some(actor) = state.actors.table().get(key) else { return Ok(()) };
    write!(f, "{}{} {}", indent(depth), HandlerId(key), actor.name)?;
    match actor.stage {
        Stage::Running => {}
        Stage::AwaitingRestart => write!(f, ", waiting for its restart")?,
        _ => write!(f, ", stopping")?,
    }
    match (actor.keeps_loop_alive, depth) {
        (true, _) => write!(f, ", keeps the loop running")?,
        (false, 0) => write!(f, ", in the background")?,
        _ => {}
    }
    match actor.mailbox.depth() {
        0 => writeln!(f)?,
        depth => writeln!(f, ", messages waiting: {depth}")?,
    }
    let (owner, depth): (Index, _) = (key.index(), depth + 1);
    write_list(depth, "listeners", state.listeners.describe(owner), f)?;
    write_list(depth, "streams", streams(state, Some(owner)), f)?;
    write_list(depth, "timers", state.timers.describe(owner, state.driver.now()), f)?;
    write_list(depth, "tasks", state.tasks.describe(owner), f)?;
    write_list(depth, "processes", state.processes.describe(owner), f)?;
    write_list(depth, "watches", state.watches.keys_of(owner).map(WatchId), f)?;
    write_list(depth, "signals", state.signals.watched_by(key), f)
}

/// Those that hold the most come first.
fn streams(state: &State, owner: Owner) -> impl Iterator<Item: fmt::Display> {
    let mut streams: Vec<_> = state.streams.entries_of(owner).collect();
    streams.sort_by_key(|(_, stream)| std::cmp::Reverse(stream.queued() + stream.input_held()));
    streams.into_iter().map(|(key, stream)| fmt::from_fn(move |f| write!(f, "{}, {stream}", StreamId(key))))
}

fn write_list(
    depth: usize,
    kind: &str,
    mut items: impl Iterator<Item: fmt::Display>,
    f: &mut Formatter<'_>,
) -> fmt::Result {
    items.by_ref().take(MOST_SHOWN).try_for_each(|item| writeln!(f, "{}{item}", indent(depth)))?;
    match items.count() {
        0 => Ok(()),
        rest => writeln!(f, "{}and {rest} more {kind}", indent(depth)),
    }
}
