//! Trace Event JSON, which Perfetto and Chromium's trace viewer show.
//!
//! It is written without `serde_json`, whose comparisons with numbers would break type inference in users' programs.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Write as _};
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
}

pub(crate) struct Trace<W: Write> {
    output: BufWriter<W>,
    separator: &'static str,
    named: BTreeSet<(u64, Option<u64>)>,
}

fn micros(time: Duration) -> impl Display {
    fmt::from_fn(move |f| write!(f, "{}.{:03}", time.as_micros(), time.subsec_nanos() % 1000))
}

fn quoted(text: &str) -> impl Display {
    fmt::from_fn(move |f| {
        f.write_char('"')?;
        for c in text.chars() {
            if matches!(c, '"' | '\\') || c.is_control() {
                write!(f, "\\u{:04x}", u32::from(c))?
            } else {
                f.write_char(c)?
            }
        }
        f.write_char('"')
    })
}

impl<W: Write> Trace<W> {
    pub fn new(output: W) -> io::Result<Self> {
        let mut output = BufWriter::new(output);
        output.write_all(br#"{"traceEvents":["#)?;
        Ok(Self { output, separator: "\n", named: BTreeSet::new() })
    }

    fn push(&mut self, fields: fmt::Arguments<'_>) -> io::Result<()> {
        write!(self.output, "{}{{{fields}}}", std::mem::replace(&mut self.separator, ",\n"))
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
        };
        let (time, name, text) = (micros(time), quoted(name), quoted(text));
        self.push(format_args!(r#"{shape},{place},"ts":{time},"cat":"maypole","name":{name},"args":{{"text":{text}}}"#))
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.output.write_all(b"\n]}\n")?;
        self.output.flush()
    }
}
