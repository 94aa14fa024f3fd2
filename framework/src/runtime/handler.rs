//! The trait that users implement.

use super::context::Context;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::{HandlerId, ListenerId, ProcessId, StreamId, TimerId, WatchId};
use crate::driver::Signal;
use crate::source::watch::Readiness;
use crate::stream::Closed;
use std::any::TypeId;
use std::net::SocketAddr;
use std::process::ExitStatus;

/// Where the error in [`on_error`](Handler::on_error) arose.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorOrigin {
    /// This listener failed to accept a connection.
    Listener(ListenerId),
    /// A UDP socket could not send or receive a datagram, or its `on_datagram` failed.
    Stream(StreamId),
}

/// The callbacks that the loop calls for I/O, timers and messages. `M` is the type of the handler's messages.
///
/// Callbacks never nest, and all run on the loop's thread, so a handler need not be `Send` and must not block.
///
/// # Errors and panics
///
/// If a callback about a stream returns `Err`, the loop flushes that stream and resets it, so that the peer cannot
/// mistake a partial reply for a complete one. The error goes to `on_close`. To send a final message and end without a
/// reset, [`close`](crate::Scope::close) the stream before returning the error.
///
/// An `Err` from `on_close`, or from a callback that is not about a stream, fails the handler. It is stopped, and its
/// open streams end in the same way. The exception is `on_datagram`, whose errors go to `on_error`.
///
/// A panic also fails the handler, unless it [isolates panics](Self::isolates_panics). The handler then receives no more
/// callbacks, and its open streams are aborted.
///
/// When a child handler fails, its parent receives the error in [`on_child_stop`](Self::on_child_stop). When a
/// top-level handler fails, the loop shuts down and [`EventLoop::run`](crate::EventLoop::run) returns the error.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler",
    note = "write `impl Handler for {Self} {{}}`, or `impl Handler<Message> for {Self} {{}}` if it gets messages"
)]
#[allow(unused_variables)]
pub trait Handler<M = ()>: 'static {
    /// Called when the handler starts, before any other callback.
    fn on_start(&mut self, cx: &mut Context<M>) -> Result {
        Ok(())
    }

    /// Called when a listener has accepted the connection `stream`.
    ///
    /// The listener belongs to this handler, or to another handler that
    /// [distributes connections](crate::ListenOptions::deal_to) to this one.
    ///
    /// At a QUIC server it is called for each stream that a client opens. The QUIC connection itself gets `on_connect`.
    fn on_accept(&mut self, cx: &mut Context<M>, stream: StreamId, listener: ListenerId) -> Result {
        Ok(())
    }

    /// Called when an outbound connection is established.
    ///
    /// If connecting fails, `on_close` is called instead. For a QUIC connection, both the client and the server receive
    /// this callback.
    fn on_connect(&mut self, cx: &mut Context<M>, stream: StreamId) -> Result {
        Ok(())
    }

    /// Called when this handler becomes the owner of an existing stream.
    ///
    /// The stream was [adopted](crate::Scope::adopt), [handed over](crate::Scope::hand_over) or
    /// [moved](crate::Scope::move_to). It keeps its unread input.
    ///
    /// At a QUIC client it is also called for each stream that the server opens.
    fn on_adopt(&mut self, cx: &mut Context<M>, stream: StreamId) -> Result {
        Ok(())
    }

    /// Called when all of the stream's [layers](crate::Layer) have finished their handshakes.
    ///
    /// From here on you can query what they negotiated. This is called before any input is delivered. You can write to
    /// the stream without waiting for it.
    fn on_handshake(&mut self, cx: &mut Context<M>, stream: StreamId) -> Result {
        Ok(())
    }

    /// Called with received bytes, or with one whole frame if the stream has a [framing](crate::framing).
    fn on_read(&mut self, cx: &mut Context<M>, stream: StreamId, data: &[u8]) -> Result {
        Ok(())
    }

    /// Called when the framing rejects the input, or `on_read` returns a [`BadMessage`](ErrorKind::BadMessage) error.
    ///
    /// You can still write a reply here. The stream then closes with `error`. If an earlier reply is still
    /// to come from tasks or from `on_write`, it is lost, so the peer sees a reset.
    fn on_bad_frame(&mut self, cx: &mut Context<M>, stream: StreamId, error: &Error) -> Result {
        Ok(())
    }

    /// Called when everything written to `stream` has been passed to the OS. A producer can write more from here.
    ///
    /// An empty write calls it too, so a producer that has finished must write nothing. What a layer sends by itself,
    /// such as a handshake, does not call it.
    fn on_write(&mut self, cx: &mut Context<M>, stream: StreamId) -> Result {
        cx.note_default_on_write(TypeId::of::<Self>(), stream);
        Ok(())
    }

    /// Called when the peer has finished sending (EOF).
    ///
    /// The default implementation [closes the stream once it has been answered](crate::Scope::close_after_tasks).
    fn on_eof(&mut self, cx: &mut Context<M>, stream: StreamId) -> Result {
        cx.close_after_tasks(stream);
        Ok(())
    }

    /// Called when `stream` has ended. It is not called after this handler has panicked, or when the loop is dropped.
    ///
    /// This is the last callback for the stream. The default implementation logs the reason. If output to stdout or a
    /// [`Pipe::writer`](crate::Pipe::writer) was lost, it also makes [`run`](crate::EventLoop::run) fail.
    fn on_close(&mut self, cx: &mut Context<M>, stream: StreamId, closed: Closed) -> Result {
        cx.log_close(stream, &closed);
        Ok(())
    }

    /// Called with one whole datagram received by a [UDP socket](crate::Scope::bind_udp) or a QUIC connection.
    ///
    /// If this returns `Err`, the error is passed to `on_error`.
    fn on_datagram(&mut self, cx: &mut Context<M>, socket: StreamId, from: SocketAddr, data: &[u8]) -> Result {
        Ok(())
    }

    /// Called when a [child process](crate::Scope::spawn_process) has exited and its output has been delivered.
    ///
    /// A grandchild process may keep an output pipe open. The loop then waits until the pipe has been silent for
    /// 250 ms, has delivered another 2 MiB, or is empty after 2 s. After a [kill](crate::Scope::kill_process), the loop
    /// also waits only 250 ms for a paused pipe.
    ///
    /// `status` is an error only if other code reaped the process first, which also happens when `SIGCHLD` is ignored.
    /// The default implementation logs that error.
    fn on_exit(&mut self, cx: &mut Context<M>, process: ProcessId, status: Result<ExitStatus, Error>) -> Result {
        if let Some(error) = status.err() {
            log::warn!("{error}");
        }
        Ok(())
    }

    /// Called when a [watched](crate::Scope::watch) file descriptor is ready.
    ///
    /// Readiness is only a hint: the I/O operation may still return `WouldBlock`.
    fn on_ready(&mut self, cx: &mut Context<M>, watch: WatchId, ready: Readiness) -> Result {
        Ok(())
    }

    /// Called at the end of each turn (loop iteration), before the loop may sleep.
    ///
    /// Use it to flush a library's own buffers. It is called only if the handler has called
    /// [`watch_sleep`](crate::Scope::watch_sleep). It does not prevent the loop from sleeping.
    fn on_before_sleep(&mut self, cx: &mut Context<M>) -> Result {
        Ok(())
    }

    /// Called when a timer fires. Timers that carry a message call `on_message` instead.
    fn on_timer(&mut self, cx: &mut Context<M>, timer: TimerId) -> Result {
        Ok(())
    }

    /// Called when the process receives a [watched](crate::Scope::watch_signal) signal.
    fn on_signal(&mut self, cx: &mut Context<M>, signal: Signal) -> Result {
        Ok(())
    }

    /// Called with a message from an [`Address`](crate::Address), a timer, a future, a request or a job.
    fn on_message(&mut self, cx: &mut Context<M>, message: M) -> Result {
        Ok(())
    }

    /// Called when a child handler has stopped, after all the messages that it sent to this handler have been
    /// delivered.
    ///
    /// The default implementation logs a failure and continues, unless its kind is
    /// [`RestartLimit`](ErrorKind::RestartLimit). A `RestartLimit` error fails this handler too. It propagates to each
    /// parent in turn, until a supervised ancestor restarts or the loop shuts down.
    fn on_child_stop(&mut self, cx: &mut Context<M>, child: HandlerId, result: Result<(), Error>) -> Result {
        match result {
            Err(failure) if failure.kind() == ErrorKind::RestartLimit => return Err(failure.into()),
            Err(failure) => cx.report_unhandled(&failure),
            Ok(()) => {}
        }
        Ok(())
    }

    /// Called for a non-fatal error, such as a failed accept or a datagram that could not be sent.
    ///
    /// The default implementation logs the error.
    fn on_error(&mut self, cx: &mut Context<M>, origin: ErrorOrigin, error: Error) -> Result {
        log::warn!("{error}");
        Ok(())
    }

    /// Called when the loop shuts down. The default implementation
    /// [stops the handler once the work under way is done](crate::Scope::stop_when_drained).
    ///
    /// Listeners are already closed, except those set to [stay open](crate::ListenOptions::open_during_shutdown). The
    /// messages that were waiting when the shutdown began have been delivered.
    ///
    /// A handler that does not stop here may run until the [grace period](crate::Builder::grace) ends. Children receive
    /// this callback before their parent. They still stop when the parent stops, so the parent must keep running if
    /// they need time to finish.
    fn on_shutdown(&mut self, cx: &mut Context<M>) -> Result {
        cx.stop_when_drained();
        Ok(())
    }

    /// Called last, when the handler stops. Its children have stopped, and `on_close` has been called for each of its
    /// streams.
    ///
    /// A [file write](crate::Scope::write_file) or a job that starts here is finished before `run` returns.
    fn on_stop(&mut self, cx: &mut Context<M>) -> Result {
        Ok(())
    }

    /// Returns the handler's state as bytes, so that a flight recorder's replay can begin here.
    ///
    /// Only a recorded loop calls it: before `on_start`, before the first callback after each checkpoint, and after the
    /// host has used the handler. Save all that callbacks change, ids included. The default, `None`, means that the
    /// handler's callbacks can be read, but not replayed.
    fn save_checkpoint(&self, cx: &Context<M>) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    /// Restores the state that [`save_checkpoint`](Self::save_checkpoint) returned. During this call,
    /// [`now`](crate::Scope::now) returns the time at which the state was saved.
    ///
    /// It is called on the handler that the replaying program has set up, and `on_start` may never be called.
    fn restore_checkpoint(&mut self, cx: &mut Context<M>, saved: &[u8]) -> Result {
        if saved.is_empty() { Ok(()) } else { Err("it has saved a state, and does not restore it".into()) }
    }

    /// Returns whether a panic in a callback about a stream ends only that stream, as an `Err` does. Default: no.
    ///
    /// The panic is logged, and `on_close` gets an error of the kind [`Panic`](ErrorKind::Panic). Choose this only if a
    /// callback that stops halfway cannot spoil what other streams rely on. This is called once, when the handler is
    /// spawned.
    fn isolates_panics(&self) -> bool {
        false
    }

    /// Returns the maximum number of messages that may wait in the mailbox.
    ///
    /// Zero is treated as one. This is called once, when the handler is spawned.
    ///
    /// Backpressure starts at the mailbox's high-water mark: 1,024 messages or half of this limit, whichever is less.
    ///
    /// It also starts while the handler has 4,096 [requests](crate::Scope::spawn_request) under way, or a sixteenth of
    /// this limit if that is more. That doubles whenever their number stops falling. Requests that count against a
    /// stream's [task limit](crate::StreamOptions::task_limit) do not count here.
    fn mailbox_limit(&self) -> usize {
        65_536
    }

    /// Returns a function that measures the bytes that a message owns beyond its own size, such as `Some(Vec::len)`.
    ///
    /// This is called once, when the handler is spawned.
    ///
    /// With such a function, queued messages count against the loop's [`MemoryBudget`](crate::MemoryBudget). When the
    /// budget is near its limit, the mailbox's high-water mark is 64 KiB. When the budget is exceeded by an eighth, the
    /// mailbox counts as full.
    fn message_size(&self) -> Option<fn(&M) -> usize> {
        None
    }

    /// Returns a function that says what a message is, such as `Some(|message| format!("{message:?}"))`.
    ///
    /// Only a simulation calls that function, for its timeline.
    fn message_text(&self) -> Option<fn(&M) -> String> {
        None
    }
}
