//! One chat on several servers. `docs/chat-nats.md` says what is promised, and how.
//!
//! Every change is a record in one stream of JetStream, the log, and every server applies all of it in order. The
//! [`Backbone`] is the hub's side: it turns changes into records and back. The [`link`] has a thread of its own, and
//! stores and reads those.

mod backbone;
mod client;
mod connection;
mod flags;
mod link;
mod store;
mod streams;

pub(super) use backbone::{Backbone, Finished};
pub(super) use flags::Flags;
