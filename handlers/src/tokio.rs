//! Runs futures that need tokio, such as a database client's, and delivers their results to a handler as messages. It
//! needs the feature `tokio`.
//!
//! ```
//! use maypole::{Context, Error, EventLoop, Handler, Result};
//! use maypole_handlers::tokio::Bridge;
//! use std::time::Duration;
//!
//! struct Answer(Result<u32, Error>);
//! struct Asker;
//!
//! impl Handler<Answer> for Asker {
//!     fn on_start(&mut self, cx: &mut Context<Answer>) -> Result {
//!         let query = async {
//!             tokio::time::sleep(Duration::from_millis(1)).await;
//!             42
//!         };
//!         Bridge::new().spawn(cx, query, Answer);
//!         Ok(())
//!     }
//!
//!     fn on_message(&mut self, cx: &mut Context<Answer>, Answer(answer): Answer) -> Result {
//!         assert_eq!(answer?, 42);
//!         cx.stop();
//!         Ok(())
//!     }
//! }
//!
//! # fn main() -> Result {
//! let mut event_loop = EventLoop::new()?;
//! event_loop.spawn(Asker);
//! # Ok(event_loop.run()?) }
//! ```
//!
//! The other direction needs no bridge: a tokio task calls [`Address::send_async`](maypole::Address::send_async) or
//! [`Address::request`](maypole::Address::request).

use crate::panic::panic_error;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use maypole::{Context, Error, ErrorKind, Scope, TaskId};
use std::future::poll_fn;

use std::panic::AssertUnwindSafe;
use std::sync::{Mutex, PoisonError};
use std::task::{self, Poll, ready};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::task::coop::unconstrained;

/// How many items of one stream may wait for the handler.
const WAITING_ITEMS: usize = 32;
pub(crate) const THREAD_NAME: &str = "maypole-tokio";

/// Spawns tokio tasks that belong to a handler.
///
/// A task is aborted by [`cancel_task`](Scope::cancel_task), and when its handler stops or fails. If the task panics,
/// its result is a [`Panic`](ErrorKind::Panic) error. If the runtime has shut down, its result is a
/// [`Gone`](ErrorKind::Gone) error.
///
/// Create tokio timers and sockets inside the `async` block, because callbacks run outside the runtime.
///
/// A simulation has no tokio runtime, so it polls the future on the loop. Channels, locks and requests to handlers work
/// there, and are reproducible from the seed. tokio's timers, sockets and `spawn` panic there, and the panic becomes
/// the task's error.
///
/// A recording keeps the result of [`spawn`](Self::spawn) if its type has an encoding, and a replay starts no task.
/// [`spawn_producer`](Self::spawn_producer) ends a recording.
#[derive(Debug, Clone, Default)]
pub struct Bridge {
    runtime: Option<Handle>,
}

impl Bridge {
    /// Creates a bridge to a runtime that the whole process shares.
    ///
    /// The runtime has one worker thread, and starts on first use. It does not delay the exit of the process.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates a bridge to your own runtime.
    ///
    /// A current-thread runtime must be driven by another thread that is inside its `block_on`.
    pub fn with_runtime(runtime: Handle) -> Self {
        Self { runtime: Some(runtime) }
    }

    /// Spawns `future` on the runtime, and delivers its result to the handler as the message `done(result)`.
    ///
    /// It is a [request](Scope::spawn_request), with the backpressure of those, and a graceful shutdown waits for it.
    /// Give a future that may never end to [`spawn_producer`](Self::spawn_producer).
    pub fn spawn<M: 'static, T: Send + 'static>(
        &self,
        cx: &mut Context<M>,
        future: impl Future<Output = T> + Send + 'static,
        done: impl FnOnce(Result<T, Error>) -> M + 'static,
    ) -> TaskId {
        let outcome = if cx.is_recorded() && !cx.is_simulated() {
            self.start_recorded(cx, future)
        } else {
            self.start(cx, future)
        };
        cx.spawn_request(unconstrained(outcome).map(done))
    }

    /// Spawns a future that sends a series of items to the handler.
    ///
    /// `produce` receives the sender of a channel, and returns the future. The handler receives the message
    /// `item(value)` for each value sent, in order. Last, it receives `done(result)` with the future's result,
    /// unless the producer has [ended with the stream](Scope::spawn_producer) that it feeds. One that has
    /// nothing to send runs on, so [cancel](Scope::cancel_task) a subscription in its stream's `on_close`.
    ///
    /// The channel holds 32 items, and sending waits while it is full. Delivery pauses while `on_message` leaves a
    /// write queue or a mailbox [too full](Scope::spawn_producer). Backpressure from a slow client therefore reaches
    /// the future.
    ///
    /// ```
    /// # use maypole::{Context, Error};
    /// # use maypole_handlers::tokio::Bridge;
    /// enum Query { Row(u32), Done(Result<(), Error>) }
    ///
    /// # fn callback(cx: &mut Context<Query>) {
    /// let produce = async |rows: tokio::sync::mpsc::Sender<u32>| {
    ///     for row in 0..1000 {
    ///         if rows.send(row).await.is_err() {
    ///             break;
    ///         }
    ///     }
    /// };
    /// Bridge::new().spawn_producer(cx, produce, Query::Row, Query::Done);
    /// # }
    /// ```
    pub fn spawn_producer<M: 'static, I: Send + 'static, F: Future<Output: Send + 'static> + Send>(
        &self,
        cx: &mut Context<M>,
        produce: impl FnOnce(mpsc::Sender<I>) -> F + Send + 'static,
        mut item: impl FnMut(I) -> M + 'static,
        done: impl FnOnce(Result<F::Output, Error>) -> M + 'static,
    ) -> TaskId {
        let (sender, mut items) = mpsc::channel(WAITING_ITEMS);
        let mut task = self.start(cx, async { produce(sender).await });
        let mut outcome = None;
        let mut done = Some(done);
        let mut poll_next = move |cx: &mut task::Context<'_>| {
            if done.is_some()
                && outcome.is_none()
                && let Poll::Ready(result) = task.poll_unpin(cx)
            {
                outcome = Some(result);
                // A clone of the sender may live on elsewhere.
                items.close();
            }
            match ready!(items.poll_recv(cx)) {
                Some(next) => Poll::Ready(Some(item(next))),
                None if done.is_some() && outcome.is_none() => Poll::Pending,
                None => Poll::Ready(done.take().zip(outcome.take()).map(|(done, outcome)| done(outcome))),
            }
        };
        cx.spawn_producer(move |cx| unconstrained(poll_fn(&mut poll_next)).poll_unpin(cx))
    }

    fn runtime(&self) -> Result<Handle, Error> {
        self.runtime.clone().map_or_else(shared_runtime, Ok)
    }

    /// As `start`, with the outcome on its way through the loop's recording.
    fn start_recorded<T: Send + 'static>(
        &self,
        cx: &Scope,
        future: impl Future<Output = T> + Send + 'static,
    ) -> LocalBoxFuture<'static, Result<T, Error>> {
        let (reply, response) = cx.recorded_result();
        let mut task = None;
        if !cx.is_replay() {
            match self.runtime() {
                Ok(runtime) => {
                    let outcome = AssertUnwindSafe(future).catch_unwind();
                    let send =
                        outcome.map(|result| reply.send(result.map_err(|panic| panic_error("a tokio task", &*panic))));
                    task = Some(AbortOnDrop(runtime.spawn(send)));
                }
                Err(error) => reply.send(Err(error)),
            }
        }
        Box::pin(async {
            let _task = task;
            response.await.map_err(|error| if error.kind() == ErrorKind::ReplyDropped { runtime_gone() } else { error })
        })
    }

    /// Dropping the result aborts the task. Poll it `unconstrained`: a loop that runs inside `block_on` never yields to
    /// tokio, so it would use up that task's budget for good.
    fn start<T: Send + 'static>(
        &self,
        cx: &Scope,
        future: impl Future<Output = T> + Send + 'static,
    ) -> LocalBoxFuture<'static, Result<T, Error>> {
        cx.end_recording("a tokio task sends items, or runs in a simulation");
        if cx.is_simulated() {
            let explain = |panic: Box<_>| panic_error("a future, in a simulation with no tokio runtime,", &*panic);
            return Box::pin(AssertUnwindSafe(future).catch_unwind().map(move |result| result.map_err(explain)));
        }

        if cx.is_replay() {
            return Box::pin(std::future::pending());
        }
        let task = self.runtime().map(|runtime| AbortOnDrop(runtime.spawn(future)));
        Box::pin(async {
            let mut task = task?;
            (&mut task.0).await.map_err(|error| match error.try_into_panic() {
                Ok(panic) => panic_error("a tokio task", &*panic),
                Err(_) => runtime_gone(),
            })
        })
    }
}

fn runtime_gone() -> Error {
    Error::new(ErrorKind::Gone, "the tokio runtime has shut down")
}

pub(crate) struct AbortOnDrop<T>(pub JoinHandle<T>);

impl<T> Drop for AbortOnDrop<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A failure is not remembered, since a shortage of descriptors can pass.
pub(crate) fn shared_runtime() -> Result<Handle, Error> {
    static RUNTIME: Mutex<Option<Runtime>> = Mutex::new(None);
    let mut shared = RUNTIME.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(runtime) = &*shared {
        return Ok(runtime.handle().clone());
    }
    let runtime = Builder::new_multi_thread().worker_threads(1).thread_name(THREAD_NAME).enable_all().build();
    let runtime = runtime
        .map_err(|error| Error::new(ErrorKind::Io(error.kind()), "cannot start a tokio runtime").caused_by(error))?;
    Ok(shared.insert(runtime).handle().clone())
}
