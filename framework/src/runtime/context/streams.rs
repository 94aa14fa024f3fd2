//! Methods for streams.

use super::Scope;
use crate::base::endpoint::Endpoint;
use crate::base::error::{Error, Result};
use crate::base::id::{HandlerId, StreamId};
use crate::buffer::{LARGE, Owned};
use crate::driver::{ChunkSource, Output, Pipe, SentFile, TerminalSize};
use crate::mailbox::address::Address;
use crate::mailbox::shared::SystemMessage;
use crate::runtime::actors::OnWrite;
use crate::runtime::recorded::taped;
use crate::runtime::state::State;
use crate::stream::framing::{Framer, Framing};
use crate::stream::{Closed, ConnectOptions, Drained, Layer, StreamOptions, sources};
use std::any::{Any, TypeId};
use std::fs::File;
use std::io::Read;
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;

/// # Streams
///
/// Stream errors, including a failure to connect, are reported to [`on_close`](crate::Handler::on_close).
impl<A: ?Sized> Scope<'_, A> {
    /// Starts connecting, and returns the new stream's id immediately.
    ///
    /// A host name is resolved on another thread, and each of its addresses is tried. Writes are queued until
    /// [`on_connect`](crate::Handler::on_connect).
    ///
    /// Backpressure applies to the stream or producer that caused the current callback, if it has 16 connections open.
    /// Once such sources together have half of the process's descriptors, or it has 8,192, it is paused until some of
    /// its own have closed. If that takes 5 s it goes on and may open as many again. If such sources use up the
    /// descriptors all the same, new connections wait for one until their timeout.
    pub fn connect(&mut self, to: impl Into<Endpoint>) -> StreamId {
        self.connect_with(to, &ConnectOptions::new())
    }

    /// Like [`connect`](Self::connect), with options.
    pub fn connect_with(&mut self, to: impl Into<Endpoint>, options: &ConnectOptions) -> StreamId {
        let to = to.into();
        taped!(self.connect(to) => {
            let may_wait = self.state.may_wait_for_descriptor(self.key());
            let stream = self.state.streams.connect(self.me, to, options, may_wait);
            self.state.add_outbound(self.key(), stream);
            StreamId(stream)
        })
    }

    /// Adds an already connected socket to the loop, as a stream of this handler.
    ///
    /// The handler receives [`on_adopt`](crate::Handler::on_adopt). The stream counts as inbound for
    /// [backpressure](Self::write).
    pub fn adopt(&mut self, socket: TcpStream) -> Result<StreamId, Error> {
        taped!(self.adopt() => self.state.streams.adopt(self.me, socket).map(StreamId))
    }

    /// Makes a stream of standard input or output, a pipe, or anything else that can be read or written.
    ///
    /// The stream can be used immediately. A read-only stream closes at EOF, by default
    /// [after its tasks](Self::close_after_tasks). A write-only stream never receives `on_eof`.
    pub fn open_pipe(&mut self, pipe: impl Into<Pipe>) -> Result<StreamId, Error> {
        taped!(self.open_pipe() => self.state.streams.open_pipe(self.me, pipe.into().0, false).map(StreamId))
    }

    /// Sets the size of the pseudo-terminal whose master is this stream, such as a process's
    /// [terminal](crate::ProcessOptions::terminal). The program on it gets `SIGWINCH`.
    pub fn resize_terminal(&mut self, stream: StreamId, rows: u16, columns: u16) -> Result<(), Error> {
        let size = TerminalSize { rows, columns };
        let resize = |state: &State| {
            state.streams.get(stream.0).ok_or_else(|| Error::gone(stream))?;
            let resized = state.driver.resize_terminal(stream.0.index(), size);
            resized.map_err(|error| Error::io(format_args!("cannot resize {stream} as a terminal"), error))
        };
        taped!(self.resize_terminal(stream, u64::from(rows) << 16 | u64::from(columns)) => resize(self.state))
    }

    /// Removes a TCP socket from the loop, and returns it through `on_close`.
    ///
    /// The write queue is flushed first. `on_close` then receives the socket and any unread input as
    /// [`Released`](crate::CloseReason::Released). The stream must be connected and writable, and have no layers.
    pub fn release(&mut self, stream: StreamId) -> Result<(), Error> {
        taped!(self.release(stream) => self.state.streams.try_command(stream.0, |conn| conn.release()))
    }

    /// Makes `new_owner` the stream's owner, with its unread input, queue, framing, layers and state.
    /// The new owner gets [`on_adopt`](crate::Handler::on_adopt), and the former owner gets no more callbacks for it.
    /// A [`pause`](Self::pause) ends. If the stream was only [waiting for its tasks](Self::close_after_tasks) after an EOF,
    /// the new owner gets `on_eof` too.
    ///
    /// Returns an error if the new owner is [`Restarting`](crate::ErrorKind::Restarting). [`move_to`](Self::move_to)
    /// waits for the restart instead.
    pub fn hand_over(&mut self, stream: StreamId, new_owner: HandlerId) -> Result<(), Error> {
        taped!(self.hand_over(stream, new_owner) => {
            let is_running = self.state.actors.check_running(new_owner);
            is_running.and_then(|()| self.state.streams.hand_over(stream.0, new_owner.0.index()))
        })
    }

    /// Moves the stream to another handler, which may be on another loop.
    ///
    /// The stream keeps its unread input, its settings, what it has used of its rates, and its slot in a connection
    /// limit.
    ///
    /// The write queue is flushed first. The stream then closes on this side with the reason
    /// [`Moved`](crate::CloseReason::Moved). The new owner receives it in [`on_adopt`](crate::Handler::on_adopt), with
    /// a new id. The framing and the stream's state are not moved.
    ///
    /// Later writes to the old id are dropped, as after a close. So move a stream only once its tasks have answered.
    ///
    /// The stream must be a TCP or Unix connection that is connected and writable, and has no layers.
    pub fn move_to<M>(&mut self, stream: StreamId, new_owner: &Address<M>) -> Result<(), Error> {
        taped!(self.move_to(stream, new_owner.id()) => {
            self.state.streams.try_command(stream.0, |conn| conn.move_to(new_owner.shared()))
        })
    }

    /// Writes all of `data` to the stream, and queues what cannot be sent yet.
    ///
    /// Small writes are batched and sent together at the end of the turn.
    ///
    /// Backpressure is automatic in `on_read`, and for the results of the [tasks](Self#futures-requests-and-jobs) that
    /// a stream starts. If a write there leaves the write queue above its [high-water mark](StreamOptions::marks), the
    /// loop stops reading that stream until the queue drains. An outbound stream is never paused for its own write
    /// queue, because two peers could then deadlock.
    ///
    /// Timers and plain messages cannot be paused. If they add to the full queue of an accepted stream, that stream is
    /// not read until it drains. If messages leave a pipe or an outbound connection far behind, the streams and
    /// producers that they come from are paused. Anything else should continue from
    /// [`on_write`](crate::Handler::on_write), or it will reach the [queue limit](StreamOptions::queue_limit).
    #[inline]
    pub fn write(&mut self, stream: StreamId, data: impl AsRef<[u8]>) {
        if self.state.notes_writes() {
            self.write_taped(stream, data.as_ref());
        } else {
            self.state.streams.write(stream.0, data.as_ref());
        }
    }

    #[cold]
    fn write_taped(&mut self, stream: StreamId, data: &[u8]) {
        if self.lets_out(stream, Output::Write, data) {
            self.state.streams.write(stream.0, data);
        }
    }

    /// Like a [`write`](Self::write) to each of `streams`, which share one copy of `data`. Over TLS each has its own.
    pub fn write_to_each(&mut self, streams: impl IntoIterator<Item = StreamId>, data: impl AsRef<[u8]>) {
        let data = data.as_ref();
        if data.len() >= LARGE {
            let shared = Rc::<[u8]>::from(data);
            return self.let_out_each(streams, data, |cx, stream| cx.queue_owned(stream, shared.clone()));
        }
        let mut place = None;
        self.let_out_each(streams, data, |cx, stream| cx.state.streams.write_again(stream.0, data, &mut place));
    }

    /// A recorder takes `data` once, however many streams get it.
    #[inline(always)]
    fn let_out_each(
        &mut self,
        streams: impl IntoIterator<Item = StreamId>,
        data: &[u8],
        mut write: impl FnMut(&mut Self, StreamId),
    ) {
        for (count, stream) in streams.into_iter().enumerate() {
            let tape = &self.state.tape;
            let is_live =
                if count == 0 { tape.lets_out(stream, Output::Write, data) } else { tape.lets_out_again(stream, data) };
            if is_live {
                self.state.driver.note_output(stream, Output::Write, data);
                write(self, stream);
            }
        }
    }

    /// Records the output, if the loop is recorded. Returns `false` if the handler is being replayed, in which case the
    /// caller must not send the output.
    #[inline]
    pub(super) fn lets_out(&self, stream: StreamId, output: Output, data: &[u8]) -> bool {
        let is_live = self.state.tape.lets_out(stream, output, data);
        if is_live {
            self.state.driver.note_output(stream, output, data);
        }
        is_live
    }

    /// Like [`write`](Self::write), but takes ownership of `data`, and does not copy a buffer of 16 KiB or more.
    ///
    /// Many streams can share one buffer through an `Rc<[u8]>` or a similar type.
    ///
    /// If `data.as_ref()` later panics or returns a different length, the stream is aborted. This counts as a panic in
    /// this handler.
    pub fn write_owned(&mut self, stream: StreamId, data: impl AsRef<[u8]> + 'static) {
        let bytes = data.as_ref();
        if bytes.len() < LARGE {
            return self.write(stream, bytes);
        }
        if self.lets_out(stream, Output::Write, bytes) {
            self.queue_owned(stream, data);
        }
    }

    fn queue_owned(&mut self, stream: StreamId, data: impl AsRef<[u8]> + 'static) {
        let writer = self.state.actors.table().get(self.key()).map(|actor| actor.mailbox.clone());
        let data = Owned::new(data, move |panic| {
            // If the writer has stopped, the stream's `on_close` still tells of it.
            if let Some(writer) = &writer {
                let _ = writer.post(SystemMessage::BufferPanic(panic));
            }
        });
        if self.state.streams.with(stream.0, |conn| conn.write_owned(data)).is_none() {
            self.state.streams.writer().note_missed_write(stream.0);
        }
    }

    /// Like [`write`](Self::write), but also passes `tag` to the stream's top [layer](Layer::write_tagged), for example
    /// to give a message type.
    ///
    /// If there is no layer, or the layer does not recognize the tag's type, this is a plain write.
    pub fn write_tagged(&mut self, stream: StreamId, tag: impl Any + Copy, data: impl AsRef<[u8]>) {
        let data = data.as_ref();
        if self.state.notes_writes() {
            self.state.tape.note_tag(stream, &tag);
            if !self.lets_out(stream, Output::Write, data) {
                return;
            }
        }
        self.state.streams.encode(stream.0, Some(&tag), data);
    }

    /// Sends everything that `reader` yields, such as a file's contents, in order with the stream's other writes.
    ///
    /// The [job pool](crate::Builder::job_threads) reads 64 KiB at a time, as fast as the peer receives the data. Until
    /// it reaches EOF, the reader counts as 64 KiB in the write queue. If a read fails, the stream is aborted with that
    /// error.
    pub fn write_from(&mut self, stream: StreamId, reader: impl Read + Send + 'static) {
        if let Some(reader) = self.state.tape.lets_out_reader(stream, Box::new(reader)) {
            self.state.streams.command(stream.0, |conn| sources::add(conn, ChunkSource::Reader(reader)));
        }
    }

    /// Like [`write_from`](Self::write_from), for a file from its present position to its end.
    ///
    /// On Linux and macOS, a socket with no layers uses `sendfile`, which sends from the OS's cache without a copy.
    /// `sendfile` also runs on the job pool, so a slow disk never blocks the loop. A slow disk can delay the reset that
    /// [`abort`](Self::abort) sends.
    ///
    /// The OS may keep reading the file until the peer has received it, which can be after `on_close`. Do not write to
    /// the file during that time. To change it, replace it with a new file. If a truncation cuts off what is still to
    /// be sent, the stream is aborted with an error.
    pub fn send_file(&mut self, stream: StreamId, file: File) {
        taped!(self.send_file(stream, file) => {
            self.state.streams.command(stream.0, |conn| sources::add(conn, ChunkSource::File(SentFile::new(file))));
        });
    }

    /// Runs `code`, and returns a future to wait on if its writes cause backpressure.
    ///
    /// This gives any callback the backpressure that is automatic in `on_read`.
    ///
    /// Returns `None` unless the writes leave a queue above its high-water mark. The future completes when every such
    /// queue has drained, [stalled](StreamOptions::stall_time) or closed. Pause the source of the data until then. This
    /// lets backpressure propagate through messages and across loops.
    pub fn pace(&mut self, code: impl FnOnce(&mut Self)) -> Option<Drained> {
        let outer = self.state.streams.writer().begin_pacing();
        code(self);
        let pacing = self.state.streams.writer().end_pacing(outer);
        taped!(self.pace() => pacing.drained())
    }

    /// Returns a future that completes when everything written to the stream so far has been passed to the OS, or can
    /// no longer be sent.
    ///
    /// Returns `None` if nothing is queued. Unlike [`on_write`](crate::Handler::on_write), any handler can use it, and
    /// it need not wait for a moment when the queue is empty.
    pub fn flushed(&mut self, stream: StreamId) -> Option<Drained> {
        taped!(self.flushed(stream) => self.state.streams.with(stream.0, |conn| conn.flushed()).flatten())
    }

    /// Called by the default `on_write`, so that the loop stops making this empty callback for the stream. Does nothing
    /// unless `handler` is the owner's own type, since a handler that wraps it may have a real `on_write`.
    pub(crate) fn note_default_on_write(&mut self, handler: TypeId, stream: StreamId) {
        if let Some(owner) = self.state.owner_mut(stream.0).filter(|owner| owner.kind == handler) {
            owner.on_write = OnWrite::Nothing;
            self.state.streams.with(stream.0, |conn| conn.note_no_on_write());
        }
    }

    /// Returns whether the stream exists, has not failed and is not being closed. A stream that is still connecting is
    /// open.
    pub fn is_open(&self, stream: StreamId) -> bool {
        taped!(self.is_open(stream) => self.state.streams.get(stream.0).is_some_and(|stream| stream.is_open()))
    }

    /// Returns whether the stream accepts writes.
    ///
    /// This is `false` after a half-close or a failed write, even though the stream is still open for reading.
    pub fn can_write(&self, stream: StreamId) -> bool {
        taped!(self.can_write(stream) => self.state.streams.get(stream.0).is_some_and(|stream| stream.takes_writes()))
    }

    /// Returns the number of written bytes that have not been passed to the OS yet.
    ///
    /// Datagrams count only while the OS's send buffer is full.
    pub fn queued(&self, stream: StreamId) -> usize {
        taped!(self.queued(stream) => self.state.streams.queued(stream.0))
    }

    /// Returns the number of bytes that the OS has accepted but the peer has not received yet.
    ///
    /// An [`abort`](Self::abort) would discard these bytes. No callback reports when the number falls. Except for QUIC,
    /// it is always zero for a socket on Windows, which does not provide it. For a pipe with a thread, it is what is
    /// left of the write under way.
    pub fn in_transit(&self, stream: StreamId) -> usize {
        taped!(self.in_transit(stream) => self.state.streams.in_transit(stream.0))
    }

    /// Stops delivering input until [`resume`](Self::resume) is called, or the stream gets another owner. Frames that
    /// are already buffered are withheld too.
    ///
    /// A connection reset still closes a paused stream. It does so immediately, or after the
    /// [linger time](StreamOptions::linger) if there is undelivered input.
    pub fn pause(&mut self, stream: StreamId) {
        taped!(self.pause(stream) => _ = self.state.streams.with(stream.0, |conn| conn.set_paused(true)));
    }

    /// Resumes input after [`pause`](Self::pause). The stream stays paused if
    /// [the loop has also paused it](Self::has_backpressure).
    pub fn resume(&mut self, stream: StreamId) {
        taped!(self.resume(stream) => _ = self.state.streams.with(stream.0, |conn| conn.set_paused(false)));
    }

    /// Returns whether the loop itself has paused reading from the stream.
    ///
    /// The loop does so for a full write queue or mailbox, for the stream's [tasks](StreamOptions::task_limit) or its
    /// [rate limit](StreamOptions::read_rate), for the [`MemoryBudget`](crate::MemoryBudget), or for a shutdown. A lack
    /// of input then does not mean that the peer is idle.
    pub fn has_backpressure(&self, stream: StreamId) -> bool {
        taped!(self.has_backpressure(stream) => {
            self.state.streams.get(stream.0).is_some_and(|stream| stream.has_backpressure())
        })
    }

    /// Reports how many bytes the application currently buffers for this stream, for example inside a protocol library.
    ///
    /// Until its `on_close`, these bytes count like [a layer's buffers](Layer::buffered). They can cause the stream to
    /// be closed when a [`MemoryBudget`](crate::MemoryBudget) reaches its limit.
    pub fn set_buffered(&mut self, stream: StreamId, bytes: usize) {
        taped!(self.set_buffered(stream, bytes) => {
            self.state.streams.with(stream.0, |conn| conn.set_program_memory(bytes));
        });
    }

    /// Shuts down the write side of the stream (a half-close).
    ///
    /// The peer receives what was written, and then EOF. The stream closes once the peer has also finished sending.
    ///
    /// A UDP socket or a bidirectional [`Pipe`] cannot signal EOF to its peer.
    pub fn shutdown_write(&mut self, stream: StreamId) {
        if self.lets_out(stream, Output::ShutdownWrite, &[]) {
            self.state.streams.command(stream.0, |conn| conn.shutdown_write());
        }
    }

    /// Closes the stream after flushing its write queue. Further input is discarded, and further writes are ignored.
    ///
    /// `on_close` is called when the last byte has been passed to the OS. The loop then
    /// [lingers](StreamOptions::linger) on the socket, with no more callbacks. A stream that is still connecting does
    /// not receive `on_connect`.
    pub fn close(&mut self, stream: StreamId) {
        if self.lets_out(stream, Output::Close, &[]) {
            self.state.streams.command(stream.0, |conn| conn.close());
        }
    }

    /// Like [`close`](Self::close), once the [tasks](Self#futures-requests-and-jobs) that the stream has started have
    /// ended, and [`on_write`](crate::Handler::on_write) writes no more. This is the default
    /// [`on_eof`](crate::Handler::on_eof).
    ///
    /// If they send nothing for the [flush timeout](StreamOptions::flush_timeout), the stream closes without them. After
    /// a WebSocket's close frame, whose sender waits for ours, they get only the [linger time](StreamOptions::linger).
    /// If a job or a request is given up in either way, `on_close` gets an error, and the peer sees one too.
    ///
    /// An outbound stream waits for the futures and producers that came with its connection only while they keep it
    /// sending.
    pub fn close_after_tasks(&mut self, stream: StreamId) {
        taped!(self.close_after_tasks(stream) => {
            let has_on_write = self.state.has_on_write(stream.0);
            self.state.streams.with(stream.0, |conn| conn.close_after_tasks(has_on_write));
        });
    }

    /// Like [`close`](Self::close), but `on_close` receives `error`. The peer still sees a clean end.
    pub fn close_with_error(&mut self, stream: StreamId, error: Error) {
        if self.lets_out(stream, Output::Close, &[]) {
            self.state.streams.command(stream.0, |conn| conn.close_with(error));
        }
    }

    /// Discards the queue and resets the connection. The peer of a pipe or a Unix socket may see a plain EOF.
    pub fn abort(&mut self, stream: StreamId) {
        if self.lets_out(stream, Output::Abort, &[]) {
            self.state.streams.with(stream.0, |conn| conn.abort());
        }
    }

    /// Changes the stream's settings, as in `cx.configure(stream, |options| options.nodelay(true))`.
    ///
    /// Changing a timeout restarts it. A changed stall time still counts from when the queue filled.
    ///
    /// A stream that has ended gives [`Gone`](crate::ErrorKind::Gone), so in `on_message` or `on_timer` a `?` on the
    /// result would fail the whole handler.
    pub fn configure(
        &mut self,
        stream: StreamId,
        change: impl FnOnce(StreamOptions) -> StreamOptions,
    ) -> Result<(), Error> {
        let gone = || Err(Error::gone(stream));
        taped!(
            self.configure(stream) => self.state.streams.with(stream.0, |conn| conn.configure(change)).unwrap_or_else(gone),
            // It is the handler's code, which may change the handler or panic.
            in_replay => if !self.state.tape.is_next_answer_gone() { _ = change(StreamOptions::new()) }
        )
    }

    /// Sets how input is split into frames, starting at the next undelivered byte.
    pub fn set_framing(&mut self, stream: StreamId, framing: impl Framing) {
        taped!(self.set_framing(stream, *std::any::type_name_of_val(&framing)) => {
            self.state.streams.with(stream.0, |conn| conn.set_framing(Some(Framer::new(framing))));
        });
    }

    /// Removes the framing. Input is delivered as it arrives, starting at the next undelivered byte.
    pub fn clear_framing(&mut self, stream: StreamId) {
        taped!(self.clear_framing(stream) => _ = self.state.streams.with(stream.0, |conn| conn.set_framing(None)));
    }

    /// Adds `layer` on top of the stream's existing layers. It applies from the next undelivered byte and the next
    /// write. While a [`write_from`](Self::write_from) or `send_file` is under way, it closes the stream with an error
    /// instead, so wait for `on_write`.
    pub fn add_layer(&mut self, stream: StreamId, layer: impl Layer) {
        taped!(self.add_layer(stream, *std::any::type_name_of_val(&layer)) => {
            self.state.streams.command(stream.0, |conn| conn.add_layer(Box::new(layer)));
        });
    }

    /// Whether the stream is connected, and its [`on_handshake`](crate::Handler::on_handshake) is yet to come.
    pub fn is_handshaking(&self, stream: StreamId) -> bool {
        taped!(self.is_handshaking(stream) => {
            self.state.streams.get(stream.0).is_some_and(|stream| stream.is_handshaking())
        })
    }

    /// The stream's topmost layer of type `L`.
    pub fn layer<L: Layer>(&self, stream: StreamId) -> Option<&L> {
        self.state.tape.layer(&self.state.streams, stream)
    }

    /// Returns the stream's local address. It is available only while the stream has a socket.
    pub fn local_addr(&self, stream: StreamId) -> Result<SocketAddr, Error> {
        taped!(self.local_addr(stream) => self.state.streams.local_addr(stream.0))
    }

    /// Returns the peer's address. Once the stream has connected, this also works after a reset and in `on_close`.
    pub fn peer_addr(&self, stream: StreamId) -> Result<SocketAddr, Error> {
        taped!(self.peer_addr(stream) => self.state.streams.peer_addr(stream.0))
    }

    /// Does what the default [`on_close`](crate::Handler::on_close) does. Call it from your own `on_close`.
    ///
    /// It logs why the stream closed. If output to stdout or a [`Pipe::writer`] was lost, it also makes
    /// [`run`](crate::EventLoop::run) fail. A reader that has left, as `head` does, is no loss.
    pub fn log_close(&self, stream: StreamId, closed: &Closed) {
        self.state.streams.log_close(stream, closed);
    }
}
