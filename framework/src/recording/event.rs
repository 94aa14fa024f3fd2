//! What a reader of a recording gets.

use crate::base::text::{escape_controls, short_type_name};
use std::fmt;
use std::time::Duration;

/// A callback, or something that came with one. It displays as a line of a timeline, without control characters.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Event {
    /// That of the callback, from 1. Other events have the number of the callback before them.
    pub number: u64,
    /// The loop's place in its group.
    pub loop_index: usize,
    /// Since the run began.
    pub time: Duration,
    /// How long the callback took, if that was recorded.
    pub duration: Option<Duration>,
    /// The handler's type, without its module. It is empty for an event of the loop itself.
    pub handler: String,
    /// The number of the handler's id, if that was recorded.
    pub(super) handler_number: Option<u64>,
    /// A callback's name, such as `on_read`, or a word such as `read`, `write`, `close`, `panic` or `failure`.
    pub name: String,
    /// The number of the stream's id, if that was recorded.
    pub stream: Option<u64>,
    /// What was read or written. A recording of handlers has only the first 256 bytes of a write.
    pub data: Vec<u8>,
    /// For people. Its form may change.
    pub text: String,
    pub(crate) is_in_group: bool,
}

impl Event {
    /// Whether this is a callback.
    fn is_callback(&self) -> bool {
        self.name.starts_with("on_")
    }

    pub(crate) fn set_handler(&mut self, type_name: &str) {
        self.handler = short_type_name(type_name).into();
    }

    /// Something that came with this.
    pub(crate) fn detail(&self, name: &str, text: impl fmt::Display) -> Self {
        Self {
            duration: None,
            handler: self.handler.clone(),
            name: name.into(),
            stream: None,
            data: Vec::new(),
            text: text.to_string(),
            ..*self
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, loop_index, time, handler, name, text, .. } = self;
        let number = if self.is_callback() { number.to_string() } else { String::new() };
        write!(f, "{number:>7} {:>4}.{:06}s  ", time.as_secs(), time.subsec_micros())?;
        if self.is_in_group {
            write!(f, "loop {loop_index}  ")?;
        }
        let line = if self.is_callback() { format!("{handler}::{name}({text})") } else { format!("  {text}") };
        f.write_str(&escape_controls(line))
    }
}

/// How a recording ended.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Ending {
    /// With its loops, so it is whole.
    Finished,
    /// With its loops, but it has a gap before that.
    Resumed,
    /// It breaks off. Its program was killed or is still running, or the file was cut.
    Cut,
    /// The recorder stopped for this reason, while the run went on.
    Stopped(String),
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Finished => f.write_str("the recording is whole: it ends with its program's loops"),
            Self::Resumed => f.write_str("the recording has a gap, and ends with its program's loops"),
            Self::Cut => {
                f.write_str("the recording breaks off here: its program was killed or still runs, or the file was cut")
            }
            Self::Stopped(reason) => {
                write!(f, "the recording ended early, while the run went on: {}", escape_controls(reason.clone()))
            }
        }
    }
}
