//! Layers: protocols such as TLS that sit between a stream's socket and its handler.

use super::framing::Frame;
use crate::base::error::{Error, ErrorKind, Result, catch};
use crate::driver::SharedDriver;
use std::any::{Any, type_name};
use std::net::SocketAddr;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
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
    /// `on_read`. A call that fails delivers nothing, so take one record a call if the good ones before a bad one
    /// count. The default implementation passes all input on.
    fn read(&mut self, link: &mut Link, input: &[u8]) -> Result<usize> {
        link.deliver(input);
        Ok(input.len())
    }

    /// Like [`read`](Self::read), for a layer that works in place to avoid a copy. The default implementation calls that.
    ///
    /// Changes to input that is left unconsumed are kept. After a [`Message`](Decoded::Message) that ends the input, the
    /// next call may wait for more.
    fn decode(&mut self, link: &mut Link, input: &mut [u8]) -> Result<Decoded> {
        self.read(link, input).map(Decoded::Consumed)
    }

    /// Encodes all the data of one write.
    fn write(&mut self, link: &mut Link, data: &[u8]) -> Result;

    /// Encodes one [tagged write](crate::Scope::write_tagged). By default the tag is ignored.
    fn write_tagged(&mut self, link: &mut Link, tag: &dyn Any, data: &[u8]) -> Result {
        self.write(link, data)
    }

    /// Returns whether the loop may merge untagged writes, because this layer ignores their boundaries, as TLS does.
    ///
    /// This is called once, before `start`.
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
    /// Input that `read` leaves unconsumed is counted already. The loop asks after a stream's reads and writes of one turn,
    /// unless those only [decoded](Self::decode) whole messages in place.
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

    /// Returns what a handler can see of the layer through [`Scope::layer`](crate::Scope::layer), for a replay that does
    /// not run the layer. Leave out its keys.
    fn save_view(&self) -> Option<Vec<u8>> {
        None
    }

    /// Makes a layer that shows what [`save_view`](Self::save_view) returned. It never reads or writes.
    fn restore_view(view: &[u8]) -> Option<Self>
    where
        Self: Sized,
    {
        None
    }

    /// Returns whether the layer has finished its handshake. Once it has, the loop does not ask again.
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
    /// If it does, the loop relies on [`finish`](Self::finish) to tell the peer of a failure, and sends no reset. Also,
    /// after the peer's closing message, the stream waits for its tasks only for the
    /// [linger time](crate::StreamOptions::linger).
    fn has_closing_handshake(&self) -> bool {
        false
    }

    /// Called when there will be no more writes. Send any closing message here, unless the output is
    /// [cut short](Link::is_cut_short) and the message would make it look whole. An error fails the stream, which
    /// ends in a reset unless a layer [has a closing handshake](Self::has_closing_handshake).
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

/// What [`Layer::decode`] did with its input.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Decoded {
    /// It consumed this many bytes, as [`read`](Layer::read) does.
    Consumed(usize),
    /// It decoded the first message in place, in `input`. The payload is delivered as if by [`Link::deliver_message`].
    Message(Frame),
}

/// The tag of a write. Its type is `Copy`, so dropping it runs none of users' code.
pub(crate) trait Tag: Any {
    /// For a write that has to wait.
    fn boxed(&self) -> Box<dyn Tag>;
}

impl<T: Any + Copy> Tag for T {
    fn boxed(&self) -> Box<dyn Tag> {
        Box::new(*self)
    }
}

impl dyn Layer {
    #[inline(always)]
    pub(super) fn encode(&mut self, link: &mut Link, tag: Option<&dyn Tag>, data: &[u8]) -> Result {
        match tag {
            None => self.write(link, data),
            Some(tag) if link.side.recorded.is_some() => self.encode_recorded(link, tag, data),
            Some(tag) => self.write_tagged(link, tag, data),
        }
    }

    /// A replay cannot compare tags, so it compares what they are encoded to.
    #[cold]
    fn encode_recorded(&mut self, link: &mut Link, tag: &dyn Tag, data: &[u8]) -> Result {
        let start = link.down.len();
        self.write_tagged(link, tag, data)?;
        if let Some(driver) = link.side.recorded.as_ref().filter(|_| self.is_deterministic()) {
            driver.note_tagged(&link.down[start..]);
        }
        Ok(())
    }
}

/// The handle through which a [`Layer`] passes input to the handler and output to the peer.
pub struct Link<'a> {
    /// It may begin with the output of other streams.
    pub(super) down: &'a mut Vec<u8>,
    pub(super) side: &'a mut Side,
}

/// All that passes between a layer and the loop, besides output.
#[derive(Default)]
pub(super) struct Side {
    pub up: Vec<u8>,
    pub requests: Option<Requests>,
    pub is_cut_short: bool,
    pub peer: Option<SocketAddr>,
    pub random: fastrand::Rng,
    /// The driver, if it records or replays.
    pub recorded: Option<SharedDriver>,
}

impl Side {
    /// The latest call has done nothing but send, and consume.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        self.requests.is_none() && self.up.is_empty()
    }
}

/// What a layer can ask of the loop. Few calls do, so these are kept together behind one check.
#[derive(Default, Clone, Copy)]
pub(super) struct Requests {
    pub has_empty_message: bool,
    pub has_input_ended: bool,
    pub wants_removal: bool,
    pub peer: Option<SocketAddr>,
}

impl Link<'_> {
    fn requests(&mut self) -> &mut Requests {
        self.side.requests.get_or_insert_default()
    }

    /// Passes decoded input towards the handler.
    #[inline]
    pub fn deliver(&mut self, data: &[u8]) {
        self.side.up.extend_from_slice(data);
    }

    /// Like [`deliver`](Self::deliver), but a handler without a framing gets its `on_read` even if `message` is empty.
    /// Deliver one message in each call of [`read`](Layer::read), since all that a call delivers is joined.
    pub fn deliver_message(&mut self, message: &[u8]) {
        self.deliver(message);
        if self.side.up.is_empty() || self.side.requests.is_some() {
            self.requests().has_empty_message = self.side.up.is_empty();
        }
    }

    /// Passes encoded output towards the peer.
    #[inline(always)]
    pub fn send(&mut self, data: &[u8]) {
        // Fast path for a two-byte frame header, which avoids a call to `memcpy`.
        if let &[first, second] = data {
            self.down.push(first);
            self.down.push(second);
        } else {
            self.down.extend_from_slice(data);
        }
    }

    /// Like [`send`](Self::send), without the copy: lends `most` bytes of the output to `fill`, and sends as many of them
    /// as that returns.
    pub fn send_with<E>(&mut self, most: usize, fill: impl FnOnce(&mut [u8]) -> Result<usize, E>) -> Result<(), E> {
        let start = self.down.len();
        self.down.resize(start + most, 0);
        let filled = panic::catch_unwind(AssertUnwindSafe(|| fill(&mut self.down[start..])));
        // Drop the bytes if `fill` failed, since they may be half written. The loop sends a layer's output even after
        // an error.
        self.down.truncate(start + if let Ok(Ok(len)) = filled { len.min(most) } else { 0 });
        filled.unwrap_or_else(|payload| panic::resume_unwind(payload)).map(drop)
    }

    /// Reports that the peer has signalled EOF in this layer's protocol. The handler receives `on_eof`.
    pub fn end_input(&mut self) {
        self.requests().has_input_ended = true;
    }

    /// In [`finish`](Layer::finish), returns whether the output may end in the middle of a reply.
    pub fn is_cut_short(&self) -> bool {
        self.side.is_cut_short
    }

    /// In [`start`](Layer::start), or in [`read`](Layer::read) before the layer is ready, returns the stream's
    /// [`peer_addr`](crate::Scope::peer_addr), if it has one.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.side.peer
    }

    /// Sets the stream's [`peer_addr`](crate::Scope::peer_addr), for example to the client address reported by a proxy.
    ///
    /// The connection then counts against the listener's
    /// [limit for that address](crate::ListenOptions::limit_per_proxied_address). The stream is closed if that limit is
    /// already reached.
    pub fn set_peer_addr(&mut self, address: SocketAddr) {
        self.requests().peer = Some(address);
    }

    /// Returns a random number, like [`Scope::random`](crate::Scope::random). It is reproducible in a simulation or a
    /// replay. Never use it for secrets.
    pub fn random(&mut self, range: Range<u64>) -> u64 {
        if range.is_empty() { range.start } else { self.side.random.u64(range) }
    }

    /// Tells the loop that this layer will pass all further bytes through unchanged, so it can be removed.
    ///
    /// The loop removes the layer once it is ready and its delivered input has been consumed. Until then, the layer is
    /// called as usual. The last layer also stays until [`on_handshake`](crate::Handler::on_handshake) has returned.
    ///
    /// So for a stream that is to be [moved](crate::Scope::move_to) or released, consume only the handshake, deliver
    /// nothing, and move the stream in its first `on_read`.
    pub fn remove_layer(&mut self) {
        self.requests().wants_removal = true;
    }
}

impl fmt::Debug for Link<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").finish_non_exhaustive()
    }
}

/// Writing is [sending](Link::send), and never fails.
impl io::Write for Link<'_> {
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
