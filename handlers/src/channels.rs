use crate::Broadcast;
use crate::lock::lock;
use maypole::TimerId;
use maypole::{
    Address, Context, Drained, Error, ErrorKind, Group, Handler, MemoryCharge, Reply, Result, Scope, StreamId,
};
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{fmt, mem};

/// With this much waiting for slow members on one loop, messages wait no longer if nobody awaits them or memory is short.
const MOST_HELD: usize = 4 << 20;
/// About what a message takes besides its data.
const MESSAGE_MEMORY: usize = 256;
/// How often a loop looks for stuck ones, while publishers wait.
const STUCK_CHECK: Duration = Duration::from_millis(500);

/// Named [`Broadcast`]s that span the loops of a group. Clones share the channels.
///
/// All members of a channel get its messages in one order, on whichever loop they are. A message crosses to each loop
/// once, with no copy, and layers such as WebSocket's encode it once there.
///
/// ```no_run
/// use maypole::{Context, Group, Handler, ListenerId, Result, StreamId};
/// use maypole_handlers::{Broadcast, Channels};
///
/// struct Relay(Channels);
///
/// impl Handler for Relay {
///     fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
///         self.0.join(cx, "all", stream);
///         Ok(())
///     }
///
///     fn on_read(&mut self, cx: &mut Context, _: StreamId, data: &[u8]) -> Result {
///         // A stream with many tasks is paused, so this paces the sender.
///         let published = self.0.publish("all", data);
///         cx.spawn_request(async { _ = published.await });
///         Ok(())
///     }
/// }
///
/// # fn main() -> Result {
/// let mut group = Group::new(4)?;
/// let channels = Channels::new(&mut group, Broadcast::new());
/// let relays = group.each(move |_, event_loop| event_loop.spawn(Relay(channels.clone())));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Channels(Arc<Shared>);

struct Shared {
    /// By loop.
    relays: Vec<(Address<Event>, Arc<Mutex<Members>>)>,
    order: Arc<Mutex<Order>>,
}

/// Its lock puts the messages in one order.
#[derive(Default)]
struct Order {
    published: u64,
    /// By loop.
    lanes: Vec<Lane>,
}

#[derive(Default)]
struct Lane {
    /// The replies for the messages that the loop has yet to write, by the messages' numbers. If the loop is stuck, other
    /// loops drop these replies so that publishers stop waiting.
    replies: BTreeMap<u64, Reply<()>>,
    /// The number of the latest message that its mailbox has taken.
    accepted: u64,
    /// The same for its relay.
    handled: u64,
    is_stuck: bool,
}

impl Lane {
    fn is_awaited(&self, number: u64) -> bool {
        self.replies.get(&number).is_some_and(Reply::is_wanted)
    }
}

/// The channels' members on one loop. Only that loop takes the lock.
struct Members {
    settings: Broadcast,
    channels: BTreeMap<String, Broadcast>,
    /// With this many channels it forgets those whose members have all closed.
    sweep_at: usize,
}

struct Message {
    number: u64,
    channel: String,
    data: Box<[u8]>,
}

impl Message {
    fn size(&self) -> usize {
        MESSAGE_MEMORY + self.channel.len() + self.data.len()
    }
}

enum Event {
    Publish(Arc<Message>),
    Drained(String),
}

impl Channels {
    /// Spawns a background handler on each loop of `group`. Each channel has the policy and limits of `settings`, which
    /// has no members.
    pub fn new(group: &mut Group, settings: Broadcast) -> Self {
        let order = Arc::<Mutex<Order>>::default();
        let shared = order.clone();
        let relays = group.each(move |index, event_loop| {
            lock(&shared).lanes.push(Lane::default());
            let members =
                Arc::new(Mutex::new(Members { settings: settings.clone(), channels: BTreeMap::new(), sweep_at: 0 }));
            let relay = Relay {
                members: members.clone(),
                order: shared.clone(),
                index,
                has_timer: false,
                last: 0,
                waiting: BTreeMap::new(),
                held: [0; 2],
            };
            (event_loop.spawn(relay).address(), members)
        });
        Self(Arc::new(Shared { relays, order }))
    }

    fn members(&self, cx: &Scope) -> MutexGuard<'_, Members> {
        lock(&self.0.relays[cx.loop_index()].1)
    }

    /// No checkpoint has the members, so a flight recorder keeps the answer, as the error of a side effect.
    fn is_known_member(&self, cx: &Scope, channel: &str, stream: StreamId) -> bool {
        let is_member = || self.members(cx).channels.get(channel).is_some_and(|channel| channel.has(stream));
        maypole::side_effect(|| if is_member() { Err(Error::new(ErrorKind::Custom, "a member")) } else { Ok(()) })
            .is_err()
    }

    /// Adds `stream` to a channel, as [`Broadcast::join`] does. `cx` must be on a loop of the group.
    ///
    /// It gets each message that this loop writes from now on. That includes those published before which are still on
    /// their way, or wait for a slow member. To join them to a history, number the messages.
    pub fn join(&self, cx: &mut Scope, channel: &str, stream: StreamId) -> bool {
        if self.is_known_member(cx, channel, stream) {
            return false;
        }
        let Members { settings, channels, sweep_at } = &mut *self.members(cx);
        if channels.len() >= *sweep_at {
            channels.retain(|_, channel| channel.members().iter().any(|&member| cx.is_open(member)));
            *sweep_at = 2 * channels.len();
        }
        channels.entry(channel.into()).or_insert_with(|| settings.clone()).join(cx, stream)
    }

    /// Removes `stream` from a channel. Returns `false` if it was not a member. A stream that closes need not leave.
    pub fn leave(&self, cx: &Scope, channel: &str, stream: StreamId) -> bool {
        let was_member = self.is_known_member(cx, channel, stream);
        self.members(cx).channels.get_mut(channel).is_some_and(|channel| channel.leave(stream)) || was_member
    }

    /// Sends `data` to all members of a channel, from any thread.
    ///
    /// The message is on its way at once. The future ends when every loop has written it, which waits for slow members
    /// under [`SlowMember::Pace`](crate::SlowMember::Pace), so await it before you publish more.
    ///
    /// A loop that is [stuck](Group::run) is not waited for, and misses messages. So does one whose mailbox is full, which
    /// fails the future. Such a loop then closes all its members, so that none sees a gap.
    pub fn publish(&self, channel: &str, data: &[u8]) -> impl Future<Output = Result<(), Error>> + use<> {
        let Order { published, lanes } = &mut *lock(&self.0.order);
        *published += 1;
        let message = Arc::new(Message { number: *published, channel: channel.into(), data: data.into() });
        let mut responses = Vec::with_capacity(lanes.len());
        for ((relay, _), lane) in self.0.relays.iter().zip(lanes).filter(|(_, lane)| !lane.is_stuck) {
            let holders = Arc::strong_count(&message);
            responses.push(relay.request(|reply| {
                lane.replies.insert(message.number, reply);
                Event::Publish(message.clone())
            }));
            // A flight replay drops it without an error.
            if lane.is_awaited(message.number) && Arc::strong_count(&message) > holders {
                lane.accepted = message.number;
            } else {
                lane.replies.remove(&message.number);
            }
        }
        async {
            for response in responses {
                match response.await {
                    // That loop has finished, or is stuck.
                    Err(error) if matches!(error.kind(), ErrorKind::Gone | ErrorKind::ReplyDropped) => {}
                    result => result?,
                }
            }
            Ok(())
        }
    }
}

impl fmt::Debug for Channels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channels").field("loops", &self.0.relays.len()).finish_non_exhaustive()
    }
}

/// Each message with whether its publisher awaits it.
type Queue = VecDeque<(Arc<Message>, bool, MemoryCharge)>;

/// Writes the messages to the members on its loop.
struct Relay {
    members: Arc<Mutex<Members>>,
    order: Arc<Mutex<Order>>,
    /// That of its loop.
    index: usize,
    has_timer: bool,
    /// The number of the latest message.
    last: u64,
    /// For each channel whose members are behind.
    waiting: BTreeMap<String, Queue>,
    /// The size of all those, by whether they are awaited.
    held: [usize; 2],
}

impl Relay {
    /// Returns what to wait for if members are behind.
    fn write(&self, cx: &mut Scope, message: &Message) -> Option<Drained> {
        cx.pace(|cx| self.write_unpaced(cx, message))
    }

    /// A member that is behind meets its queue limit.
    fn write_unpaced(&self, cx: &mut Scope, message: &Message) {
        if let Some(channel) = lock(&self.members).channels.get(&message.channel) {
            channel.send(cx, &message.data);
        }
        let reply = lock(&self.order).lanes[self.index].replies.remove(&message.number);
        if let Some(reply) = reply {
            reply.send(());
        }
    }

    fn publish(&mut self, cx: &mut Context<Event>, message: Arc<Message>) {
        if !mem::replace(&mut self.has_timer, true) {
            cx.set_timer(STUCK_CHECK);
        }
        let Some(mut waiting) = self.waiting.remove(&message.channel) else {
            if let Some(drained) = self.write(cx, &message).filter(|_| !cx.is_shutting_down()) {
                self.wait(cx, message.channel.clone(), drained, VecDeque::new());
            }
            return;
        };
        let is_awaited = lock(&self.order).lanes[self.index].is_awaited(message.number);
        self.held[usize::from(is_awaited)] += message.size();
        waiting.push_back((message.clone(), is_awaited, cx.charge_memory(message.size())));
        // Writing frees no memory while a member is behind, so the backlog is only kept from growing.
        let mut written = 0;
        while let Some((oldest, was_awaited, _)) = waiting.pop_front_if(|(.., memory)| {
            let is_short_of_memory = memory.is_over_budget() && written < message.size();
            self.held[usize::from(is_awaited)] > MOST_HELD && (!is_awaited || is_short_of_memory)
        }) {
            written += oldest.size();
            self.held[usize::from(was_awaited)] -= oldest.size();
            if is_awaited {
                self.write_unpaced(cx, &oldest);
            } else {
                self.write(cx, &oldest);
            }
        }
        self.waiting.insert(message.channel.clone(), waiting);
    }

    fn wait(&mut self, cx: &mut Context<Event>, channel: String, drained: Drained, rest: Queue) {
        self.waiting.insert(channel.clone(), rest);
        cx.spawn_future(async {
            drained.await;
            Event::Drained(channel)
        });
    }

    /// With `is_paced`, it stops when members are behind again.
    fn resume(&mut self, cx: &mut Context<Event>, channel: String, is_paced: bool) {
        let mut waiting = self.waiting.remove(&channel).unwrap_or_default();
        while let Some((message, was_awaited, _)) = waiting.pop_front() {
            self.held[usize::from(was_awaited)] -= message.size();
            if let Some(drained) = self.write(cx, &message).filter(|_| is_paced) {
                return self.wait(cx, channel, drained, waiting);
            }
        }
    }

    /// Closes all members if messages up to `number` have not come.
    fn skip_to(&mut self, cx: &mut Scope, number: u64) {
        if number <= self.last {
            return;
        }
        self.last = number;
        for channel in mem::take(&mut lock(&self.members).channels).values() {
            for &member in channel.members() {
                cx.close_with_error(
                    member,
                    Error::new(ErrorKind::Overflow, "its loop has missed messages of its channels"),
                );
            }
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        lock(&self.order).lanes[self.index].replies.clear();
    }
}

impl Handler<Event> for Relay {
    fn on_start(&mut self, cx: &mut Context<Event>) -> Result {
        cx.run_in_background();
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<Event>, event: Event) -> Result {
        match event {
            Event::Publish(message) => {
                let number = message.number;
                self.skip_to(cx, number - 1);
                self.last = number;
                self.publish(cx, message);
                // No later message may come to show that the last ones were missed.
                let mut order = lock(&self.order);
                let lane = &mut order.lanes[self.index];
                lane.is_stuck = false;
                lane.handled = number;
                let missed = (lane.accepted == number).then_some(order.published);
                drop(order);
                self.skip_to(cx, missed.unwrap_or(number));
            }
            Event::Drained(channel) => self.resume(cx, channel, true),
        }
        Ok(())
    }

    fn on_timer(&mut self, cx: &mut Context<Event>, _: TimerId) -> Result {
        let lanes = &mut lock(&self.order).lanes;
        for index in cx.stuck_loops() {
            // Set the flag only if the stuck loop has a message waiting, since it clears the flag when it handles one.
            lanes[index].is_stuck |= lanes[index].accepted > lanes[index].handled;
            lanes[index].replies.clear();
        }
        self.has_timer = lanes.iter().flat_map(|lane| lane.replies.values()).any(Reply::is_wanted);
        if self.has_timer {
            cx.set_timer(STUCK_CHECK);
        }
        Ok(())
    }

    // The members are about to be closed, so they get what is waiting for them first.
    fn on_shutdown(&mut self, cx: &mut Context<Event>) -> Result {
        while let Some(channel) = self.waiting.keys().next() {
            self.resume(cx, channel.clone(), false);
        }
        Ok(())
    }

    fn message_size(&self) -> Option<fn(&Event) -> usize> {
        Some(|event| if let Event::Publish(message) = event { message.size() } else { 0 })
    }
}
