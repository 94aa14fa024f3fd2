use maypole::{Scope, StreamId, StreamOptions};
use std::collections::HashMap;

use std::time::Duration;

const KIB: usize = 1024;
/// The default limit of any stream.
const SKIP_HARD_LIMIT: usize = 64 * KIB * KIB;

/// What a [`Broadcast`] does when a member reads more slowly than messages are sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[cfg_attr(feature = "record", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum SlowMember {
    /// Applies backpressure: pauses the senders while the member's write queue is over its
    /// [high-water mark](Broadcast::marks).
    ///
    /// A member that keeps catching up within the [stall time](Broadcast::stall_time) slows the whole group to its own
    /// speed. A member that takes longer stops pausing the senders until it has caught up, and is disconnected at its
    /// [queue limit](Broadcast::queue_limit). With the defaults, it must read some hundreds of KB a second to outlast a
    /// flood, and 64 KiB more for each sender that takes part in it.
    #[default]
    Pace,
    /// Disconnects the member at its [queue limit](Broadcast::queue_limit), with
    /// [`Overflow`](maypole::ErrorKind::Overflow). Senders are never paused.
    Disconnect,
    /// Skips whole messages for the member. Senders are never paused.
    ///
    /// Skipping starts with the first message sent while the member is at its [queue limit](Broadcast::queue_limit),
    /// and ends when its write queue is empty. [`Broadcast::take_skipped`] returns the number of skipped messages.
    Skip,
}

/// The state of a stream that has missed messages.
#[derive(Default)]
#[cfg_attr(feature = "record", derive(serde::Serialize, serde::Deserialize))]
struct Skipped {
    messages: u64,
    is_behind: bool,
}

/// Writes the same messages to a group of streams on one loop. [`Channels`](crate::Channels) span several loops.
///
/// [`SlowMember`] lists the policies for a member that falls behind. In those policies, a sender is a stream whose
/// `on_read` callback sends to the group. Use [`Scope::pace`] to apply backpressure to a source that is not a stream.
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
#[cfg_attr(feature = "record", derive(serde::Serialize, serde::Deserialize))]
pub struct Broadcast {
    members: Vec<StreamId>,
    /// Where each is in `members`.
    places: HashMap<StreamId, usize>,
    policy: SlowMember,
    marks: (usize, usize),
    stall_time: Duration,
    queue_limit: usize,
    /// At this size it forgets the members that closed without leaving.
    sweep_at: usize,
}

impl Default for Broadcast {
    fn default() -> Self {
        let marks = (64 * KIB, 256 * KIB);
        let stall_time = Duration::from_secs(1);
        let queue_limit = 1024 * KIB;
        Self {
            members: Vec::new(),
            places: HashMap::new(),
            policy: SlowMember::default(),
            marks,
            stall_time,
            queue_limit,
            sweep_at: 0,
        }
    }
}

impl Broadcast {
    /// Creates an empty group with the default policy, which pauses the senders for a slow member.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the policy for a member that falls behind. Default: [`SlowMember::Pace`].
    #[must_use]
    pub fn policy(mut self, policy: SlowMember) -> Self {
        self.policy = policy;
        self
    }

    /// Sets the [low- and high-water marks](StreamOptions::marks) for streams that join. Default: 64 KiB and 256 KiB.
    /// They apply under [`SlowMember::Pace`].
    #[must_use]
    pub fn marks(mut self, low: usize, high: usize) -> Self {
        self.marks = (low, high);
        self
    }

    /// Sets the [stall time](StreamOptions::stall_time) for streams that join. Default: 1 s.
    /// It applies under [`SlowMember::Pace`].
    #[must_use]
    pub fn stall_time(mut self, time: Duration) -> Self {
        self.stall_time = time;
        self
    }

    /// Sets the [write queue limit](StreamOptions::queue_limit) for streams that join. Default: 1 MiB.
    /// Under [`SlowMember::Skip`], messages are skipped from this size on.
    #[must_use]
    pub fn queue_limit(mut self, bytes: usize) -> Self {
        self.queue_limit = bytes;
        self
    }

    /// Returns `options` with the settings that the policy needs.
    ///
    /// If a listener's stream options already have these settings, each member does not need its own copy of the
    /// options.
    pub fn apply_policy(&self, options: StreamOptions) -> StreamOptions {
        let never_pause = |options: StreamOptions| options.marks(usize::MAX, usize::MAX);
        match self.policy {
            SlowMember::Pace => {
                options.marks(self.marks.0, self.marks.1).stall_time(self.stall_time).queue_limit(self.queue_limit)
            }
            SlowMember::Disconnect => never_pause(options).queue_limit(self.queue_limit),
            // With room for the last message, and for the handler's own writes.
            SlowMember::Skip => {
                never_pause(options).queue_limit(self.queue_limit.saturating_mul(2).max(SKIP_HARD_LIMIT))
            }
        }
    }

    /// Adds `stream` to the group, and applies the policy to its options permanently.
    ///
    /// Returns `false` if the stream is already a member or has closed.
    pub fn join(&mut self, cx: &mut Scope, stream: StreamId) -> bool {
        if self.members.len() >= self.sweep_at {
            self.members.retain(|&member| cx.is_open(member));
            self.places = self.members.iter().copied().zip(0..).collect();
            self.sweep_at = 2 * self.members.len();
        }
        if self.has(stream) {
            return false;
        }
        let joins = cx.is_open(stream) && cx.configure(stream, |options| self.apply_policy(options)).is_ok();
        if joins {
            self.places.insert(stream, self.members.len());
            self.members.push(stream);
        }
        joins
    }

    pub(crate) fn has(&self, stream: StreamId) -> bool {
        self.places.contains_key(&stream)
    }

    /// Removes `stream` from the group. Returns `false` if it was not a member.
    ///
    /// A member that closes without leaving is removed by some later call to `join`.
    pub fn leave(&mut self, stream: StreamId) -> bool {
        let Some(place) = self.places.remove(&stream) else { return false };
        self.members.swap_remove(place);
        if let Some(&moved) = self.members.get(place) {
            self.places.insert(moved, place);
        }
        if self.members.len() < self.members.capacity() / 8 {
            self.members.shrink_to(2 * self.members.len());
            self.places.shrink_to(2 * self.members.len());
        }
        true
    }

    /// Returns the members, in no particular order.
    ///
    /// This includes closed streams that neither `leave` nor a later `join` has removed yet.
    pub fn members(&self) -> &[StreamId] {
        &self.members
    }

    /// Writes `data` to every member.
    pub fn send(&self, cx: &mut Scope, data: impl AsRef<[u8]>) {
        self.send_to(cx, self.members.iter().copied(), data.as_ref());
    }

    /// Writes `data` to every member but `speaker`.
    pub fn send_except(&self, cx: &mut Scope, speaker: StreamId, data: impl AsRef<[u8]>) {
        self.send_to(cx, self.members.iter().copied().filter(|&member| member != speaker), data.as_ref());
    }

    /// Returns how many messages `stream` has missed under [`SlowMember::Skip`], and resets the count.
    ///
    /// The count covers all groups. Call this in [`on_write`](maypole::Handler::on_write), which runs once the member
    /// has caught up, and tell the peer about the gap.
    pub fn take_skipped(cx: &mut Scope, stream: StreamId) -> u64 {
        cx.state_mut::<Skipped>(stream).map_or(0, |skipped| std::mem::take(&mut skipped.messages))
    }

    /// Lets a flight recorder keep what [`SlowMember::Skip`] notes on a stream. A replay needs that.
    #[cfg(feature = "record")]
    pub fn record_skipped(builder: maypole::Builder) -> maypole::Builder {
        builder.record_serde::<Skipped>()
    }

    fn send_to(&self, cx: &mut Scope, members: impl Iterator<Item = StreamId>, data: &[u8]) {
        if self.policy == SlowMember::Skip {
            let keeping_up: Vec<_> = members.filter(|&member| !self.skips(cx, member)).collect();
            cx.write_to_each(keeping_up, data);
        } else {
            cx.write_to_each(members, data);
        }
    }

    /// Whether `member` is to miss the next message, which is then counted.
    fn skips(&self, cx: &mut Scope, member: StreamId) -> bool {
        let queued = cx.queued(member);
        let is_at_limit = queued >= self.queue_limit.max(1);
        if is_at_limit && cx.state::<Skipped>(member).is_none() {
            cx.set_state(member, Skipped::default());
        }
        let Some(skipped) = cx.state_mut::<Skipped>(member) else { return false };
        skipped.is_behind = is_at_limit || skipped.is_behind && queued > 0;
        skipped.messages += u64::from(skipped.is_behind);
        skipped.is_behind
    }
}
