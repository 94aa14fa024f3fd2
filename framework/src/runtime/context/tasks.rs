//! Methods whose results come back as messages: futures, requests and blocking jobs.

use super::{Context, Scope};
use crate::base::endpoint::{Endpoint, Place};
use crate::base::error::{Error, Result, catch, run_guarded};
use crate::base::id::{StreamId, TaskId};
use crate::base::table::Key;
use crate::driver::{Lookup, SharedDriver, Wanted};
use crate::mailbox::address::{Address, reply_timeout};
use crate::runtime::recorded::taped;
use crate::source::clock::Clock;
use crate::source::job::{self, FileUse};
use crate::source::task::{Claims, Work};
use crate::stream::AsyncStream;
use crate::sync::park::run_as_job;
use crate::sync::remote::Notice;
use crate::sync::reply::{Reply, Response, oneshot, reply_dropped};
use std::any::Any;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{self, Poll};
use std::time::Duration;

/// # Futures, requests and jobs
///
/// Each of these methods starts a task that belongs to this handler and is dropped with it. The task's result is
/// delivered to [`on_message`](crate::Handler::on_message), even if the mailbox is full.
///
/// A task that is started in a callback about a stream is tied to that stream. So is any task that is started while
/// handling the result of such a task. This has three effects:
///
/// - Writes and sends made while handling the result apply [backpressure](Self::write) to the stream. If they fill a
///   queue, tasks started in the same callback deliver nothing until that queue has drained. So start another
///   client's work from [`defer`](Self::defer), which is tied to no stream.
/// - The stream is not read while it has [many tasks](crate::StreamOptions::task_limit).
/// - After the peer's EOF, the stream [stays open](Self::close_after_tasks) for their answers.
impl<M: 'static> Context<'_, M> {
    /// Runs `future` on this loop, and delivers its output to this handler as a message.
    ///
    /// The future starts after this callback returns. A panic in the future counts as a panic in this handler.
    ///
    /// It may await anything that needs no particular runtime: a [`Clock`], an [`AsyncStream`], a
    /// [`Response`](crate::Response) or a channel.
    pub fn spawn_future(&mut self, future: impl Future<Output = M> + 'static) -> TaskId {
        let claims = Claims::of("a future of", &future);
        taped!(self.spawn_future() => self.spawn_with(future, claims))
    }

    /// Like [`spawn_future`](Self::spawn_future), for one that is sure to end, such as a call to a database. A graceful
    /// shutdown waits for it until its cutoff, and then logs a warning. Unlike a job, it never outlasts its handler, so
    /// it cannot save anything from `on_stop`.
    ///
    /// Many of these and of [`ask`](Self::ask) pause their stream, or else the handler's
    /// [senders and producers](crate::Handler::mailbox_limit).
    pub fn spawn_request(&mut self, future: impl Future<Output = M> + 'static) -> TaskId {
        let claims = Claims { is_awaited: true, ..Claims::of("a request of", &future) };
        taped!(self.spawn_future() => self.spawn_with(future, claims))
    }

    /// Delivers each message that `poll_next` yields to this handler, until it yields `None`.
    ///
    /// `poll_next` has the form of an async stream's `poll_next` or a channel's `poll_recv`. A panic in it counts as a
    /// panic in this handler.
    ///
    /// Backpressure applies as it does to a stream's input. If `on_message` leaves a write queue or a mailbox above its
    /// high-water mark, or many jobs or file writes waiting, `poll_next` is not called again until those have drained.
    /// That includes the results of tasks that these messages start, except for their writes if the producer is tied
    /// to no stream.
    ///
    /// A producer that is tied to a stream ends once that has closed and one of its messages leads to a write to it.
    ///
    /// A graceful shutdown waits while a producer has messages, or answers a client. So `poll_next` is also called when
    /// this handler begins to drain: an endless one should then see [`Address::is_draining`], and end.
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
        let claims = Claims::of("a producer of", &poll_next);
        let boxed = |message| Box::new(message) as Box<dyn Any>;
        let producer = Work::Producer(Box::new(move |cx| poll_next(cx).map(|next| next.map(boxed))));
        taped!(self.spawn_future() => {
            let task = self.state.add_task(self.address.shared(), producer, claims);
            self.state.tasks.wake(task);
            TaskId(task)
        })
    }

    /// Sends a request to another handler, and delivers the reply to this handler as a message.
    ///
    /// `question` builds the request that is sent to `to`. `answer` converts the result into this handler's message
    /// type.
    ///
    /// The result is an error if the request is rejected, the [`Reply`] is dropped, or `timeout` passes. The reply
    /// arrives in order with the other messages that the responder sends to this handler.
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
        taped!(
            self.ask(timeout) => self.start_request(to, question, timeout, answer),
            in_replay => to.send_request(oneshot().0, question)
        )
    }

    fn start_request<Q: 'static, T: 'static>(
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
        // Start waiting before the request is sent. The reply is then what wakes the task, so it is delivered in order
        // with the responder's other messages.
        let claims = Claims { timeout: Some(timeout), ..Claims::of("a request by", &question) };
        let task = self.await_in_order(claims, async { answer(outcome.await) });
        to.send_request(reply, question);
        task
    }

    /// Runs the blocking function `job` on the loop's [thread pool](crate::Builder::job_threads), and delivers its
    /// result as a message.
    ///
    /// `done` converts the result into the message. If `job` panics, the result is an error of kind
    /// [`Panic`](crate::ErrorKind::Panic).
    ///
    /// While [many jobs](crate::Builder::job_limit) are waiting, starting another pauses the stream, mailbox or
    /// producer that caused the current callback. A callback with no such source, such as `on_timer`, gets an error at
    /// the limit.
    ///
    /// The result follows any message that the job has sent to this handler. It may overtake a backlog of older ones.
    ///
    /// If this handler stops, a job that has not started never runs, and one that has is not waited for. But a
    /// graceful shutdown finishes all jobs, and `run` fails if some are still waiting for a thread when its grace period
    /// ends. `run` also waits for those from `on_stop`, and from the `on_close` that ends a
    /// [`spawn_for`](Self::spawn_for) handler.
    pub fn spawn_job<T: Send + 'static>(
        &mut self,
        job: impl FnOnce() -> T + Send + 'static,
        done: impl FnOnce(Result<T, Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        taped!(self.spawn_job() => self.start_job(None, job, |_| None, done))
    }

    /// `loss_in` finds the failure that must not go unnoticed, if the handler never gets the result.
    pub(super) fn start_job<T: Send + 'static>(
        &mut self,
        file: Option<FileUse>,
        job: impl FnOnce() -> T + Send + 'static,
        loss_in: fn(&Result<T, Error>) -> Option<Error>,
        done: impl FnOnce(Result<T, Error>) -> M + 'static,
    ) -> Result<TaskId, Error> {
        let claims = Claims::of("a job of", &job);
        let (reply, response) = oneshot();
        let remote = self.state.inbox.remote.clone();
        let mailbox = self.address.shared().clone();
        let is_for_file = file.is_some();
        // With one thread, a program can rely on the order of its jobs' results.
        let was_quiet = (!is_for_file && !self.state.jobs.is_serial()).then(Arc::<AtomicBool>::default);
        let verdict = was_quiet.clone();
        let submit = Box::new(move |driver: &SharedDriver, wanted, key| {
            let work = move || {
                let sent = mailbox.sent_in_all();
                let result = run_as_job(|| catch(job));
                // A message that has come meanwhile may be the job's own, by way of any thread.
                if let Some(verdict) = verdict {
                    verdict.store(mailbox.sent_in_all() == sent, Relaxed);
                }
                result.map_err(|panic| Error::panic("a job", panic))
            };
            let deliver = move |result| {
                let outcome = loss_in(&result).map_or(Ok(Vec::new()), Err);
                // The destructor of a result that nobody wants may panic.
                run_guarded(|| reply.finish(result));
                let may_overtake = was_quiet.map_or(is_for_file, |was_quiet| was_quiet.load(Relaxed));
                remote.post(Notice::JobEnded { job: key, outcome, may_overtake });
            };
            driver.submit_job(wanted, work, deliver).map_err(|error| Error::io("cannot start a job", error))
        });
        let job = self.state.add_job(self.key(), file, job::Work::Closure(submit))?;
        // Only the job's end wakes it. An earlier wake-up could let its result overtake that of an earlier job.
        let task = self.add_task(async { done(response.await) }, Claims { job: Some(job), ..claims });
        if self.state.driver.has_old_turns() {
            self.state.tasks.wake(task);
        }
        Ok(TaskId(task))
    }

    /// Resolves `"host:port"`, and delivers the addresses to this handler as a message.
    ///
    /// `done` converts the result into the message. Lookups run on their own threads, so jobs cannot delay them.
    pub fn resolve(
        &mut self,
        name: impl Into<Endpoint>,
        done: impl FnOnce(Result<Vec<SocketAddr>, Error>) -> M + 'static,
    ) -> TaskId {
        let endpoint = name.into();
        taped!(self.resolve(endpoint) => self.start_lookup(endpoint, done))
    }

    fn start_lookup(
        &mut self,
        endpoint: Endpoint,
        done: impl FnOnce(Result<Vec<SocketAddr>, Error>) -> M + 'static,
    ) -> TaskId {
        let claims = Claims::of("a look-up for", &done);
        let (reply, response) = oneshot();
        let wanted = Wanted::new();
        let started = match &endpoint.0 {
            Place::Name(name) => {
                let answer = Box::new(|addresses| reply.send(addresses));
                self.state.driver.resolve(Lookup { name: name.clone(), wanted: Arc::downgrade(&wanted), answer })
            }
            _ => endpoint.resolve_now(&*self.state.driver).map(|addresses| reply.send(Ok(addresses))),
        };
        let answer = async move {
            let _wanted = wanted;
            let found = if let Err(error) = started { Ok(Err(error)) } else { response.await };
            let explain = |error| Error::io(format_args!("cannot look up {endpoint}"), error);
            done(found.and_then(|found| found.map_err(explain)))
        };
        self.spawn_with(answer, Claims { is_awaited: true, ..claims })
    }

    /// Adds a task and polls it at once, so that its result keeps its order among messages that are sent later. The
    /// future's first poll must do nothing but wait.
    fn await_in_order(&mut self, claims: Claims, future: impl Future<Output = M> + 'static) -> TaskId {
        let task = self.add_task(future, Claims { is_awaited: true, ..claims });
        self.state.tasks.poll(task);
        TaskId(task)
    }

    fn spawn_with(&mut self, future: impl Future<Output = M> + 'static, claims: Claims) -> TaskId {
        let task = self.add_task(future, claims);
        self.state.tasks.wake(task);
        TaskId(task)
    }

    fn add_task(&mut self, future: impl Future<Output = M> + 'static, claims: Claims) -> Key {
        let future = Box::pin(async { Box::new(future.await) as Box<dyn Any> });
        self.state.add_task(self.address.shared(), Work::Future(future), claims)
    }
}

impl<A: ?Sized> Scope<'_, A> {
    /// Returns the two ends of a result that another thread or runtime computes, in a form that a recording can keep.
    ///
    /// Send the result through the [`Reply`], and await the [`Response`] in a [future](Self::spawn_future). A recording
    /// needs an encoding for `T`. In a [replay](Self::is_replay) the response is the recorded one, so start no work.
    pub fn recorded_result<T: Send + 'static>(&self) -> (Reply<Result<T, Error>>, Response<T>) {
        let (reply, response) = oneshot();
        let deliver: Box<dyn FnOnce(_) + Send> = Box::new(|result| reply.finish(result));
        let deliver = match self.state.driver.journal() {
            Some(journal) => journal.expect_result(deliver),
            None => deliver,
        };
        (Reply::from_fn(|result| deliver(result.unwrap_or_else(|| Err(reply_dropped())))), response)
    }

    /// Cancels a future, producer, request or job. Returns `false` if the task had already ended.
    ///
    /// The task delivers no more messages. A job that has not started will never run. A change of files that has
    /// already gone to the pool is finished, before later operations on its path.
    pub fn cancel_task(&mut self, task: TaskId) -> bool {
        taped!(self.cancel_task(task) => self.state.cancel_task(task.0))
    }

    /// Returns a handle to the loop's clock, which a future can keep.
    pub fn clock(&self) -> Clock {
        self.state.clock.clone()
    }

    /// Returns a handle through which async code reads and writes the stream.
    ///
    /// Reading starts at the next undelivered byte. The stream may still be connecting.
    ///
    /// The stream keeps its owner, layers and settings, and loses its framing. The owner gets no more `on_read`, `on_eof`
    /// or `on_write` about it, but does get its `on_close`. That holds for a new owner too. While the future has unread
    /// input, the stream cannot be moved or released, and adding a layer closes it.
    ///
    /// A graceful shutdown takes a client as answered once its future waits for more input, and the stream's futures
    /// have no [request](Address::request) under way.
    pub fn async_stream(&mut self, stream: StreamId) -> Result<AsyncStream, Error> {
        taped!(self.async_stream(stream) => self.state.streams.try_command(stream.0, |conn| conn.add_future()))
    }
}
