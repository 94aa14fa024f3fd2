//! Sends messages to handlers on other machines through [NATS](https://nats.io). It needs the feature `nats`.
//!
//! A [`Remote`] is a typed address: each message goes to one of the handlers that serve its name. A [`Topic`] delivers
//! to every subscriber. `docs/nats.md` lists the guarantees.
//!
//! ```
//! use maypole::{Context, Error, EventLoop, Handler, Reply, Result};
//! use maypole_handlers::nats::{Options, Remote, MemoryServer};
//! use std::time::Duration;
//!
//! enum Message { Double(u32, Reply<u32>), Doubled(Result<u32, Error>), Failed(Error) }
//! struct Doubler(Remote<u32, u32>);
//!
//! impl Handler<Message> for Doubler {
//!     fn on_start(&mut self, cx: &mut Context<Message>) -> Result {
//!         self.0.serve(cx, Message::Double, Message::Failed);
//!         self.0.ask(cx, &21, Duration::from_secs(1), Message::Doubled);
//!         Ok(())
//!     }
//!
//!     fn on_message(&mut self, cx: &mut Context<Message>, message: Message) -> Result {
//!         match message {
//!             Message::Double(number, reply) => reply.send(number * 2),
//!             Message::Doubled(answer) => {
//!                 assert_eq!(answer?, 42);
//!                 cx.stop();
//!             }
//!             Message::Failed(error) => return Err(error.into()),
//!         }
//!         Ok(())
//!     }
//! }
//!
//! # fn main() -> Result {
//! // With a server: `Nats::connect("nats://127.0.0.1", &Options::new())?`
//! let nats = MemoryServer::new().connect(&Options::new());
//! let mut event_loop = EventLoop::new()?;
//! event_loop.spawn(Doubler(nats.remote("double")?));
//! # Ok(event_loop.run()?) }
//! ```

mod client;
mod credentials;
mod inbox;
mod memory_server;
mod options;
mod outbox;
mod patience;
mod receipts;
mod remote;
mod router;
mod topic;
mod url;
mod wire;

pub use credentials::Credentials;
pub use memory_server::MemoryServer;
pub use options::Options;
pub use remote::Remote;
pub use topic::Topic;
pub use url::Servers;

use inbox::{Inbox, Item};
use maypole::{Context, Error, TaskId};
use router::{Incoming, Outgoing, Purpose, Router};
use std::fmt;
use std::sync::Arc;
use std::task::{self, Poll};
use wire::Outcome;

const NOT_RECORDED: &str = "a handler uses NATS";

/// What carries the messages: async-nats, or the server in memory. It gives what arrives to a [`Router`].
trait Transport: Send + Sync {
    /// The most bytes in a payload.
    fn message_limit(&self) -> usize;
    fn publish(&self, message: Outgoing) -> Result<(), Error>;
    /// Ready unless much waits to be published.
    fn poll_room(&self, _: &mut task::Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }
    /// Those that are `is_shared` take turns.
    fn subscribe(&self, id: u64, subject: &str, is_shared: bool);
    fn unsubscribe(&self, id: u64);
}

/// A connection to NATS. Clones share the connection, and work on any thread and any loop.
///
/// It reconnects automatically, and its subscriptions then resume.
///
/// The connection lasts until all its clones, and every `Remote`, `Topic` and subscription made from it, are dropped.
/// The last drop waits until the server has read all that was published: for up to 30 s, unless it falls silent.
/// It does not wait during an outage.
#[derive(Clone)]
pub struct Nats {
    router: Arc<Router>,
    transport: Arc<dyn Transport>,
}

impl Nats {
    /// Connects to `url`, such as `nats://host:4222`, `tls://user:password@host` or `token@host`. Several servers of one
    /// cluster are separated by commas.
    ///
    /// A server that says nothing is tried again with TLS first, as its setting `handshake_first` needs. So this blocks
    /// for up to 10 s per server: call it before the loop runs or in a job. The connection runs on the
    /// shared tokio runtime of the [bridge](crate::tokio::Bridge::new).
    pub fn connect(url: &str, options: &Options) -> Result<Self, Error> {
        let router = Arc::new(Router::new(options, rand::random()));
        let transport = Arc::new(client::Client::connect(url, options, &router)?);
        Ok(Self::new(router, transport))
    }

    fn new(router: Arc<Router>, transport: Arc<dyn Transport>) -> Self {
        transport.subscribe(router::ANSWERS, &router.answer_subjects(), false);
        Self { router, transport }
    }

    /// Returns the address of the handlers that serve `name`, for messages of type `Q` and replies of type `A`.
    ///
    /// A name is any text of 1 to 256 bytes.
    pub fn remote<Q, A>(&self, name: &str) -> Result<Remote<Q, A>, Error> {
        Ok(Remote::new(self.clone(), wire::Subject::new(self.router.namespace(), "name", name)?))
    }

    /// Returns the topic `name`, for messages of type `T`. A name is any text of 1 to 256 bytes.
    pub fn topic<T>(&self, name: &str) -> Result<Topic<T>, Error> {
        Ok(Topic::new(self.clone(), wire::Subject::new(self.router.namespace(), "topic", name)?))
    }

    /// Reports changes in the connection's state to the handler, as the message `change(result)`.
    ///
    /// The result is an error when the connection is lost or the server reports an error. It is `Ok` when the
    /// connection is restored. This lets a handler that only publishes find out that its latest messages may be lost.
    pub fn watch<M: 'static>(
        &self,
        cx: &mut Context<M>,
        mut change: impl FnMut(Result<(), Error>) -> M + 'static,
    ) -> TaskId {
        self.receive(cx, Purpose::Watch, "", move |_, item| change(item.map(drop)))
    }

    /// Makes a subscription that ends with the handler. Once that drains, it gets only what has arrived.
    fn receive<M: 'static>(
        &self,
        cx: &mut Context<M>,
        purpose: Purpose,
        subject: &str,
        mut to_message: impl FnMut(&Subscription, Item) -> M + 'static,
    ) -> TaskId {
        cx.end_recording(NOT_RECORDED);
        if cx.is_replay() {
            return cx.spawn_future(std::future::pending());
        }
        let (id, inbox) = self.router.add_inbox(purpose, cx.charge_memory(0));
        let is_subscribed = purpose != Purpose::Watch;
        if is_subscribed {
            self.transport.subscribe(id, subject, purpose == Purpose::Serve);
        }
        let mut subscription = Subscription { nats: self.clone(), id, inbox, is_subscribed };
        let handler = cx.address();
        let clock = cx.clock();
        cx.spawn_producer(move |cx| {
            let is_ending = is_subscribed && handler.is_draining();
            if is_ending {
                subscription.unsubscribe();
            }
            if purpose == Purpose::Serve {
                subscription.refuse(subscription.inbox.take_late(clock.now()), Outcome::Full);
            }
            // Otherwise the answers would be refused once the work is done. An outage must be told of all the same.
            let Self { transport, router } = &subscription.nats;
            let must_wait =
                purpose == Purpose::Serve && transport.poll_room(cx).is_pending() && router.check_connected().is_ok();
            match subscription.inbox.poll_next(cx, must_wait) {
                Poll::Pending if is_ending && !must_wait && subscription.inbox.is_empty() => Poll::Ready(None),
                item => item.map(|item| Some(to_message(&subscription, item))),
            }
        })
    }

    fn publish(&self, message: Outgoing) -> Result<(), Error> {
        self.router.check_connected()?;
        wire::check_size(message.payload.len(), self.transport.message_limit())?;
        self.transport.publish(message)
    }
}

impl fmt::Debug for Nats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Nats").field("is_connected", &self.router.check_connected().is_ok()).finish_non_exhaustive()
    }
}

struct Subscription {
    nats: Nats,
    id: u64,
    inbox: Arc<Inbox>,
    is_subscribed: bool,
}

impl Subscription {
    fn unsubscribe(&mut self) {
        if std::mem::take(&mut self.is_subscribed) {
            self.nats.transport.unsubscribe(self.id);
        }
    }

    fn refuse(&self, messages: Vec<Incoming>, outcome: Outcome) {
        for sender in messages.into_iter().filter_map(|message| message.reply_to) {
            // A sender that cannot be told has its timeout.
            let _ = self.nats.publish(outcome.to(sender));
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.unsubscribe();
        self.nats.router.remove_inbox(self.id);
        self.refuse(self.inbox.close(), Outcome::Dropped);
    }
}
