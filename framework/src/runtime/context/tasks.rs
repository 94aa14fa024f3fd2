//! Methods whose results come back as messages: futures, requests and blocking jobs.

use super::{Context, Scope};
use crate::base::endpoint::{Endpoint, Place};
use crate::base::error::{Error, ErrorKind, Result, catch};
use crate::base::id::{StreamId, TaskId};
use crate::base::table::Key;
use crate::driver::{Job, Lookup, Wanted};
use crate::mailbox::address::{Address, reply_timeout};
use crate::source::clock::Clock;
use crate::source::task::{Producer, Work};
use crate::stream::async_io::AsyncStream;
use crate::sync::reply::{Reply, oneshot};
use std::any::Any;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

/// # Futures, requests and jobs
///
/// Each is a task of this handler's, and is dropped with it. Its result comes to
/// [`on_message`](crate::Handler::on_message) however full the mailbox is.
impl<M: 'static> Context<'_, M> {
    /// Runs `future` on this loop, after this callback. Its output is the message, and a panic in it is this handler's.
    ///
    /// It may await anything that needs no particular runtime: a [`Clock`], an [`AsyncStream`], a
    /// [`Response`](crate::Response) or a channel.
    pub fn spawn_future(&mut self, future: impl Future<Output = M> + 'static) -> TaskId {
        let task = self.add_task(future);
        self.state.tasks.wake(task);
        TaskId(task)
    }

    /// Gives this handler each message that `poll_next` has, until it returns `None`. It has the form of an async stream's
    /// `poll_next`, or a channel's `poll_recv`. A panic in it is this handler's.
    ///
    /// These messages have the backpressure of a stream's input: if `on_message` leaves a queue or a mailbox above its
    /// high mark, the next one is not asked for until that has drained.
    ///
    /// ```
    /// # use maypole::Context;
    /// # use std::task::Poll;
    /// # fn callback(cx: &mut Context<u64>) {
    /// let mut numbers = 0..1_000_000_000;
    /// cx.spawn_producer(move |_| Poll::Ready(numbers.next()));
    /// # }
    /// ```
    pub fn spawn_producer(
        &mut self,
        mut poll_next: impl FnMut(&mut task::Context<'_>) -> Poll<Option<M>> + 'static,
    ) -> TaskId {
        let boxed = |message| Box::new(message) as Box<dyn Any>;
        let producer = Producer::new(Box::new(move |cx| poll_next(cx).map(|next| next.map(boxed))));
        let task = self.state.tasks.add(self.address.shared().clone(), Work::Producer(producer));
        self.state.tasks.wake(task);
        TaskId(task)
    }

    /// Sends `to` the message that `question` makes, and gives this handler the one that `answer` makes of the reply.
    ///
    /// The result is an error if the message is refused, the [`Reply`] is dropped, or `timeout` passes. A reply keeps its
    /// place among the messages that the responder sends here.
    ///
    /// ```
    /// # use maypole::{Address, Context, Error, Reply};
    /// # use std::time::Duration;
    /// enum Store { Count(Reply<usize>) }
    /// enum Report { Counted(Result<usize, Error>) }
    ///
    /// # fn callback(cx: &mut Context<Report>, store: &Address<Store>) {
    /// cx.ask(store, Store::Count, Duration::from_secs(1), Report::Counted);
    /// # }
    /// ```
    pub fn ask<Q: 'static, T: 'static>(
        &mut self,
        to: &Address<Q>,
        question: impl FnOnce(Reply<T>) -> Q,
        timeout: Duration,
        answer: impl FnOnce(Result<T, Error>) -> M + 'static,
    ) -> TaskId {
        let (reply, mut response) = oneshot();
        let mut sleep = self.clock().sleep(timeout);
        let responder = to.id();
        let outcome = poll_fn(move |cx| match Pin::new(&mut response).poll(cx) {
            Poll::Pending => Pin::new(&mut sleep).poll(cx).map(|()| Err(reply_timeout(responder, timeout))),
            answered => answered,
        });
        let task = self.add_task(async { answer(outcome.await) });
        // Waiting before the question goes out, so that it is the reply that wakes it, at the reply's place in the mailbox.
        self.state.tasks.poll(task);
        to.send_request(reply, question);
        TaskId(task)
    }

    /// Runs `job` on the loop's [pool of threads](crate::Builder::job_threads), and gives this handler the message that
    /// `done` makes of its result. A panic in `job` is an error of kind [`Panic`](ErrorKind::Panic).
    ///
    /// It is an error at once if [too many jobs](crate::Builder::job_limit) are waiting. Nothing waits for a running job:
    /// not its handler's end, not the loop's and not the program's.
    pub fn spawn_job<T: Send + 'static>(
        &mut self,
        job: impl FnOnce() -> T + Send + 'static,
        done: impl FnOnce(Result<T, Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let (reply, response) = oneshot();
        let wanted = Wanted::new();
        let run = Box::new(move || match catch(job) {
            Ok(value) => reply.send(value),
            Err(panic) => reply.fail(Error::panic("a job", panic)),
        });
        self.state.driver.submit(Job { wanted: Arc::downgrade(&wanted), run }).map_err(|error| match error.kind() {
            std::io::ErrorKind::QuotaExceeded => {
                Error::new(ErrorKind::Overflow, format_args!("cannot start a job: {error}"))
            }
            _ => Error::io("cannot start a job", error),
        })?;
        Ok(self.spawn_future(async move {
            let _wanted = wanted;
            done(response.await)
        }))
    }

    /// Looks up `"host:port"` off the loop, on threads that no job can hold up, and gives this handler the message that
    /// `done` makes of its addresses.
    pub fn resolve(
        &mut self,
        name: impl Into<Endpoint>,
        done: impl FnOnce(Result<Vec<SocketAddr>, Error>) -> M + 'static,
    ) -> TaskId {
        let endpoint = name.into();
        let (reply, response) = oneshot();
        let wanted = Wanted::new();
        let started = match &endpoint.0 {
            Place::Name(name) => {
                let answer = Box::new(|addresses| reply.send(addresses));
                self.state.driver.resolve(Lookup { name: name.clone(), wanted: Arc::downgrade(&wanted), answer })
            }
            _ => endpoint.resolve_now(&*self.state.driver).map(|addresses| reply.send(Ok(addresses))),
        };
        self.spawn_future(async move {
            let _wanted = wanted;
            let found = if let Err(error) = started { Ok(Err(error)) } else { response.await };
            done(
                found.and_then(|found| {
                    found.map_err(|error| Error::io(format_args!("cannot look up {endpoint}"), error))
                }),
            )
        })
    }

    fn add_task(&mut self, future: impl Future<Output = M> + 'static) -> Key {
        let future = Box::pin(async { Box::new(future.await) as Box<dyn Any> });
        self.state.tasks.add(self.address.shared().clone(), Work::Future(future))
    }
}

impl<A: ?Sized> Scope<'_, A> {
    /// Drops a future, producer, request or job, whose messages will then never come. A job that has not started never
    /// will. False if the task had ended.
    pub fn cancel_task(&mut self, task: TaskId) -> bool {
        self.state.tasks.cancel(task.0)
    }

    /// The loop's time, for a future to keep.
    pub fn clock(&self) -> Clock {
        self.state.clock.clone()
    }

    /// Gives the stream's input and output to async code, from the next undelivered byte on. It may still be connecting.
    ///
    /// The stream keeps its owner, layers and settings, and loses its framing. The owner gets no more `on_read`, `on_eof`
    /// or `on_write` about it, but does get its `on_close`.
    pub fn async_stream(&mut self, stream: StreamId) -> Result<AsyncStream, Error> {
        self.state.streams.try_command(stream.0, |conn| conn.add_future())
    }
}
