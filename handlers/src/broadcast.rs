use maypole::{Scope, StreamId, StreamOptions};
use std::rc::Rc;
use std::time::Duration;

const KIB: usize = 1024;
/// From this size the members share one copy of a message.
const SHARED_SIZE: usize = 16 * KIB;

/// Streams of one loop that hear the same messages, none of which can hold up the rest for long.
///
/// A speaker, which is a stream whose `on_read` sends to the group, is paused while any member is over 256 KiB behind.
/// So a fast speaker evicts no healthy reader. A member that has not caught up within a second pauses nobody until it
/// does, and is dropped at 1 MiB. The others miss nothing. [`Scope::pace`] holds back a speaker that is no stream.
///
/// ```
/// use maypole::{Context, Handler, ListenerId, Result, StreamId};
/// use maypole_handlers::Broadcast;
///
/// struct Relay(Broadcast);
///
/// impl Handler for Relay {
///     fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
///         self.0.join(cx, stream);
///         Ok(())
///     }
///
///     fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
///         self.0.send_except(cx, stream, data);
///         Ok(())
///     }
/// }
/// ```
#[derive(Debug, Clone)]
pub struct Broadcast {
    /// Sorted.
    members: Vec<StreamId>,
    policy: fn(StreamOptions) -> StreamOptions,
    /// At this size it forgets the members that closed without leaving.
    sweep_at: usize,
}

impl Default for Broadcast {
    fn default() -> Self {
        Self::with_policy(Self::default_policy)
    }
}

impl Broadcast {
    /// An empty group, with the [default policy](Self::default_policy).
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty group, which gives its members the [marks](StreamOptions::marks),
    /// [stall time](StreamOptions::stall_time) and [limit](StreamOptions::queue_limit) that `policy` sets.
    pub fn with_policy(policy: fn(StreamOptions) -> StreamOptions) -> Self {
        Self { members: Vec::new(), policy, sweep_at: 0 }
    }

    /// Sets the sizes and the time named above. A listener whose options have them saves each member its own copy.
    pub fn default_policy(options: StreamOptions) -> StreamOptions {
        options.marks(64 * KIB, 256 * KIB).stall_time(Duration::from_secs(1)).queue_limit(1024 * KIB)
    }

    /// Adds `stream`, and applies the policy to it for good. False if it was a member already, or has closed.
    pub fn join(&mut self, cx: &mut Scope, stream: StreamId) -> bool {
        if self.members.len() >= self.sweep_at {
            self.members.retain(|&member| cx.is_open(member));
            self.sweep_at = 2 * self.members.len();
        }
        let Err(place) = self.members.binary_search(&stream) else { return false };
        let joins = cx.is_open(stream) && cx.configure(stream, self.policy).is_ok();
        if joins {
            self.members.insert(place, stream);
        }
        joins
    }

    /// Takes `stream` out. False if it was no member. One that just closes is forgotten too, at some later `join`.
    pub fn leave(&mut self, stream: StreamId) -> bool {
        self.members.binary_search(&stream).map(|place| self.members.remove(place)).is_ok()
    }

    /// Those that have joined, and have neither left nor been forgotten.
    pub fn members(&self) -> &[StreamId] {
        &self.members
    }

    /// Writes `data` to every member.
    pub fn send(&self, cx: &mut Scope, data: impl AsRef<[u8]>) {
        write_to(cx, self.members.iter().copied(), data.as_ref());
    }

    /// Writes `data` to every member but `speaker`.
    pub fn send_except(&self, cx: &mut Scope, speaker: StreamId, data: impl AsRef<[u8]>) {
        write_to(cx, self.members.iter().copied().filter(|&member| member != speaker), data.as_ref());
    }
}

fn write_to(cx: &mut Scope, members: impl Iterator<Item = StreamId>, data: &[u8]) {
    if data.len() < SHARED_SIZE {
        members.for_each(|member| cx.write(member, data));
    } else {
        let shared = Rc::<[u8]>::from(data);
        members.for_each(|member| cx.write_owned(member, shared.clone()));
    }
}
