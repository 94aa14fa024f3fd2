//! Counting callbacks, recording and checking what handlers write, and a replay's timeline.

use super::format::{Entry, LONGEST_OUTPUT};
use super::journal::Side;
use super::player::Player;
use super::{Journal, Op, Source};
use crate::base::error::Error;
use crate::base::id::StreamId;

use crate::base::text::{Preview, short_type_name};
use crate::driver::Output;
use std::collections::VecDeque;
use std::fmt::{self, Display};

/// Writes up to this size wait, in case other streams get the same.
const LONGEST_BROADCAST: usize = 16 * 1024;
const MOST_RECEIVERS: usize = 4096;
const CALLBACKS_KEPT: usize = 4096;
/// How much is shown before the first byte that differs.
const LEAD: usize = 16;

#[derive(Default)]
pub struct Callbacks {
    pub count: u64,
    /// The latest, as the handler's type and the callback.
    names: VecDeque<(&'static str, &'static str)>,
}

impl Callbacks {
    pub fn name(&self, event: u64) -> Option<(&'static str, &'static str)> {
        let age = usize::try_from(self.count.checked_sub(event)?).ok()?;
        self.names.iter().nth_back(age).copied()
    }

    pub fn describe(&self, event: u64) -> String {
        match self.name(event) {
            Some((handler, callback)) => format!("at event {event}, in {}::{callback}", short_type_name(handler)),
            None if self.count == 0 => "before the first event".into(),
            None => format!("after event {}", self.count),
        }
    }
}

/// The latest write, and the streams that have had it since the last entry.
#[derive(Default)]
pub struct Broadcast {
    data: Vec<u8>,
    streams: Vec<u64>,
}

pub(crate) fn action(output: Output, stream: u64, data: &[u8]) -> impl Display {
    fmt::from_fn(move |f| match output {
        Output::Write => write!(f, "a write of {} to stream {stream}", Preview(data)),
        Output::Datagram(to) => write!(f, "a datagram of {} from stream {stream} to {to}", Preview(data)),
        Output::ShutdownWrite => write!(f, "a half-close of stream {stream}"),
        Output::Close => write!(f, "a close of stream {stream}"),
        Output::Abort => write!(f, "an abort of stream {stream}"),
    })
}

impl Player {
    /// With the event that made it, if it is output.
    pub fn describe(&self, entry: &Entry) -> (Option<u64>, String) {
        match postcard::from_bytes(&entry.value) {
            Ok((event, output)) if entry.op == Op::Output => {
                (Some(event), action(output, entry.source, &entry.data).to_string())
            }
            _ => (None, self.describe_call(entry.op, entry.source, &entry.data)),
        }
    }

    pub fn describe_call(&self, op: Op, source: u64, data: &[u8]) -> String {
        let mut text = op.noun().to_owned();
        if !data.is_empty() {
            text += &format!(" ({})", Preview(data));
        }
        if let Some(name) = self.names.get(&source) {
            text += &format!(" for {name}");
        }
        text
    }
}

impl Journal {
    /// False if the callback is not to be made, since the replay has ended.
    #[inline]
    pub fn begin_callback(&self, handler: &'static str, callback: &'static str, arguments: &dyn Display) -> bool {
        self.put_broadcast();
        self.callbacks.update(|count| count + 1);
        match &self.side {
            Side::Record(writer) => {
                writer.add(Op::Called, 0, callback.as_bytes(), handler.as_bytes());
                true
            }
            Side::Replay(player) => player.borrow_mut().begin_callback(handler, callback, arguments),
        }
    }

    #[inline]
    fn add_to_broadcast(&self, stream: u64, data: &[u8]) {
        let mut broadcast = self.broadcast.borrow_mut();
        if broadcast.data != data || broadcast.streams.len() == MOST_RECEIVERS {
            self.write_broadcast(&mut broadcast);
            data.clone_into(&mut broadcast.data);
        }
        broadcast.streams.push(stream);
    }

    /// Comes before any other entry.
    #[inline]
    pub(super) fn put_broadcast(&self) {
        let mut broadcast = self.broadcast.borrow_mut();
        if !broadcast.streams.is_empty() {
            self.write_broadcast(&mut broadcast);
        }
    }

    fn write_broadcast(&self, Broadcast { data, streams }: &mut Broadcast) {
        let event = self.callbacks.get();
        match streams[..] {
            [] => {}
            [stream] => self.add_entry(Op::Output, stream, &(event, Output::Write), data),
            _ => self.add_entry(Op::Broadcast, 0, &(event, &streams), data),
        }
        streams.clear();
    }

    /// Says what a difference is to call the source.
    pub fn name_source(&self, source: Source, name: impl Display) {
        if let Some(mut player) = self.player() {
            player.names.insert(source, name.to_string());
        }
    }

    /// What a layer has made of a tagged write. The tag itself cannot be read.
    pub fn note_tagged(&self, encoded: &[u8]) {
        self.note_action(Op::Tagged, &format!("{} B with CRC {:08x}", encoded.len(), crc32fast::hash(encoded)));
    }

    /// A checked replay must do the same. Format 1 has none of these.
    pub fn note_action(&self, op: Op, digest: &str) {
        if !self.has_old_turns() {
            self.call(op, 0, digest, || ());
        }
    }

    pub fn note_failure(&self, failure: &Error) {
        if let Some(mut player) = self.player() {
            player.print_detail(format_args!("FAILED: {failure}"));
        }
    }

    #[inline(never)]
    pub fn note_output(&self, stream: StreamId, output: Output, data: &[u8]) {
        let stream = stream.0.serial();
        if output == Output::Write && data.len() <= LONGEST_BROADCAST && !self.is_replay() {
            return self.add_to_broadcast(stream, data);
        }
        let mut pieces = data.chunks(LONGEST_OUTPUT);
        let pieces = [pieces.next().unwrap_or_default()].into_iter().chain(pieces);
        match &self.side {
            Side::Record(_) => {
                pieces.for_each(|piece| self.put(Op::Output, stream, &(self.callbacks.get(), output), piece));
            }
            Side::Replay(player) => {
                let mut player = player.borrow_mut();
                player.print_detail(format_args!("{}", action(output, stream, data)));
                if matches!(output, Output::Write | Output::Datagram(_)) && !player.has_ended() {
                    player.options.note_write(stream, data);
                }
                if player.options.checks_output {
                    pieces.for_each(|piece| player.check_output(stream, output, piece));
                } else {
                    player.skip_output();
                }
            }
        }
    }
}

impl Player {
    fn begin_callback(&mut self, handler: &'static str, callback: &'static str, arguments: &dyn Display) -> bool {
        if self.callbacks.count >= self.options.last_event {
            self.end(Ok(()));
        }
        if self.options.checks_output {
            self.check_for_stop();
        }
        if self.has_ended() {
            return false;
        }
        if self.callbacks.names.len() == CALLBACKS_KEPT {
            self.callbacks.names.pop_front();
        }
        self.callbacks.names.push_back((handler, callback));
        self.callbacks.count += 1;
        let (event, micros) = (self.callbacks.count, self.nanos / 1000);
        let (seconds, micros) = (micros / 1_000_000, micros % 1_000_000);
        let handler = short_type_name(handler);
        self.print(format_args!("{event:>7} {seconds:>4}.{micros:06}s  {handler}::{callback}({arguments})"));
        true
    }

    pub fn print_detail(&mut self, text: fmt::Arguments<'_>) {
        self.print(format_args!("{:24}{text}", ""));
    }

    fn print(&mut self, line: fmt::Arguments<'_>) {
        if !self.has_ended()
            && let Err(error) = self.options.print(line)
        {
            self.end(Err(error));
        }
    }

    fn check_output(&mut self, stream: u64, output: Output, data: &[u8]) {
        let got = action(output, stream, data);
        let Some(entry) = self.take(Op::Output, stream) else { return self.differ_from_next(got) };
        let Some((_, recorded)): Option<(u64, Output)> = self.decode(&entry.value) else { return };
        if (recorded, &*entry.data) == (output, data) {
            return;
        }
        let mut difference = format!("expected {}, got {got}", action(recorded, stream, &entry.data));
        let same = entry.data.iter().zip(data).take_while(|(recorded, new)| recorded == new).count();
        if recorded == output && same > 2 * LEAD {
            let from = same - LEAD;
            let (expected, got) = (Preview(&entry.data[from..]), Preview(&data[from..]));
            difference += &format!("; from byte {from} on, expected {expected}, got {got}");
        }
        self.differ(self.callbacks.count, difference);
    }
}
