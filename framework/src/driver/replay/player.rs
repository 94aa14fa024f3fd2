//! Finds the entry that answers each call of a replayed loop.
//!
//! With the same build and program, that is always the next one. Otherwise a checked replay ends with the difference. An
//! unchecked one looks ahead to the end of the turn, and keeps the input that it passes for later.

use super::format::{Class, Entry};
use super::output::Callbacks;
use super::reader::Reader;
use super::{Op, ReplayOptions, Source};
use crate::base::error::{Error, ErrorKind};
use crate::base::text::escape_controls;
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::Display;
use std::mem;

/// The most that a replay keeps for handlers that have not taken it yet.
pub const MOST_KEPT: usize = 256 * 1024 * 1024;
pub const ENTRY_OVERHEAD: usize = 128;
/// About a century, which every `Instant` can be moved by.
pub const LATEST: u64 = 1 << 62;

pub struct Player {
    reader: Reader,
    next: Option<Entry>,
    is_at_end: bool,
    kept: BTreeMap<(Source, Op), VecDeque<Entry>>,
    kept_bytes: usize,
    /// Sources that the replay has closed, and the recording has not yet.
    closed: BTreeSet<Source>,
    /// The clock, from the start.
    pub nanos: u64,
    /// The recording's last reading, which an unchecked replay's clock can be ahead of.
    pub recorded_nanos: u64,
    pub callbacks: Callbacks,
    /// Of the sockets that are open.
    pub names: BTreeMap<Source, String>,
    pub options: ReplayOptions,
    /// The program has asked for no checks. Format 1 can turn them off later.
    pub is_test: bool,
    /// Once it has ended.
    pub outcome: Option<Result<(), Error>>,
}

impl Player {
    pub fn new(reader: Reader, options: ReplayOptions) -> Self {
        Self {
            reader,
            next: None,
            is_at_end: false,
            kept: BTreeMap::new(),
            kept_bytes: 0,
            closed: BTreeSet::new(),
            nanos: 0,
            recorded_nanos: 0,
            callbacks: Callbacks::default(),
            names: BTreeMap::new(),
            is_test: !options.checks_output,
            options,
            outcome: None,
        }
    }

    /// One that has ended. With it, a loop does no I/O and calls no handler.
    pub fn empty() -> Self {
        let reader = Reader::new(Box::new(std::io::Cursor::new(super::format::file_header())));
        Self { outcome: Some(Ok(())), ..Self::new(reader.expect("the header is ours"), ReplayOptions::new()) }
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.is_some()
    }

    /// Only the first outcome counts.
    pub fn end(&mut self, outcome: Result<(), Error>) {
        self.outcome.get_or_insert(outcome);
    }

    /// Ends a checked replay.
    #[cold]
    pub fn differ(&mut self, event: u64, difference: impl Display) {
        if self.options.checks_output {
            self.fail_at(event, difference);
        }
    }

    /// For a step that only one of the two runs takes. In format 1 that need not be the program's doing: that loop held
    /// input back, called `on_write` and closed streams at other moments.
    #[cold]
    fn differ_in_order(&mut self, event: u64, difference: impl Display) {
        if self.is_format_1() && self.options.checks_output {
            let place = self.callbacks.describe(event);
            log::warn!("output is not checked any further, since the order of format 1 differs {place}: {difference}");
            self.allow_for_format_1();
        }
        self.differ(event, difference);
    }

    fn fail_at(&mut self, event: u64, difference: impl Display) {
        let place = self.callbacks.describe(event);
        self.end(Err(Error::new(ErrorKind::ReplayDiffers, format_args!("it differs {place}: {difference}"))));
    }

    pub fn advance(&mut self, nanos: u64) {
        self.recorded_nanos = self.recorded_nanos.saturating_add(nanos).min(LATEST);
        self.nanos = self.nanos.max(self.recorded_nanos);
    }

    /// `None` at the end of the file, or of the replay.
    pub fn peek(&mut self) -> Option<&Entry> {
        while self.next.is_none() && !self.is_at_end && !self.has_ended() {
            match self.reader.next() {
                // These are for people.
                Ok(Some(Entry { op: Op::Called | Op::Panic, .. })) => continue,
                Ok(next) => self.next = next,
                Err(error) => self.end(Err(error)),
            }
            self.is_at_end = self.next.is_none();
        }
        self.next.as_ref().filter(|_| self.outcome.is_none())
    }

    pub fn pop(&mut self) -> Option<Entry> {
        self.peek()?;
        self.next.take()
    }

    pub fn decode<T: DeserializeOwned>(&mut self, value: &[u8]) -> Option<T> {
        postcard::from_bytes(value).inspect_err(|_| self.damage("an entry has a value of the wrong type")).ok()
    }

    pub fn damage(&mut self, problem: &str) {
        self.end(Err(self.reader.damage(problem)));
    }

    /// Fails the replay if the recorder has stopped here. What the run went on to do is not known.
    pub fn check_for_stop(&mut self) {
        if let Some(Entry { op: Op::Stopped, data, .. }) = self.peek() {
            let reason = escape_controls(String::from_utf8_lossy(data).into_owned());
            self.print_detail(format_args!("THE RECORDING ENDED EARLY: {reason}"));
            let problem = format_args!("the recording ended early, while the run went on: {reason}");
            self.end(Err(Error::new(ErrorKind::Truncated, problem)));
        }
    }

    /// Ends the replay if the recording has no more. A whole one has a last entry that says so.
    pub fn check_for_end(&mut self) {
        self.check_for_stop();
        if self.peek().is_none() && !self.has_ended() {
            log::warn!("the recording breaks off here: its program was killed, or the file was cut");
            self.print_detail(format_args!("THE RECORDING BREAKS OFF HERE"));
            self.end(Ok(()));
        }
    }

    pub fn is_format_1(&self) -> bool {
        self.reader.version == 1
    }

    /// The loop that wrote format 1 shut down without draining, and ended a failed reply cleanly.
    pub fn allow_for_format_1(&mut self) {
        if self.is_format_1() && mem::take(&mut self.options.checks_output) {
            self.print_detail(format_args!(
                "output is not checked from here, where a recording of format 1 ends otherwise"
            ));
        }
    }

    /// The program does something that cannot be replayed. That is an error unless the recorded one did it too.
    pub fn end_where_recording_does(&mut self, reason: &dyn Display) {
        let is_checked = mem::replace(&mut self.options.checks_output, false);
        self.end_turn();
        self.options.checks_output = is_checked;
        self.check_for_end();
        self.fail_at(self.callbacks.count, reason);
    }

    pub fn take(&mut self, op: Op, source: Source) -> Option<Entry> {
        if let Some(entry) = self.take_kept(op, source) {
            return Some(entry);
        }
        while let Some(next) = self.peek() {
            if (next.op, next.source) == (op, source) {
                return self.pop();
            }
            let (next, is_checked) = (next.op, self.options.checks_output);
            let may_skip = match next.class() {
                Class::Turn => false,
                _ if next == Op::Output => !is_checked,
                _ if op.class() == Class::Query => false,
                // The recorded program may not have watched it.
                Class::Query => op != Op::WatchSignal || next == Op::Clock,
                _ if next == Op::Control => true,
                Class::Input | Class::Action => !is_checked,
            };
            if !may_skip {
                break;
            }
            self.skip();
        }
        // The real run went on here, in a way that is not known.
        if self.options.checks_output {
            self.check_for_end();
        }
        None
    }

    /// The program has done `action`, where the recording has its next entry.
    #[cold]
    pub fn differ_from_next(&mut self, action: impl Display) {
        self.peek();
        let expected =
            self.next.as_ref().filter(|next| next.op.class() == Class::Action).map(|next| self.describe(next));
        let expected = expected.map_or("nothing".into(), |(_, text)| text);
        self.differ_in_order(self.callbacks.count, format_args!("expected {expected}, got {action}"));
    }

    /// So that a look at the next entry sees what follows.
    pub fn skip_output(&mut self) {
        while self.peek().is_some_and(|next| next.op == Op::Output) {
            self.pop();
        }
    }

    /// Goes past the rest of this turn.
    pub fn end_turn(&mut self) {
        while self.peek().is_some_and(|next| next.op.class() != Class::Turn) {
            self.skip();
        }
    }

    fn skip(&mut self) {
        let Some(entry) = self.pop() else { return };
        match entry.op {
            Op::Clock => {
                let nanos = self.decode(&entry.value).unwrap_or(0);
                self.advance(nanos);
            }
            op if op.class() == Class::Query => {}
            // A setting that has since become the default makes no call.
            Op::Control if self.options.checks_output => {}
            _ => self.pass_over(entry),
        }
    }

    /// The replay has made no call for it.
    fn pass_over(&mut self, entry: Entry) {
        if self.options.checks_output {
            let (event, expected) = self.describe(&entry);
            let difference = format_args!("expected {expected}, got nothing");
            let callback = event.and_then(|event| self.callbacks.name(event));
            let event = event.unwrap_or(self.callbacks.count);
            match callback {
                None | Some((_, "on_close" | "on_write")) => self.differ_in_order(event, difference),
                // The handler has had its call, and has not written.
                Some(_) => self.differ(event, difference),
            }
        }
        match entry.op {
            Op::Close => _ = self.closed.remove(&entry.source),
            Op::Output => {}
            _ => self.keep(entry),
        }
    }

    pub fn keep(&mut self, entry: Entry) {
        if self.closed.contains(&entry.source) {
            return;
        }
        self.kept_bytes += size_of(&entry);
        self.kept.entry((entry.source, entry.op)).or_default().push_back(entry);
        if self.kept_bytes > MOST_KEPT {
            self.overflow();
        }
    }

    pub fn overflow(&mut self) {
        let problem = format_args!("over {MOST_KEPT} bytes of its input are waiting for the handlers");
        self.end(Err(Error::new(ErrorKind::Overflow, problem)));
    }

    /// Makes it the next of its kind again.
    pub fn put_back(&mut self, entry: Entry) {
        self.kept_bytes += size_of(&entry);
        self.kept.entry((entry.source, entry.op)).or_default().push_front(entry);
    }

    pub fn take_kept(&mut self, op: Op, source: Source) -> Option<Entry> {
        let queue = self.kept.get_mut(&(source, op)).filter(|_| self.outcome.is_none())?;
        let entry = queue.pop_front()?;
        if queue.is_empty() {
            self.kept.remove(&(source, op));
        }
        self.kept_bytes -= size_of(&entry);
        Some(entry)
    }

    #[cfg(feature = "quic")]
    pub fn has_kept(&self, op: Op, source: Source) -> bool {
        self.kept.contains_key(&(source, op)) && !self.has_ended()
    }

    /// What is kept, once the answers to output that was never made have been dropped.
    pub fn leftovers(&mut self) -> Vec<(Source, Op)> {
        let is_stale = |&(_, op): &(_, Op), _: &mut _| {
            matches!(
                op,
                Op::Written
                    | Op::Sent
                    | Op::Control
                    | Op::Tagged
                    | Op::File
                    | Op::LayerOutput
                    | Op::EndOutput
                    | Op::Kill
            )
        };
        let stale = self.kept.extract_if(.., is_stale).flat_map(|(_, queue)| queue);
        self.kept_bytes -= stale.map(|entry| size_of(&entry)).sum::<usize>();
        self.kept.keys().copied().collect()
    }

    /// Drops what is kept of a source that the replay has closed.
    pub fn forget(&mut self, source: Source, is_open_in_recording: bool) {
        self.names.remove(&source);
        let stale = self.kept.extract_if((source, Op::Start)..=(source, Op::QuicOpen), |_, _| true);
        self.kept_bytes -= stale.flat_map(|(_, queue)| queue).map(|entry| size_of(&entry)).sum::<usize>();
        if is_open_in_recording {
            self.closed.insert(source);
        }
    }
}

fn size_of(entry: &Entry) -> usize {
    ENTRY_OVERHEAD + entry.value.len() + entry.data.len()
}

#[cfg(test)]
mod tests {
    use super::super::format::file_header;
    use super::*;
    use std::io::Cursor;

    #[test]
    fn a_replay_ends_when_over_256_mib_wait_for_the_handlers() {
        let file = Cursor::new(file_header());
        let mut player = Player::new(Reader::new(Box::new(file)).unwrap(), ReplayOptions::new());
        let mebibyte =
            || Entry { op: Op::Read, source: 1, value: Vec::new(), data: vec![0; (1 << 20) - ENTRY_OVERHEAD] };
        (0..256).for_each(|_| player.keep(mebibyte()));
        player.take_kept(Op::Read, 1).unwrap();
        player.keep(mebibyte());
        assert!(!player.has_ended());
        player.keep(mebibyte());
        assert_eq!(player.outcome.unwrap().unwrap_err().kind(), ErrorKind::Overflow);
    }
}
