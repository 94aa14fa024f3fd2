use super::inbox::Inbox;
use super::patience::Patience;
use super::router::{Incoming, Outgoing, Purpose};
use super::wire::{self, ASK, Outcome, SEND, Subject};
use super::{NOT_RECORDED, Nats, Subscription};
use futures_util::future::{Either, select};
use maypole::{Clock, Context, Error, ErrorKind, Reply, TaskId};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fmt;
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::coop::unconstrained;

/// The address of the handlers that serve a name, in any process. Created by [`Nats::remote`].
///
/// The handlers receive messages of type `Q` and reply with `A`. Each message goes to one handler, at most once. The
/// sender always receives the outcome:
///
/// | Error | Did a handler receive the message? |
/// |---|---|
/// | [`Gone`](ErrorKind::Gone): nobody serves the name | no |
/// | [`Overflow`](ErrorKind::Overflow): a buffer at either end is full, or the handler is far behind | no |
/// | `Io(NotConnected)` | no |
/// | [`FrameTooLong`](ErrorKind::FrameTooLong), [`BadMessage`](ErrorKind::BadMessage) | no, unless the error is about the answer |
/// | [`ReplyDropped`](ErrorKind::ReplyDropped), [`ReplyTimeout`](ErrorKind::ReplyTimeout), `Io(ConnectionReset)` | perhaps |
pub struct Remote<Q, A = ()> {
    nats: Nats,
    subject: Subject,
    types: PhantomData<fn(Q) -> A>,
}

impl<Q, A> Remote<Q, A> {
    pub(super) fn new(nats: Nats, subject: Subject) -> Self {
        Self { nats, subject, types: PhantomData }
    }

    /// Registers the calling handler to receive messages for this name, until it stops or cancels the task.
    ///
    /// Each message and its [`Reply`] are delivered as `request(message, reply)`. A reply to a [`send`](Self::send) is
    /// discarded. An ask whose timeout passes while it waits for the handler is not delivered. If it passes later,
    /// [`Reply::is_wanted`] turns false.
    ///
    /// The handler receives `failure(error)` when the connection is lost, a message is rejected, or a reply cannot be
    /// sent. It stays registered after such an error.
    pub fn serve<M: 'static>(
        &self,
        cx: &mut Context<M>,
        mut request: impl FnMut(Q, Reply<A>) -> M + 'static,
        mut failure: impl FnMut(Error) -> M + 'static,
    ) -> TaskId
    where
        Q: DeserializeOwned,
        A: Serialize + Send + 'static,
    {
        let subject = self.subject.clone();
        let clock = cx.clock();
        self.nats.receive(cx, Purpose::Serve, &self.subject.text, move |subscription, item| {
            match item.and_then(|incoming| take(subscription, incoming, &clock)) {
                Ok((question, reply)) => request(question, reply),
                Err(error) => failure(subject.explain("serving", &error)),
            }
        })
    }

    /// Sends `message`, and delivers the outcome to the calling handler as `done(result)`.
    ///
    /// The result is `Ok` once the message has been delivered to a serving handler.
    pub fn send<M: 'static>(
        &self,
        cx: &mut Context<M>,
        message: &Q,
        timeout: Duration,
        done: impl FnOnce(Result<(), Error>) -> M + 'static,
    ) -> TaskId
    where
        Q: Serialize,
    {
        self.exchange(cx, SEND, message, timeout, done)
    }

    /// Sends `question`, and delivers the reply to the calling handler as `answer(result)`, like
    /// [`ask`](maypole::Scope::ask).
    pub fn ask<M: 'static>(
        &self,
        cx: &mut Context<M>,
        question: &Q,
        timeout: Duration,
        answer: impl FnOnce(Result<A, Error>) -> M + 'static,
    ) -> TaskId
    where
        Q: Serialize,
        A: DeserializeOwned + 'static,
    {
        self.exchange(cx, ASK, question, timeout, answer)
    }

    fn exchange<M: 'static, T: DeserializeOwned + 'static>(
        &self,
        cx: &mut Context<M>,
        kind: u8,
        message: &impl Serialize,
        timeout: Duration,
        done: impl FnOnce(Result<T, Error>) -> M + 'static,
    ) -> TaskId {
        cx.end_recording(NOT_RECORDED);
        if cx.is_replay() {
            return cx.spawn_future(std::future::pending());
        }
        let patience = (kind == ASK).then(|| Patience { since: cx.now(), timeout });
        let (id, reply_to, answer) = self.nats.router.add_ask(patience);
        let ask = PendingAsk { nats: self.nats.clone(), id };
        let subject = self.subject.clone();
        let sent = wire::encode(kind, message).and_then(|payload| {
            self.nats.publish(Outgoing { subject: subject.text.clone(), reply_to: Some(reply_to), patience, payload })
        });
        let sleep = cx.clock().sleep(timeout);
        let outcome = async move {
            let _ask = ask;
            sent?;
            match select(pin!(unconstrained(answer)), pin!(sleep)).await {
                Either::Left((Ok(answer), _)) => Outcome::decode(&answer?),
                _ => Err(Error::new(ErrorKind::ReplyTimeout, format_args!("no reply within {timeout:?}"))),
            }
        };
        let operation = if kind == ASK { "cannot ask" } else { "cannot send to" };
        cx.spawn_request(async move { done(outcome.await.map_err(|error| subject.explain(operation, &error))) })
    }
}

struct PendingAsk {
    nats: Nats,
    id: u64,
}

impl Drop for PendingAsk {
    fn drop(&mut self) {
        self.nats.router.remove_ask(self.id);
    }
}

/// Where the outcome of one message goes.
struct Sender {
    nats: Nats,
    inbox: Arc<Inbox>,
    subject: Option<Arc<str>>,
}

impl Sender {
    fn tell(&self, message: impl FnOnce(Arc<str>) -> Outgoing) -> Result<(), ErrorKind> {
        let Some(subject) = self.subject.clone() else { return Ok(()) };
        self.nats.publish(message(subject)).map_err(|error| self.report(&error))
    }

    fn report(&self, error: &Error) -> ErrorKind {
        self.inbox.report(Error::new(error.kind(), format_args!("cannot answer: {error}")));
        error.kind()
    }

    fn refuse(&self, outcome: Outcome) {
        let _reported = self.tell(|subject| outcome.to(subject));
    }

    fn answer(&self, answer: &impl Serialize) {
        let payload = wire::encode(Outcome::Answered as u8, answer).map_err(|error| self.report(&error));
        match payload.and_then(|payload| self.tell(|subject| Outgoing::one_way(subject, payload))) {
            Err(ErrorKind::FrameTooLong) => self.refuse(Outcome::TooLarge),
            Err(ErrorKind::Custom | ErrorKind::Overflow) => self.refuse(Outcome::Dropped),
            Ok(()) | Err(_) => {}
        }
    }
}

fn take<Q: DeserializeOwned, A: Serialize + Send + 'static>(
    subscription: &Subscription,
    incoming: Incoming,
    clock: &Clock,
) -> Result<(Q, Reply<A>), Error> {
    let sender =
        Sender { nats: subscription.nats.clone(), inbox: subscription.inbox.clone(), subject: incoming.reply_to };
    let decoded = wire::decode(&[SEND, ASK], &incoming.payload);
    let (kind, question) = decoded.inspect_err(|_| sender.refuse(Outcome::Undecodable))?;
    if kind == SEND {
        sender.answer(&());
        return Ok((question, Reply::from_fn(drop)));
    }
    let unanswered = subscription.inbox.add_unanswered(incoming.payload.len());
    let time_left = incoming.patience.map_or(Duration::MAX, |patience| patience.time_left(clock.now()));
    let reply = clock.reply_within(time_left, move |answer: Option<A>| {
        drop(unanswered);
        match answer {
            Some(answer) => sender.answer(&answer),
            None => sender.refuse(Outcome::Dropped),
        }
    });
    Ok((question, reply))
}

impl<Q, A> Clone for Remote<Q, A> {
    fn clone(&self) -> Self {
        Self::new(self.nats.clone(), self.subject.clone())
    }
}

impl<Q, A> fmt::Debug for Remote<Q, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Remote").field(&self.subject.name).finish()
    }
}
