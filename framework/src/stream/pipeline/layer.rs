//! Layers: protocols such as TLS that sit between a stream's socket and its handler.

use super::framing::Frame;
use crate::base::error::{Error, ErrorKind, Result, catch};
use std::any::{Any, type_name};
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

/// A protocol such as TLS that transforms a stream's bytes in both directions, transparently to the handler.
///
/// Add a layer to one stream with [`Scope::add_layer`](crate::Scope::add_layer), or to every accepted stream with
/// [`ListenOptions::layer`](crate::ListenOptions::layer). An error or a panic in a layer closes the stream. The layers
/// below it finish first, and the output already sent is flushed.
///
/// ```
/// use maypole::{Layer, Link, Result};
///
/// struct Invert;
///
/// fn invert(data: &[u8]) -> Vec<u8> {
///     data.iter().map(|byte| !byte).collect()
/// }
///
/// impl Layer for Invert {
///     fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
///         link.deliver(&invert(input));
///         Ok(input.len())
///     }
///
///     fn write(&mut self, link: &mut Link, data: &[u8]) -> Result {
///         link.send(&invert(data));
///         Ok(())
///     }
/// }
/// ```
#[allow(unused_variables)]
pub trait Layer: Any {
    /// Returns the layer's name for error messages. The default is the name of its type.
    fn name(&self) -> &'static str {
        type_name::<Self>()
    }

    /// Called first, once the stream is connected. Send any greeting here.
    fn start(&mut self, link: &mut Link) -> Result {
        Ok(())
    }

    /// Decodes some of `input`, and returns how many bytes it consumed. It may leave up to 1 MiB for later.
    ///
    /// If a call consumes or delivers anything, `read` is called again, even with empty input. That next call waits
    /// until the handler is ready for more input. Without a framing, everything that one call delivers arrives in one
    /// `on_read`.
    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize>;

    /// Decodes the first message of `input` in place, to avoid a copy, and returns its position.
    ///
    /// The loop tries this before each [`read`](Self::read), unless `input` is empty. If it returns `None`, it must
    /// have changed nothing, and `read` is called. The payload is delivered as if by [`Link::deliver_message`].
    fn read_in_place(&mut self, link: &mut Link, input: &mut [u8]) -> Result<Option<Frame>> {
        Ok(None)
    }

    /// Encodes all the data of one write.
    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result;

    /// Encodes one [tagged write](crate::Scope::write_tagged). By default the tag is ignored.
    fn write_tagged(&mut self, link: &mut Link, tag: &dyn Any, data: &[u8]) -> Result {
        self.write(link, data)
    }

    /// Returns whether the loop may merge untagged writes, because this layer ignores their boundaries, as TLS does.
    ///
    /// This is called once, after `start`.
    ///
    /// If it returns `true` and the layer is next to the socket, the layer receives a turn's small writes in one call.
    /// Pending writes are passed to the layer before any `read` that has input. They are discarded if a `read` with no
    /// input fails.
    fn joins_writes(&self) -> bool {
        false
    }

    /// Returns a cache key for the encoding of this write, so that a broadcast is encoded only once.
    ///
    /// The default returns `None`, and every write is encoded separately.
    ///
    /// Returning a key makes two promises. First, this write would not change the layer's state. Second, every layer of
    /// this type that returns the same key for the same `data` would send the same bytes. The loop may then send the
    /// cached bytes instead of calling the layer. `tag` is the tag of a [tagged write](Self::write_tagged).
    fn encoding_key(&self, tag: Option<&dyn Any>, data: &[u8]) -> Option<u64> {
        None
    }

    /// Returns how many bytes the layer buffers because of its peer, such as a partial message.
    ///
    /// These bytes count in [`Stats::bytes_buffered`](crate::Stats::bytes_buffered) and against a
    /// [`MemoryBudget`](crate::MemoryBudget).
    ///
    /// Input that `read` leaves unconsumed is counted already.
    fn buffered(&self) -> usize {
        0
    }

    /// Returns whether the same calls always produce the same results. Return `false` if the layer has its own keys, as
    /// TLS does.
    ///
    /// A replay does not run a non-deterministic layer. The recording stores what the layer delivered instead.
    fn is_deterministic(&self) -> bool {
        true
    }

    /// Returns whether the layer has finished its handshake.
    ///
    /// Until it has, the loop buffers the handler's writes and counts them as queued. The loop also keeps reading, even
    /// if the stream is paused. The [handshake timeout](crate::StreamOptions::handshake_timeout) limits how long this
    /// lasts.
    fn is_ready(&self) -> bool {
        true
    }

    /// Called at EOF, with the unconsumed input in `rest`.
    ///
    /// The default implementation returns a [`Truncated`](ErrorKind::Truncated) error if `rest` is not empty.
    fn read_eof(&mut self, link: &mut Link, rest: &[u8]) -> Result {
        match rest.len() {
            0 => Ok(()),
            len => {
                Err(Error::new(ErrorKind::Truncated, format_args!("the input ended {len} bytes into a record")).into())
            }
        }
    }

    /// Returns whether the protocol ends with closing messages that carry a status, as WebSocket does.
    ///
    /// [`finish`](Self::finish) is then trusted to tell the peer of a failure, so no reset follows it. And the peer's
    /// close waits for the stream's tasks only for the [linger time](crate::StreamOptions::linger).
    fn has_closing_handshake(&self) -> bool {
        false
    }

    /// Called when there will be no more writes. Send any closing message here, unless the output is
    /// [cut short](Link::is_cut_short) and the message would make it look whole.
    fn finish(&mut self, link: &mut Link, ending: Ending) -> Result {
        Ok(())
    }
}

/// Why a [`Layer`] gets no more writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Ending {
    /// The stream was closed or half-closed.
    #[default]
    Finished,
    /// Its owner is stopping.
    OwnerStopped,
    /// A callback, a framing or a layer over this one has failed.
    Failed(ErrorKind),
}

/// The handle through which a [`Layer`] passes input to the handler and output to the peer.
#[derive(Debug, Default)]
pub struct Link {
    pub(super) up: Vec<u8>,
    pub(super) down: Vec<u8>,
    pub(super) has_empty_message: bool,
    pub(super) input_ended: bool,
    pub(super) requests: Option<Box<Requests>>,
    pub(super) is_cut_short: bool,
    pub(super) peer: Option<SocketAddr>,
    pub(super) random: fastrand::Rng,
}

/// What few layers ask for, and those once.
#[derive(Debug, Default)]
pub(super) struct Requests {
    pub peer: Option<SocketAddr>,
    pub wants_removal: bool,
}

impl Link {
    #[inline]
    pub(super) fn has_more_than_output(&self) -> bool {
        !self.up.is_empty() || self.has_empty_message || self.input_ended || self.requests.is_some()
    }

    /// Passes decoded input towards the handler.
    #[inline]
    pub fn deliver(&mut self, data: &[u8]) {
        self.up.extend_from_slice(data);
    }

    /// Like [`deliver`](Self::deliver), but a handler without a framing gets its `on_read` even if `message` is empty.
    pub fn deliver_message(&mut self, message: &[u8]) {
        self.deliver(message);
        self.has_empty_message = self.up.is_empty();
    }

    /// Passes encoded output towards the peer.
    #[inline]
    pub fn send(&mut self, data: &[u8]) {
        self.down.extend_from_slice(data);
    }

    /// Reports that the peer has signalled EOF in this layer's protocol. The handler receives `on_eof`.
    pub fn end_input(&mut self) {
        self.input_ended = true;
    }

    /// In [`finish`](Layer::finish), returns whether the output may end in the middle of a reply.
    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    /// In [`start`](Layer::start), or in [`read`](Layer::read) before the layer is ready, returns the stream's
    /// [`peer_addr`](crate::Scope::peer_addr), if it has one.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.peer
    }

    /// Sets the stream's [`peer_addr`](crate::Scope::peer_addr), for example to the client address reported by a proxy.
    ///
    /// The connection then counts against the listener's
    /// [limit for that address](crate::ListenOptions::limit_per_proxied_address). The stream is closed if that limit is
    /// already reached.
    pub fn set_peer_addr(&mut self, address: SocketAddr) {
        self.requests.get_or_insert_default().peer = Some(address);
    }

    /// Returns a random number, like [`Scope::random`](crate::Scope::random). It is reproducible in a simulation or a
    /// replay. Never use it for secrets.
    pub fn random(&mut self, range: Range<u64>) -> u64 {
        if range.is_empty() { range.start } else { self.random.u64(range) }
    }

    /// Tells the loop that this layer will pass all further bytes through unchanged, so it can be removed.
    ///
    /// The loop removes the layer once it is ready and its delivered input has been consumed. Until then, the layer is
    /// called as usual.
    pub fn remove_layer(&mut self) {
        self.requests.get_or_insert_default().wants_removal = true;
    }
}

/// Writing is [sending](Link::send), and never fails.
impl io::Write for Link {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.send(data);
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Makes one of the layers that each stream of a listener or a connect begins with.
#[derive(Clone)]
pub(crate) struct LayerFactory(Arc<dyn Fn() -> Box<dyn Layer> + Send + Sync>);

impl LayerFactory {
    pub fn new<L: Layer>(make: impl Fn() -> L + Send + Sync + 'static) -> Self {
        Self(Arc::new(move || Box::new(make())))
    }

    pub(super) fn make(&self) -> Result<Box<dyn Layer>, Error> {
        catch(&*self.0).map_err(|panic| Error::panic("making a layer", panic))
    }
}

impl fmt::Debug for LayerFactory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Layer")
    }
}
