//! Writing what happens: to the timeline, and to files that get all of it.

use super::timeline::{line, show_packet};
use super::{HostIndex, LoopPlace, World};
use crate::base::id::HandlerId;
use crate::base::text::Preview;
use crate::base::trace::{Shape, Trace, Track};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt;
use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant};

/// Nothing takes virtual time, but an arrow needs a bar at each end.
const WIDTH: Duration = Duration::from_nanos(500);

/// A host's own row, or that of a handler.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    host: (u64, String),
    name: String,
}

pub(crate) struct Tracer {
    trace: Trace<Box<dyn Write>>,
    rows: BTreeMap<Row, u64>,
    /// The callback that runs, or has run last.
    latest: Option<(Row, Duration)>,
    /// Who has sent the messages that wait for each handler.
    senders: HashMap<HandlerId, VecDeque<Option<(Row, Duration)>>>,
    arrows: u64,
}

impl Tracer {
    fn add(&mut self, row: &Row, at: Duration, shape: Shape, name: &str, text: &str) -> io::Result<()> {
        let next = self.rows.len() as u64;
        let number = *self.rows.entry(row.clone()).or_insert(next);
        self.trace.add(Track { group: (row.host.0, &row.host.1), row: (number, &row.name) }, at, shape, name, text)
    }

    fn add_arrow(&mut self, from: &(Row, Duration), to: &(Row, Duration)) -> io::Result<()> {
        self.arrows += 1;
        self.add(&from.0, from.1, Shape::ArrowStart(self.arrows), "message", "")?;
        self.add(&to.0, to.1, Shape::ArrowEnd(self.arrows), "message", "")
    }
}

pub(crate) enum Transcript {
    Text(BufWriter<Box<dyn Write>>),
    Trace(Box<Tracer>),
}

impl Transcript {
    pub fn text(output: Box<dyn Write>) -> Self {
        Self::Text(BufWriter::new(output))
    }

    pub fn trace(output: Box<dyn Write>) -> Self {
        let trace = Trace::new(output);
        Self::Trace(Box::new(Tracer { trace, rows: BTreeMap::new(), latest: None, senders: HashMap::new(), arrows: 0 }))
    }

    fn finish(self) -> io::Result<()> {
        match self {
            Self::Text(mut output) => output.flush(),
            Self::Trace(tracer) => tracer.trace.finish(),
        }
    }
}

fn report(written: io::Result<()>) -> bool {
    written.inspect_err(|error| log::error!("cannot write a simulation's timeline: {error}")).is_ok()
}

impl World {
    fn row(&self, host: HostIndex, name: String) -> Row {
        Row { host: (host as u64, self.hosts[host].name.clone()), name }
    }

    fn trace(&mut self, mut add: impl FnMut(&mut Tracer) -> io::Result<()>) {
        self.transcripts.retain_mut(|transcript| match transcript {
            Transcript::Trace(tracer) => report(add(tracer)),
            Transcript::Text(_) => true,
        });
    }

    pub fn is_traced(&self) -> bool {
        self.transcripts.iter().any(|transcript| matches!(transcript, Transcript::Trace(_)))
    }

    fn add_line(&mut self, host: HostIndex, what: fmt::Arguments<'_>, packet: Option<&[u8]>) {
        let entry = self.timeline.add(self.elapsed(), &self.hosts[host].name, what, packet);
        self.transcripts.retain_mut(|transcript| match transcript {
            Transcript::Text(output) => report(write!(output, "{}", line(entry))),
            Transcript::Trace(_) => true,
        });
    }

    pub fn record(&mut self, host: HostIndex, what: fmt::Arguments<'_>) {
        self.record_with(host, what, None);
    }

    pub fn record_with(&mut self, host: HostIndex, what: fmt::Arguments<'_>, packet: Option<&[u8]>) {
        self.add_line(host, what, packet);
        if self.is_traced() {
            let text = format!("{what}{}", show_packet(packet));
            let (row, at) = (self.row(host, "host".into()), self.elapsed());
            self.trace(|tracer| tracer.add(&row, at, Shape::Mark, &text, &text));
        }
    }

    /// `is_mail` says that it takes a message from the handler's mailbox.
    pub fn record_callback(
        &mut self,
        (host, index): LoopPlace,
        (id, handler): (HandlerId, &str),
        callback: &str,
        subject: &dyn fmt::Display,
        is_mail: bool,
    ) {
        let place = fmt::from_fn(|f| if index > 0 { write!(f, "loop {index}: ") } else { Ok(()) });
        self.add_line(host, format_args!("{place}{handler}::{callback}({subject})"), None);
        if self.is_traced() {
            let here = (self.row(host, format!("{place}{handler} ({id})")), self.elapsed());
            self.trace(|tracer| {
                tracer.add(&here.0, here.1, Shape::Bar(WIDTH), callback, &subject.to_string())?;
                tracer.latest = Some(here.clone());
                let sender = tracer.senders.get_mut(&id).filter(|_| is_mail).and_then(VecDeque::pop_front);
                sender.flatten().map_or(Ok(()), |sender| tracer.add_arrow(&sender, &here))
            });
        }
    }

    /// A message has been sent to each of these: by the latest callback, unless that has ended.
    pub fn record_sends(&mut self, receivers: &[HandlerId], has_callback_ended: bool) {
        self.trace(|tracer| {
            for &receiver in receivers {
                tracer.senders.entry(receiver).or_default().push_back(tracer.latest.clone());
            }
            tracer.latest.take_if(|_| has_callback_ended);
            Ok(())
        });
    }

    /// It arrives now.
    pub(super) fn record_packet(&mut self, from: HostIndex, sent: Instant, to: HostIndex, data: &[u8]) {
        if self.is_traced() {
            let from = (self.row(from, "network".into()), sent - self.epoch);
            let to = (self.row(to, "network".into()), self.elapsed());
            let text = Preview(data).to_string();
            self.trace(|tracer| {
                tracer.add(&from.0, from.1, Shape::Bar(WIDTH), "send", &text)?;
                tracer.add(&to.0, to.1, Shape::Bar(WIDTH), "arrive", &text)?;
                tracer.add_arrow(&from, &to)
            });
        }
    }

    pub fn finish_transcripts(&mut self) {
        for transcript in self.transcripts.drain(..) {
            report(transcript.finish());
        }
    }
}
