//! The trait that users implement.

use super::context::Context;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::{HandlerId, ListenerId, ProcessId, StreamId, TimerId, WatchId};
use crate::driver::Signal;
use crate::source::watch::Readiness;
use crate::stream::close::Closed;
use std::any::TypeId;
use std::net::SocketAddr;
use std::process::ExitStatus;

/// Where the error in [`on_error`](Handler::on_error) arose.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorOrigin {
    /// It could not accept.
    Listener(ListenerId),
    /// A UDP socket could not send or receive a datagram, or its `on_datagram` failed.
    Stream(StreamId),
}

/// Gets a callback for each event. `M` is the type of the messages it takes.
///
/// Callbacks never nest, and all run on the loop's thread, so a handler need not be `Send` and must not block.
///
/// # Errors and panics
///
/// An `Err` costs the smallest thing it can. From a callback about a stream, other than `on_close`, it closes that
/// stream, after flushing it, and becomes the reason that `on_close` gets. From any other it fails the handler, which
/// is then stopped. A panic fails the handler too, but it gets no more callbacks and its open streams are aborted.
///
/// A child's failure goes to its parent's [`on_child_stop`](Self::on_child_stop). That of a top-level handler shuts
/// the loop down, and comes back from [`EventLoop::run`](crate::EventLoop::run).
#[allow(unused_variables)]
pub trait Handler<M = ()>: 'static {
    /// The first callback.
    fn on_start(&mut self, cx: &mut Context<M>) -> Result {
        Ok(())
    }

    /// One of this handler's listeners accepted `stream`, or another's [dealt](crate::ListenOptions::deal_to) it here.
    fn on_accept(&mut self, cx: &mut Context<M>, stream: StreamId, listener: ListenerId) -> Result {
        Ok(())
    }

    /// An outbound stream has connected. If it cannot, it gets `on_close` instead. A QUIC connection gets this at both ends.
    fn on_connect(&mut self, cx: &mut Context<M>, stream: StreamId) -> Result {
        Ok(())
    }

    /// `stream` was [adopted](crate::Scope::adopt), [handed over](crate::Scope::hand_over) or
    /// [moved](crate::Scope::move_to) here, with its unread input.
    fn on_adopt(&mut self, cx: &mut Context<M>, stream: StreamId) -> Result {
        Ok(())
    }

    /// The stream's [layers](crate::Layer) have finished their handshakes, so what they agreed on can be asked. It comes
    /// before any input. There is no need to wait for it before writing.
    fn on_handshake(&mut self, cx: &mut Context<M>, stream: StreamId) -> Result {
        Ok(())
    }

    /// Some bytes arrived, or one whole frame if the stream has a [framing](crate::framing).
    fn on_read(&mut self, cx: &mut Context<M>, stream: StreamId, data: &[u8]) -> Result {
        Ok(())
    }

    /// The framing refused the input, or `on_read` returned a [`BadMessage`](ErrorKind::BadMessage). The stream can still
    /// be answered here, and then closes with `error`.
    fn on_bad_frame(&mut self, cx: &mut Context<M>, stream: StreamId, error: &Error) -> Result {
        Ok(())
    }

    /// Everything written to `stream` has gone to the operating system, so a producer can write more.
    fn on_write(&mut self, cx: &mut Context<M>, stream: StreamId) -> Result {
        cx.note_default_on_write(TypeId::of::<Self>(), stream);
        Ok(())
    }

    /// The peer has finished sending. By default the stream is closed.
    fn on_eof(&mut self, cx: &mut Context<M>, stream: StreamId) -> Result {
        cx.close(stream);
        Ok(())
    }

    /// The last callback about `stream`, however it ended. By default the reason is logged.
    fn on_close(&mut self, cx: &mut Context<M>, stream: StreamId, closed: Closed) -> Result {
        cx.log_close(stream, &closed);
        Ok(())
    }

    /// A [UDP socket](crate::Scope::bind_udp) or a QUIC connection has received one whole datagram. An `Err` goes to `on_error`.
    fn on_datagram(&mut self, cx: &mut Context<M>, socket: StreamId, from: SocketAddr, data: &[u8]) -> Result {
        Ok(())
    }

    /// A [child process](crate::Scope::spawn_process) has ended, and its output has been delivered.
    ///
    /// If a grandchild holds a pipe open, this comes once that has been silent for 250 ms, or has brought 2 MiB more.
    /// After a [kill](crate::Scope::kill_process) it waits as briefly for a pipe that is paused.
    /// `status` is an error only if other code took it, as ignoring `SIGCHLD` does. By default that is logged.
    fn on_exit(&mut self, cx: &mut Context<M>, process: ProcessId, status: Result<ExitStatus, Error>) -> Result {
        if let Some(error) = status.err() {
            log::warn!("{error}");
        }
        Ok(())
    }

    /// A [watched](crate::Scope::watch) descriptor is ready. This is a hint: the operation may still find that it is not.
    fn on_ready(&mut self, cx: &mut Context<M>, watch: WatchId, ready: Readiness) -> Result {
        Ok(())
    }

    /// A turn is over, and the loop may now sleep: the time to flush a library's own buffers. It comes only after
    /// [`watch_sleep`](crate::Scope::watch_sleep), and does not keep the loop awake.
    fn on_before_sleep(&mut self, cx: &mut Context<M>) -> Result {
        Ok(())
    }

    /// A timer that carries no message is due.
    fn on_timer(&mut self, cx: &mut Context<M>, timer: TimerId) -> Result {
        Ok(())
    }

    /// A [watched](crate::Scope::watch_signal) signal arrived.
    fn on_signal(&mut self, cx: &mut Context<M>, signal: Signal) -> Result {
        Ok(())
    }

    /// A message arrived, from an [`Address`](crate::Address), a timer, a future, a request or a job.
    fn on_message(&mut self, cx: &mut Context<M>, message: M) -> Result {
        Ok(())
    }

    /// A child has ended, and every message that it sent here has been delivered.
    ///
    /// By default a failure is logged and goes no further, unless it is a [`RestartLimit`](ErrorKind::RestartLimit). That
    /// fails this handler too, and so goes up until a supervised ancestor restarts or the loop shuts down.
    fn on_child_stop(&mut self, cx: &mut Context<M>, child: HandlerId, result: Result<(), Error>) -> Result {
        match result {
            Err(failure) if failure.kind() == ErrorKind::RestartLimit => return Err(failure.into()),
            Err(failure) => cx.report_unhandled(&failure),
            Ok(()) => {}
        }
        Ok(())
    }

    /// An error that ends nothing, such as a failed accept or a datagram that could not be sent. By default it is logged.
    fn on_error(&mut self, cx: &mut Context<M>, origin: ErrorOrigin, error: Error) -> Result {
        log::warn!("{error}");
        Ok(())
    }

    /// The loop is shutting down, and listeners have been closed, but for those that
    /// [stay open](crate::ListenOptions::open_during_shutdown). By default the handler stops.
    ///
    /// One that does not stop here has until the end of the [grace time](crate::Builder::grace). Children get this
    /// first but still end with their parent, so a parent that wants them to finish must stay too.
    fn on_shutdown(&mut self, cx: &mut Context<M>) -> Result {
        cx.stop();
        Ok(())
    }

    /// The last callback. Children have stopped, and each stream has had its `on_close`.
    fn on_stop(&mut self, cx: &mut Context<M>) -> Result {
        Ok(())
    }

    /// How many messages may wait, at least one. Asked once, when the handler is spawned.
    ///
    /// The mailbox's high mark is 1,024 messages, or half of this if that is less.
    fn mailbox_limit(&self) -> usize {
        65_536
    }

    /// How to tell the bytes that a message holds beyond its own size, as in `Some(Vec::len)`. Asked once, when the
    /// handler is spawned.
    ///
    /// Waiting messages then count in the loop's [`MemoryBudget`](crate::MemoryBudget), if it has one. Near its limit
    /// the mailbox's high mark is 64 KiB, and an eighth over the limit the mailbox is full.
    fn message_size(&self) -> Option<fn(&M) -> usize> {
        None
    }
}
