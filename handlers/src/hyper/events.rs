//! Server-Sent Events, in the format of the HTML standard.

use super::response_stream::ResponseBody;
use maypole::{Ending, Layer, Link, Result, Scope, StreamId};
use std::any::Any;
use std::time::Duration;

/// The tag of a write that is in the format already.
#[derive(Clone, Copy)]
struct Encoded;

/// A Server-Sent Event, for a stream from [`ResponseStream::events`](super::ResponseStream::events).
///
/// No text can end its field or add another. The client gets each line break in the data as `\n`, and U+FFFD for one in
/// a name or an id.
#[derive(Debug, Clone)]
#[must_use]
pub struct Event(String);

impl Event {
    /// Creates an event with this data. Bytes that are not UTF-8 become U+FFFD.
    pub fn new(data: impl AsRef<[u8]>) -> Self {
        let data = String::from_utf8_lossy(data.as_ref());
        let lines = data.split("\r\n").flat_map(|part| part.split(['\r', '\n']));
        Self(lines.flat_map(|line| ["data: ", line, "\n"]).collect())
    }

    /// Creates one that the client ignores. Send it now and then, so that proxies keep a quiet stream open.
    pub fn keep_alive() -> Self {
        Self(":\n".into())
    }

    /// Sets the name that the client's listener is added for. Default: `message`.
    pub fn name(self, name: &str) -> Self {
        self.field("event", name)
    }

    /// Sets the id, which a client that reconnects sends in the header `Last-Event-ID`.
    pub fn id(self, id: &str) -> Self {
        self.field("id", id)
    }

    /// Sets how long the client waits before it reconnects.
    pub fn retry(self, delay: Duration) -> Self {
        self.field("retry", &delay.as_millis().to_string())
    }

    fn field(self, name: &str, value: &str) -> Self {
        Self(format!("{}{name}: {}\n", self.0, value.replace(['\r', '\n', '\0'], "\u{fffd}")))
    }

    /// Writes the event to `stream`.
    pub fn send(&self, cx: &mut Scope, stream: StreamId) {
        cx.write_tagged(stream, Encoded, format!("{}\n", self.0));
    }
}

pub(super) struct Events(pub ResponseBody);

impl Layer for Events {
    fn name(&self) -> &'static str {
        "Server-Sent Events"
    }

    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        self.0.read(link, input)
    }

    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
        self.0.write(link, (Event::new(data).0 + "\n").as_bytes())
    }

    fn write_tagged(&mut self, link: &mut Link, tag: &dyn Any, data: &[u8]) -> Result {
        if tag.is::<Encoded>() { self.0.write(link, data) } else { self.write(link, data) }
    }

    fn encoding_key(&self, tag: Option<&dyn Any>, data: &[u8]) -> Option<u64> {
        self.0.encoding_key(tag, data)
    }

    fn is_deterministic(&self) -> bool {
        true
    }

    fn finish(&mut self, link: &mut Link, ending: Ending) -> Result {
        // Each event is whole by itself.
        self.0.finish(link, if ending == Ending::OwnerStopped { Ending::Finished } else { ending })
    }
}
