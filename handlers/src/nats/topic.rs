use super::Nats;
use super::router::{Outgoing, Purpose};
use super::wire::{self, PUBLISH, Subject};
use maypole::{Context, Error, TaskId};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fmt;
use std::marker::PhantomData;

/// A publish/subscribe topic that delivers messages of type `T` to every subscriber, in any process. Created by
/// [`Nats::topic`].
pub struct Topic<T> {
    nats: Nats,
    subject: Subject,
    types: PhantomData<fn(T) -> T>,
}

impl<T> Topic<T> {
    pub(super) fn new(nats: Nats, subject: Subject) -> Self {
        Self { nats, subject, types: PhantomData }
    }

    /// Sends `message` to the current subscribers, at most once. It never blocks, and works on any thread.
    ///
    /// While the send buffer is over half full, it [pauses](maypole::Pause) the stream or producer whose input,
    /// item or task's result is being handled.
    ///
    /// Fails if there is no connection, the buffer is full or the message is too large. A replay publishes nothing.
    pub fn publish(&self, message: &T) -> Result<(), Error>
    where
        T: Serialize,
    {
        let outgoing = |payload| Outgoing::one_way(self.subject.text.clone(), payload);
        let publish = |payload| maypole::side_effect(|| self.nats.publish(outgoing(payload)));
        wire::encode(PUBLISH, message)
            .and_then(publish)
            .map_err(|error| self.subject.explain("cannot publish to", &error))
    }

    /// Subscribes the calling handler to the topic, until it stops or cancels the task. The task is a
    /// [producer](maypole::Scope::spawn_producer). One that feeds a client ends only at its next message after the
    /// close, so cancel it in that client's `on_eof` and `on_close`.
    ///
    /// Each published value is delivered as `message(value)`. Where messages were lost or cannot be decoded, the
    /// handler receives `failure(error)` instead. The subscription continues after such an error.
    pub fn subscribe<M: 'static>(
        &self,
        cx: &mut Context<M>,
        mut message: impl FnMut(T) -> M + 'static,
        mut failure: impl FnMut(Error) -> M + 'static,
    ) -> TaskId
    where
        T: DeserializeOwned,
    {
        let subject = self.subject.clone();
        self.nats.receive(cx, Purpose::Subscribe, &self.subject.text, move |_, item| {
            match item.and_then(|incoming| wire::decode(&[PUBLISH], &incoming.payload)) {
                Ok((_, decoded)) => message(decoded),
                Err(error) => failure(subject.explain("in the topic", &error)),
            }
        })
    }
}

impl<T> Clone for Topic<T> {
    fn clone(&self) -> Self {
        Self::new(self.nats.clone(), self.subject.clone())
    }
}

impl<T> fmt::Debug for Topic<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Topic").field(&self.subject.name).finish()
    }
}
