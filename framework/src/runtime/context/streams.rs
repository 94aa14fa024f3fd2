//! Methods for streams.

use super::Scope;
use crate::base::endpoint::Endpoint;
use crate::base::error::{Error, Result};
use crate::base::id::{HandlerId, StreamId};
use crate::buffer::{LARGE, Owned};
use crate::driver::{ChunkSource, Pipe, TerminalSize};
use crate::mailbox::address::Address;
use crate::mailbox::shared::SystemMessage;
use crate::stream::close::Closed;
use crate::stream::flow::pacing::Drained;
use crate::stream::kind::{self, pipe, socket};
use crate::stream::options::{ConnectOptions, StreamOptions};
use crate::stream::pipeline::framing::{Framer, Framing};
use crate::stream::pipeline::layer::Layer;
use std::any::{Any, TypeId};
use std::fs::File;
use std::io::Read;
use std::net::{SocketAddr, TcpStream};

/// # Streams
///
/// Whatever goes wrong with a stream, connecting included, arrives in [`on_close`](crate::Handler::on_close).
impl<A: ?Sized> Scope<'_, A> {
    /// Starts a connection, and returns at once. A name is looked up off the loop, and every address is tried.
    /// Writes are queued until [`on_connect`](crate::Handler::on_connect).
    pub fn connect(&mut self, to: impl Into<Endpoint>) -> StreamId {
        self.connect_with(to, &ConnectOptions::new())
    }

    /// Like [`connect`](Self::connect), with options.
    pub fn connect_with(&mut self, to: impl Into<Endpoint>, options: &ConnectOptions) -> StreamId {
        StreamId(kind::connect(&mut self.state.streams, self.me, to.into(), options))
    }

    /// Takes over a connected socket made elsewhere. It arrives in [`on_adopt`](crate::Handler::on_adopt), and counts
    /// as inbound for [backpressure](Self::write).
    pub fn adopt(&mut self, socket: TcpStream) -> Result<StreamId, Error> {
        socket::adopt(&mut self.state.streams, self.me, socket).map(StreamId)
    }

    /// Makes a stream of standard input or output, a pipe, or anything else that can be read or written.
    ///
    /// It is ready at once. One that is only read closes at its EOF, and one that is only written has no `on_eof`.
    pub fn open_pipe(&mut self, pipe: impl Into<Pipe>) -> Result<StreamId, Error> {
        pipe::open(&mut self.state.streams, self.me, pipe.into().0).map(StreamId)
    }

    /// Sets the size of the pseudo-terminal whose master is this stream, such as a process's
    /// [terminal](crate::ProcessOptions::terminal). The program on it gets `SIGWINCH`.
    pub fn resize_terminal(&mut self, stream: StreamId, rows: u16, columns: u16) -> Result<(), Error> {
        self.state.streams.get(stream.0).ok_or_else(|| Error::gone(stream))?;
        let resized = self.state.driver.resize_terminal(stream.0.index(), TerminalSize { rows, columns });
        resized.map_err(|error| Error::io(format_args!("cannot resize {stream} as a terminal"), error))
    }

    /// Gives a TCP socket up. Once the queue is flushed, it and any unread input arrive in `on_close` as
    /// [`Released`](crate::CloseReason::Released). The stream must be connected, writable and without layers.
    pub fn release(&mut self, stream: StreamId) -> Result<(), Error> {
        self.state.streams.try_command(stream.0, |conn| conn.release())
    }

    /// Makes `new_owner` the stream's owner, with its unread input, queue, framing, layers and state.
    /// The new owner gets [`on_adopt`](crate::Handler::on_adopt), and the former owner gets no more callbacks for it.
    ///
    /// A new owner that is [`Restarting`](crate::ErrorKind::Restarting) cannot take it, where [`move_to`](Self::move_to)
    /// would wait.
    pub fn hand_over(&mut self, stream: StreamId, new_owner: HandlerId) -> Result<(), Error> {
        self.state.actors.check_running(new_owner)?;
        self.state.streams.hand_over(stream.0, new_owner.0.index())
    }

    /// Sends the stream to a handler on any loop, with its unread input, settings and place under a connection limit.
    ///
    /// Once the queue is flushed the stream ends here, as [`Moved`](crate::CloseReason::Moved), and arrives in the new owner's
    /// [`on_adopt`](crate::Handler::on_adopt) under a new id. Its framing and state stay behind. It must be a TCP or
    /// Unix connection that is connected, writable and without layers.
    pub fn move_to<M>(&mut self, stream: StreamId, new_owner: &Address<M>) -> Result<(), Error> {
        self.state.streams.try_command(stream.0, |conn| conn.move_to(new_owner.shared()))
    }

    /// Sends all of `data`, now or later. Small writes are gathered and go out together at the end of the turn.
    ///
    /// If this is called from a stream's `on_read` and leaves the queue above its [high mark](StreamOptions::marks),
    /// the stream being read is paused until the queue drains. An outbound stream never pauses itself, or two peers
    /// could deadlock. Other callbacks cannot be paused, so a producer should write again from
    /// [`on_write`](crate::Handler::on_write), or it will run into the [limit](StreamOptions::queue_limit).
    #[inline]
    pub fn write(&mut self, stream: StreamId, data: impl AsRef<[u8]>) {
        self.state.streams.write(stream.0, data.as_ref());
    }

    /// Like [`write`](Self::write), but a buffer of 16 KiB or more is kept, not copied. With an `Rc<[u8]>` or the
    /// like, many streams can share one.
    ///
    /// If its `as_ref` panics or changes its length later, the stream is aborted, and that is a panic of this handler's.
    pub fn write_owned(&mut self, stream: StreamId, data: impl AsRef<[u8]> + 'static) {
        let bytes = data.as_ref();
        if bytes.len() < LARGE {
            return self.write(stream, bytes);
        }
        let writer = self.state.actors.table().get(self.key()).map(|actor| actor.mailbox.clone());
        let data = Owned::new(data, move |panic| {
            // If the writer has stopped, the stream's `on_close` still tells of it.
            if let Some(writer) = &writer {
                let _ = writer.post(SystemMessage::BufferPanic(panic));
            }
        });
        self.state.streams.with(stream.0, |conn| conn.write_owned(data));
    }

    /// Like [`write`](Self::write), with a word for the stream's top [layer](Layer::write_tagged), such as the kind of a
    /// message. If there is no layer, or it does not know the tag's type, this is a plain write.
    pub fn write_tagged(&mut self, stream: StreamId, tag: impl Any + Copy, data: impl AsRef<[u8]>) {
        self.state.streams.with(stream.0, |conn| conn.write_tagged(&tag, data.as_ref()));
    }

    /// Sends all that `reader` gives, such as a file, in its place among the stream's writes.
    ///
    /// The [job pool](crate::Builder::job_threads) reads 64 KiB at a time, as the peer takes it, and until its end the
    /// reader counts as that much in the queue. If it fails, the stream is aborted with its error.
    pub fn write_from(&mut self, stream: StreamId, reader: impl Read + Send + 'static) {
        self.state.streams.command(stream.0, |conn| conn.write_from(ChunkSource::Reader(Box::new(reader))));
    }

    /// Like [`write_from`](Self::write_from), for a file from its present position to its end.
    ///
    /// On Linux and macOS, on a socket with no layers, the OS sends it from its cache with no copy (`sendfile`). That too
    /// runs on the job pool, so a slow disk never holds up the loop, though it can delay the reset of an
    /// [`abort`](Self::abort).
    ///
    /// The OS may read the file until the peer has it, which
    /// can be after `on_close`. To change it meanwhile, replace it with a new file, and do not write to this one.
    pub fn send_file(&mut self, stream: StreamId, file: File) {
        self.state.streams.command(stream.0, |conn| conn.write_from(ChunkSource::File(file)));
    }

    /// Gives the writes of `code` the backpressure that those of an `on_read` have.
    ///
    /// If they leave any queue above its high mark, this returns a future that ends when each of those has drained,
    /// [stalled](StreamOptions::stall_time) or closed. Until then, hold back whoever supplies the data. That carries
    /// backpressure through messages and across loops.
    pub fn pace(&mut self, code: impl FnOnce(&mut Self)) -> Option<Drained> {
        let outer = self.state.streams.writer().begin_pacing();
        code(self);
        self.state.streams.writer().end_pacing(outer)
    }

    /// A future that ends once all that is written to the stream has gone to the operating system, or never will.
    /// `None` if nothing is queued. It is [`on_write`](crate::Handler::on_write) for one occasion, and for any handler.
    pub fn flushed(&mut self, stream: StreamId) -> Option<Drained> {
        self.state.streams.with(stream.0, |conn| conn.flushed())?
    }

    /// Spares the stream further calls that would do nothing, unless `handler` is only part of its owner.
    pub(crate) fn note_default_on_write(&mut self, handler: TypeId, stream: StreamId) {
        let owner = self.state.streams.owner(stream.0).map(|owner| self.state.actors.key_at(owner));
        if owner.and_then(|owner| self.state.actors.table().get(owner)).is_some_and(|owner| owner.kind == handler) {
            self.state.streams.with(stream.0, |conn| conn.set_wants_on_write(false));
        }
    }

    /// Whether the stream exists, and has neither failed nor been told to end. It may still be connecting.
    pub fn is_open(&self, stream: StreamId) -> bool {
        self.state.streams.get(stream.0).is_some_and(|stream| stream.is_open())
    }

    /// Whether a write would be taken. After a half-close or a failed write it is not, though the stream is open for input.
    pub fn can_write(&self, stream: StreamId) -> bool {
        self.state.streams.get(stream.0).is_some_and(|stream| stream.takes_writes())
    }

    /// How many written bytes have not gone to the operating system yet. Datagrams count only while it has no room.
    pub fn queued(&self, stream: StreamId) -> usize {
        self.state.streams.queued(stream.0)
    }

    /// How many bytes the operating system has taken but the peer has not, all of which an [`abort`](Self::abort) would
    /// destroy. No event tells when this falls. Windows does not say, and there it is zero.
    pub fn in_transit(&self, stream: StreamId) -> usize {
        self.state.streams.in_transit(stream.0)
    }

    /// Delivers no more input, not even frames that have been read, until [`resume`](Self::resume).
    ///
    /// A reset still ends the stream: at once, or after the [linger time](StreamOptions::linger) if it has input left.
    pub fn pause(&mut self, stream: StreamId) {
        self.state.streams.with(stream.0, |conn| conn.set_paused(true));
    }

    /// Undoes [`pause`](Self::pause). It does not lift a pause that is [the loop's own](Self::is_held_back).
    pub fn resume(&mut self, stream: StreamId) {
        self.state.streams.with(stream.0, |conn| conn.set_paused(false));
    }

    /// Whether the loop has paused the stream: for a full queue or mailbox, for its [rate](StreamOptions::read_rate), or for
    /// the [`MemoryBudget`](crate::MemoryBudget). Its silence then says nothing about its peer.
    pub fn is_held_back(&self, stream: StreamId) -> bool {
        self.state.streams.get(stream.0).is_some_and(|stream| stream.is_held_back())
    }

    /// Says how many bytes the program now holds on this stream's account, as in a protocol library's own buffers.
    ///
    /// They count like [a layer's](Layer::buffered) until the stream ends, so at the limit of a
    /// [`MemoryBudget`](crate::MemoryBudget) it can be closed for them.
    pub fn set_buffered(&mut self, stream: StreamId, bytes: usize) {
        self.state.streams.with(stream.0, |conn| conn.set_program_memory(bytes));
    }

    /// Half-closes: the peer gets what was written, then EOF. The stream closes once the peer has finished too.
    ///
    /// A UDP socket, or a [`Pipe`] that works in both directions, has no way to tell its peer.
    pub fn shutdown_write(&mut self, stream: StreamId) {
        self.state.streams.command(stream.0, |conn| conn.shutdown_write());
    }

    /// Delivers what was written, and then closes. From now on input is discarded and writes are ignored.
    ///
    /// `on_close` comes when the last byte has gone to the operating system. The loop then
    /// [lingers](StreamOptions::linger) alone. A stream that is still connecting gets no `on_connect`.
    pub fn close(&mut self, stream: StreamId) {
        self.state.streams.command(stream.0, |conn| conn.close());
    }

    /// Like [`close`](Self::close), but `on_close` gets `error`, as it does when a callback about the stream returns one.
    pub fn close_with(&mut self, stream: StreamId, error: Error) {
        self.state.streams.command(stream.0, |conn| conn.close_with(error));
    }

    /// Discards the queue and resets the connection. The peer of a pipe or a Unix socket may see a plain EOF.
    pub fn abort(&mut self, stream: StreamId) {
        self.state.streams.with(stream.0, |conn| conn.abort());
    }

    /// Changes the stream's settings, as in `cx.configure(stream, |options| options.nodelay(true))`.
    pub fn configure(
        &mut self,
        stream: StreamId,
        change: impl FnOnce(StreamOptions) -> StreamOptions,
    ) -> Result<(), Error> {
        self.state.streams.with(stream.0, |conn| conn.configure(change)).unwrap_or_else(|| Err(Error::gone(stream)))
    }

    /// Cuts the input into frames, from the next undelivered byte on.
    pub fn set_framing(&mut self, stream: StreamId, framing: impl Framing) {
        self.state.streams.with(stream.0, |conn| conn.set_framing(Some(Framer::new(framing))));
    }

    /// Goes back to delivering bytes as they come, from the next undelivered byte on.
    pub fn clear_framing(&mut self, stream: StreamId) {
        self.state.streams.with(stream.0, |conn| conn.set_framing(None));
    }

    /// Puts `layer` on top of the stream's others, for the next undelivered byte and the next write on.
    pub fn add_layer(&mut self, stream: StreamId, layer: impl Layer) {
        self.state.streams.command(stream.0, |conn| conn.add_layer(Box::new(layer)));
    }

    /// Whether the stream is connected, and its [`on_handshake`](crate::Handler::on_handshake) is yet to come.
    pub fn is_handshaking(&self, stream: StreamId) -> bool {
        self.state.streams.get(stream.0).is_some_and(|stream| stream.is_handshaking())
    }

    /// The stream's topmost layer of type `L`.
    pub fn layer<L: Layer>(&self, stream: StreamId) -> Option<&L> {
        self.state.streams.get(stream.0)?.layer()
    }

    /// The IP address of this end, while the stream has a socket.
    pub fn local_addr(&self, stream: StreamId) -> Result<SocketAddr, Error> {
        self.state.streams.local_addr(stream.0)
    }

    /// The IP address of the other end. Once connected it is remembered, through a reset and in `on_close`.
    pub fn peer_addr(&self, stream: StreamId) -> Result<SocketAddr, Error> {
        self.state.streams.peer_addr(stream.0)
    }

    /// Logs a stream's end as the default [`on_close`](crate::Handler::on_close) does, for a handler that has its own.
    pub fn log_close(&self, stream: StreamId, closed: &Closed) {
        closed.log(stream, self.state.streams.peer(stream.0));
    }

    /// Keeps `state` with the stream, in place of any other of its type. It is dropped after `on_close`.
    ///
    /// A stream holds one value of each type, so a helper with a private type cannot disturb a handler's.
    pub fn set_state<T: 'static>(&mut self, stream: StreamId, state: T) {
        if let Some(extensions) = self.state.streams.extensions_mut(stream.0) {
            match extensions.get_mut() {
                Some(old) => *old = state,
                None => extensions.add(Box::new(state)),
            }
        }
    }

    /// The stream's state of type `T`.
    pub fn state<T: 'static>(&self, stream: StreamId) -> Option<&T> {
        self.state.streams.extensions(stream.0)?.get()
    }

    /// The same, to change. To use the context meanwhile, use [`with_state`](Self::with_state).
    pub fn state_mut<T: 'static>(&mut self, stream: StreamId) -> Option<&mut T> {
        self.state.streams.extensions_mut(stream.0)?.get_mut()
    }

    /// Lends the stream's [state](Scope::set_state) beside the context, so that `code` can use both.
    /// `None` if the stream has no state of type `T`.
    ///
    /// The state is taken out meanwhile, so inside `code` the context finds none of that type on that stream.
    pub fn with_state<T: 'static, R>(
        &mut self,
        stream: StreamId,
        code: impl FnOnce(&mut T, &mut Self) -> R,
    ) -> Option<R> {
        let mut state = self.state.streams.extensions_mut(stream.0)?.take()?;
        let result = code(&mut state, self);
        // If `code` set another of the type, that one stands.
        if let Some(extensions) =
            self.state.streams.extensions_mut(stream.0).filter(|extensions| extensions.get::<T>().is_none())
        {
            extensions.add(state);
        }
        Some(result)
    }
}
