//! What the loops of a group hold, as text and as JSON.

use super::worst::{self, KINDS, MOST_LISTED, Offender};
use super::{Stats, tree};
use crate::base::json::quoted;
use crate::runtime::state::State;
use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};
use std::time::Duration;
use std::time::Instant;

/// One loop's part.
#[derive(Debug, Clone)]
pub(crate) struct Part {
    summary: String,
    stats: Stats,
    worst: [Vec<Offender>; 3],
    tree: String,
    /// When the loop began to make it.
    time: Instant,
}

impl Part {
    pub fn of(state: &State) -> Self {
        let time = state.driver.now();
        let tree = fmt::from_fn(|f| tree::write(state, f)).to_string();
        Self { summary: tree::summary(state), stats: state.stats(), worst: worst::find(state), tree, time }
    }
}

impl Display for Part {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.summary)?;
        write_worst(|kind| self.worst[kind].iter().map(|offender| (None, offender)).collect(), f)?;
        f.write_str(&self.tree)
    }
}

/// Each with its loop, if there may be several.
type Ranking<'a> = Vec<(Option<usize>, &'a Offender)>;

fn write_worst<'a>(ranking: impl Fn(usize) -> Ranking<'a>, f: &mut Formatter<'_>) -> fmt::Result {
    for (kind, (name, unit)) in KINDS.iter().enumerate() {
        for (place, (index, Offender { amount, handler, details })) in ranking(kind).into_iter().enumerate() {
            if place == 0 {
                writeln!(f, "the {name} that hold the most")?;
            }
            let prefix = index.map(|index| format!("loop {index}, ")).unwrap_or_default();
            writeln!(f, "  {amount} {unit}: {prefix}{handler}, {details}")?;
        }
    }
    Ok(())
}

/// What all loops of a group hold. Made by [`Context::dump_group`](crate::Context::dump_group).
///
/// It displays as text: the 10 streams, mailboxes and handlers that hold the most, and then each loop's handlers with
/// what they own. It shows clients' addresses.
#[derive(Debug, Clone)]
pub struct Dump {
    pub(crate) asked_at: Instant,
    /// An error says why a loop has no part.
    pub(crate) loops: Vec<Result<Part, String>>,
}

fn array(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", items.collect::<Vec<_>>().join(","))
}

impl Dump {
    fn ranking(&self, kind: usize) -> Ranking<'_> {
        let parts = self.loops.iter().enumerate().filter_map(|(index, part)| Some((index, part.as_ref().ok()?)));
        let offenders =
            parts.flat_map(|(index, part)| part.worst[kind].iter().map(move |offender| (Some(index), offender)));
        let mut ranking: Vec<_> = offenders.collect();
        ranking.sort_by_key(|(_, offender)| Reverse(offender.amount));
        ranking.truncate(MOST_LISTED);
        ranking
    }

    /// Returns it as a JSON object with four arrays.
    ///
    /// - `streams`, `mailboxes` and `handlers` have the worst first, each with `loop`, `handler`, `details`, and `bytes`
    ///   or `messages`.
    /// - `loops` has each loop's `problem` if it is stuck or silent. Otherwise it has `summary`, `tree`, `lag_seconds`,
    ///   and from its [`Stats`] `turns`, `busy_seconds`, `idle_seconds`, `buffered_bytes`, `streams` and `messages`.
    pub fn to_json(&self) -> String {
        let mut json = String::from("{");
        for (kind, (name, unit)) in KINDS.iter().enumerate() {
            let entries = self.ranking(kind).into_iter().map(|(index, Offender { amount, handler, details })| {
                let index = index.unwrap_or(0);
                format!(
                    r#"{{"loop":{index},"{unit}":{amount},"handler":{},"details":{}}}"#,
                    quoted(handler),
                    quoted(details)
                )
            });
            json += &format!(r#""{name}":{},"#, array(entries));
        }
        let loops = self.loops.iter().map(|part| match part {
            Ok(part) => self.loop_json(part),
            Err(problem) => format!(r#"{{"problem":{}}}"#, quoted(problem)),
        });
        json + &format!(r#""loops":{}}}"#, array(loops))
    }

    fn loop_json(&self, Part { summary, stats, tree, time, .. }: &Part) -> String {
        let Stats { turns, bytes_buffered, streams, messages, .. } = stats;
        let times = [time.saturating_duration_since(self.asked_at), stats.busy, stats.idle];
        let [lag, busy, idle] = times.each_ref().map(Duration::as_secs_f64);
        let times = format!(r#""lag_seconds":{lag},"busy_seconds":{busy},"idle_seconds":{idle}"#);
        let counts =
            format!(r#""turns":{turns},"buffered_bytes":{bytes_buffered},"streams":{streams},"messages":{messages}"#);
        format!(r#"{{"summary":{},{times},{counts},"tree":{}}}"#, quoted(summary), quoted(tree))
    }
}

impl Display for Dump {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_worst(|kind| self.ranking(kind), f)?;
        self.loops.iter().enumerate().try_for_each(|(index, part)| match part {
            Ok(Part { summary, tree, .. }) => write!(f, "loop {index}: {summary}\n{tree}"),
            Err(problem) => writeln!(f, "loop {index}: {problem}"),
        })
    }
}
