//! Trace Event JSON, which Perfetto and Chromium's trace viewer show.
//!
//! It is written without `serde_json`, whose comparisons with numbers would break type inference in users' programs.

use super::json::quoted;
use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::io::{self, BufWriter, Write};
use std::time::Duration;

/// A row of the viewer, in a group of rows. Each has a number and a name.
#[derive(Clone, Copy)]
pub(crate) struct Track<'a> {
    pub group: (u64, &'a str),
    pub row: (u64, &'a str),
}

#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Mark,
    Bar(Duration),
    /// Each end is at a bar, and has the arrow's number.
    #[cfg(feature = "sim")]
    ArrowStart(u64),
    #[cfg(feature = "sim")]
    ArrowEnd(u64),
}

pub(crate) struct Trace<W: Write> {
    output: BufWriter<W>,
    has_begun: bool,
    named: BTreeSet<(u64, Option<u64>)>,
}

fn micros(time: Duration) -> impl Display {
    fmt::from_fn(move |f| write!(f, "{}.{:03}", time.as_micros(), time.subsec_nanos() % 1000))
}

impl<W: Write> Trace<W> {
    pub fn new(output: W) -> Self {
        Self { output: BufWriter::new(output), has_begun: false, named: BTreeSet::new() }
    }

    /// What comes before the next event.
    fn opening(&mut self) -> &'static str {
        if std::mem::replace(&mut self.has_begun, true) { "," } else { r#"{"traceEvents":["# }
    }

    fn push(&mut self, fields: fmt::Arguments<'_>) -> io::Result<()> {
        let opening = self.opening();
        write!(self.output, "{opening}\n{{{fields}}}")
    }

    pub fn add(&mut self, track: Track<'_>, time: Duration, shape: Shape, name: &str, text: &str) -> io::Result<()> {
        // Viewers take process and thread 0 for the kernel's.
        let pid = track.group.0.saturating_add(1);
        let tid = track.row.0.saturating_add(1);
        let place = format!(r#""pid":{pid},"tid":{tid}"#);
        for (key, kind, name) in [((pid, None), "process", track.group.1), ((pid, Some(tid)), "thread", track.row.1)] {
            if self.named.insert(key) {
                self.push(format_args!(r#""ph":"M",{place},"name":"{kind}_name","args":{{"name":{}}}"#, quoted(name)))?;
            }
        }
        let shape = match shape {
            Shape::Mark => r#""ph":"i","s":"t""#.into(),
            Shape::Bar(duration) => format!(r#""ph":"X","dur":{}"#, micros(duration)),
            #[cfg(feature = "sim")]
            Shape::ArrowStart(number) => format!(r#""ph":"s","id":{number}"#),
            #[cfg(feature = "sim")]
            Shape::ArrowEnd(number) => format!(r#""ph":"f","bp":"e","id":{number}"#),
        };
        let (time, name, text) = (micros(time), quoted(name), quoted(text));
        self.push(format_args!(r#"{shape},{place},"ts":{time},"cat":"maypole","name":{name},"args":{{"text":{text}}}"#))
    }

    pub fn finish(mut self) -> io::Result<()> {
        let opening = if self.has_begun { "" } else { self.opening() };
        writeln!(self.output, "{opening}\n]}}")?;
        self.output.flush()
    }
}
