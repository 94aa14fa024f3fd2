//! The events of a recording of a whole loop: its input, what its handlers did, and except in format 1 its callbacks.

use super::{Ending, Event};
use crate::base::error::Error;
use crate::base::text::Preview;
use crate::driver::Output;
use crate::driver::replay::format::{Class, Entry, SIGNALS};
use crate::driver::replay::{Failure, LATEST, Op, Reader, Source, action};
use serde::de::DeserializeOwned;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

pub(super) struct LoopEvents {
    pub reader: Reader,
    /// The latest callback, at the latest time.
    latest: Event,
    pub ending: Ending,
}

impl LoopEvents {
    pub fn open(path: &Path) -> Result<Self, Error> {
        Ok(Self { reader: Reader::open(path)?, latest: Event::default(), ending: Ending::Cut })
    }

    pub fn next(&mut self) -> Result<Option<Event>, Error> {
        while let Some(entry) = self.reader.next()? {
            if let Some(event) = self.event_of(&entry)? {
                return Ok(Some(Event { data: entry.data, ..event }));
            }
        }
        Ok(None)
    }

    /// It may be only the start of the value.
    fn decode<T: DeserializeOwned>(&self, value: &[u8]) -> Result<T, Error> {
        postcard::from_bytes(value).map_err(|_| self.reader.damage("an entry has a value of the wrong type"))
    }

    fn advance(&mut self, nanos: u64) {
        self.latest.time = (self.latest.time + Duration::from_nanos(nanos)).min(Duration::from_nanos(LATEST));
    }

    /// `None` for the loop's own bookkeeping.
    fn event_of(&mut self, Entry { op, source, value, data }: &Entry) -> Result<Option<Event>, Error> {
        let text = || String::from_utf8_lossy(data).into_owned();
        let shown = Preview(data);
        let (name, text) = match op {
            Op::Called => {
                self.latest.number += 1;
                self.latest.name = String::from_utf8_lossy(value).into_owned();
                self.latest.set_handler(&text());
                return Ok(Some(self.latest.clone()));
            }
            Op::Output => {
                let (number, output) = self.decode(value)?;
                let name = match output {
                    Output::Write => "write",
                    Output::Datagram(_) => "datagram",
                    Output::ShutdownWrite => "shutdown_write",
                    Output::Close => "close",
                    Output::Abort => "abort",
                };
                let event = self.latest.detail(name, action(output, *source, data));
                return Ok(Some(Event { number, stream: Some(*source), ..event }));
            }
            Op::Clock => {
                self.advance(self.decode(value)?);
                return Ok(None);
            }
            Op::Wait | Op::Woken => {
                let (nanos, _, ready): (u64, Option<u64>, Vec<(Source, u8)>) = self.decode(value)?;
                self.advance(nanos);
                let signals = ready.iter().filter(|(source, _)| *source == 0);
                let signals = signals.filter_map(|(_, signal)| Some(SIGNALS.get(usize::from(*signal))?.to_string()));
                ("signal", signals.collect::<Vec<_>>().join(", "))
            }
            Op::Finished => {
                self.ending = Ending::Finished;
                return Ok(None);
            }
            Op::Stopped => {
                self.ending = Ending::Stopped(text());
                ("stopped", format!("THE RECORDER STOPPED: {}", text()))
            }
            Op::Panic => ("panic", format!("PANIC: {}", text())),
            Op::Accept => {
                let accepted = |(new, peer): (Source, Option<SocketAddr>)| {
                    format!("source {new} is accepted{}", peer.map(|peer| format!(" from {peer}")).unwrap_or_default())
                };
                ("accept", self.outcome(*op, *source, value, accepted)?)
            }
            Op::Listen | Op::Bind => {
                let bound = |(new, address): (Source, Option<SocketAddr>)| {
                    format!("source {new} listens{}", address.map(|at| format!(" on {at}")).unwrap_or_default())
                };
                ("listen", self.outcome(*op, *source, value, bound)?)
            }
            Op::Connect => (
                "connect",
                self.outcome(*op, *source, value, |new: Source| format!("source {new} connects to {}", text()))?,
            ),
            Op::Read if data.is_empty() => {
                ("eof", self.outcome(*op, *source, value, |()| format!("the input of source {source} ends"))?)
            }
            Op::Read => ("read", format!("a read of {shown} from source {source}")),
            Op::Datagram => {
                let from: SocketAddr = self.decode(value)?;
                ("read", format!("a datagram of {shown} from {from} to source {source}"))
            }
            Op::Receive | Op::LayerInput if data.is_empty() => return Ok(None),
            Op::Receive => ("read", format!("a datagram of {shown} to source {source}")),
            Op::LayerInput => ("read", format!("the layer that is source {source} delivers {shown}")),
            Op::Message => ("message", format!("a message of {shown} to handler {source}")),
            Op::Result => match self.decode::<Option<Failure>>(value)? {
                None => ("result", format!("a result of {shown} from source {source}")),
                Some(failure) => ("result", format!("source {source} fails: {}", failure.into_error())),
            },
            Op::Written | Op::Sent => ("error", self.outcome(*op, *source, value, |()| String::new())?),
            Op::Start | Op::LayerOutput | Op::LayerView | Op::Tagged | Op::Control | Op::QuicChange => return Ok(None),
            op if op.class() == Class::Query => return Ok(None),
            op => {
                let data = if data.is_empty() { String::new() } else { format!(" ({shown})") };
                let source = if *source == 0 { String::new() } else { format!(" for source {source}") };
                ("other", format!("{}{data}{source}", op.noun()))
            }
        };
        Ok((!text.is_empty()).then(|| Event { handler: String::new(), ..self.latest.detail(name, text) }))
    }

    /// It is empty for an operation that would have blocked.
    fn outcome<T: DeserializeOwned>(
        &self,
        op: Op,
        source: Source,
        value: &[u8],
        describe: impl FnOnce(T) -> String,
    ) -> Result<String, Error> {
        Ok(match self.decode(value)? {
            Ok(value) => describe(value),
            Err(Failure::WouldBlock) => String::new(),
            Err(failure) => format!("{} fails for source {source}: {}", op.noun(), failure.into_error()),
        })
    }
}
