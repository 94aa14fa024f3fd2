//! The members on one loop: their lines go to the hub, and what the hub decides is written to them.

use super::command::Command;
use super::credit::{LINE_COST, member_credit};
use super::message::{Bundle, Credit, Delivery, Form, HubMail, Permit, Request, Run, ShardMail, ToHub, ToShard};
use super::sessions::{self, Hello, LINE_SLACK};
use super::telnet::{self, LONGEST_LINE, TelnetLines};
use super::text::{Name, RoomKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use maypole::{Address, Builder, Closed, Error, Handler, ListenerId, MemoryCharge, Result, Scope, StreamId};
use maypole_handlers::Broadcast;
use maypole_handlers::websocket::WebSocket;
use std::collections::BTreeMap;

type Context<'a> = maypole::Context<'a, ToShard>;

/// The state of each stream.
#[derive(Default, Serialize, Deserialize)]
struct Member {
    /// `None` until it has a name.
    form: Option<Form>,
    is_leaving: bool,
    owes: usize,
    /// It stays paused until it owes nothing.
    awaits_answer: bool,
    is_paused: bool,
}

/// The members of one room that get its lines.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Room {
    plain: Broadcast,
    numbered: Broadcast,
}

/// Serves whatever chat clients it is given.
#[derive(Debug, Serialize, Deserialize)]
pub struct Shard {
    index: usize,
    hub: Address<ToHub>,
    rooms: BTreeMap<RoomKey, Room>,
    batch: Vec<Run>,
    lent: usize,
}

impl Handler<ToShard> for Shard {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        self.tell_hub(HubMail::Hello(self.index, cx.address()));
        Ok(())
    }

    fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
        self.on_adopt(cx, stream)
    }

    fn on_adopt(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        cx.set_state(stream, Member::default());
        cx.set_framing(stream, TelnetLines::new(LONGEST_LINE));
        cx.write(stream, "* what is your name?\n");
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, line: &[u8]) -> Result {
        let (line, answer) = telnet::decode(line);
        // A WebSocket carries only text.
        if !answer.is_empty() && cx.layer::<WebSocket>(stream).is_none() {
            cx.write(stream, answer);
        }
        let line = String::from_utf8_lossy(&line);
        // A file saved on Windows may begin with a byte order mark.
        let line = line.trim_start_matches('\u{feff}');
        let request = match cx.state::<Member>(stream) {
            _ if line.trim().is_empty() => return Ok(()),
            Some(Member { form: Some(Form::Plain), .. }) => Command::parse(line).map(Request::Command),
            Some(Member { form: Some(Form::Numbered), .. }) => match sessions::parse_send(line) {
                Some(send) => send.map(|(number, command)| Request::Numbered(number, command)),
                None => Command::parse(line).map(Request::Command),
            },
            // Otherwise any web page could speak here, through the body of a request.
            _ if is_request_line(line) => {
                cx.write(stream, "! this port is for nc or telnet; a browser needs the address given to --web\n");
                Ok(Request::Disconnect)
            }
            _ if Command::parse(line) == Ok(Command::Quit) => Ok(Request::Disconnect),
            _ => match Hello::parse(line) {
                Some(hello) => hello.map(|hello| Request::Hello(Box::new(hello))),
                None => Name::new(line.trim()).map(Request::Register).map_err(|rule| format!("{rule}; try another")),
            },
        };
        self.request(cx, stream, request.unwrap_or_else(Request::Refuse), line.len())
    }

    fn on_bad_frame(&mut self, cx: &mut Context, stream: StreamId, error: &Error) -> Result {
        cx.write(stream, format!("! {error}\n"));
        self.request(cx, stream, Request::Disconnect, 0)
    }

    fn on_eof(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        self.request(cx, stream, Request::Disconnect, 0)
    }

    fn on_close(&mut self, cx: &mut Context, stream: StreamId, closed: Closed) -> Result {
        super::log_close(cx, stream, &closed);
        if cx.is_shutting_down() { Ok(()) } else { self.request(cx, stream, Request::Disconnect, 0) }
    }

    fn on_message(&mut self, cx: &mut Context, ToShard(mail): ToShard) -> Result {
        match mail {
            ShardMail::SendBatch => self.send_batch(cx),
            ShardMail::Deliveries(bundles, load) => {
                for bundle in bundles {
                    self.unpack(cx, bundle);
                }
                // So that more comes only after this turn's flush, and after the next turn's reads.
                cx.defer(ToShard(ShardMail::Written(load)));
            }
            ShardMail::Written(load) => drop(load),
            ShardMail::NextPage(member, listing, _permit) => self.request(cx, member, Request::NextPage(listing), 0)?,
            ShardMail::Released { member, cost } => self.on_released(cx, member, cost),
            ShardMail::CaughtUp => {}
            ShardMail::HubStopped => self.say_goodbye(cx),
        }
        Ok(())
    }

    // It runs on until the hub has sent the last lines, some of which may come from other shards.
    fn on_shutdown(&mut self, cx: &mut Context) -> Result {
        self.send_batch(cx);
        if self.hub.send(ToHub(HubMail::Closing)).is_err() {
            self.say_goodbye(cx);
        }
        Ok(())
    }

    fn save_checkpoint(&self, _: &Context) -> Result<Option<Vec<u8>>> {
        Ok(Some(postcard::to_stdvec(self)?))
    }

    fn restore_checkpoint(&mut self, _: &mut Context, saved: &[u8]) -> Result {
        *self = postcard::from_bytes(saved)?;
        Ok(())
    }

    // Credit bounds it, and a refused release would pause a speaker for ever.
    fn mailbox_limit(&self) -> usize {
        usize::MAX
    }
}

impl Shard {
    /// Each shard of a hub needs an index of its own.
    pub fn new(index: usize, hub: Address<ToHub>) -> Self {
        Self { index, hub, rooms: BTreeMap::new(), batch: Vec::new(), lent: 0 }
    }

    /// Adds those that a recording of shards and their hub needs.
    pub fn add_encodings(builder: Builder) -> Builder {
        // Every line passes through these, and postcard is quicker than what `record_serde` uses.
        fn add<T: Serialize + DeserializeOwned + 'static>(builder: Builder) -> Builder {
            builder
                .record_encoding::<T>(|value| Ok(postcard::to_stdvec(value)?), |bytes| Ok(postcard::from_bytes(bytes)?))
        }
        add::<ToHub>(add::<ToShard>(add::<Member>(builder)))
    }

    fn tell_hub(&self, mail: HubMail) {
        // The hub is gone only during a shutdown.
        let _ = self.hub.send(ToHub(mail));
    }

    fn send_batch(&mut self, cx: &Scope) {
        let mut batch = std::mem::take(&mut self.batch);
        for Run { permit, .. } in &mut batch {
            permit.memory = cx.charge_memory(permit.cost);
        }
        self.tell_hub(HubMail::Requests(self.index, batch));
    }

    fn say_goodbye(&mut self, cx: &mut Scope) {
        for room in std::mem::take(&mut self.rooms).into_values() {
            for members in [room.plain, room.numbered] {
                members.send(cx, "* the server is shutting down\n");
            }
        }
        cx.stop();
    }

    /// Adds the request to this turn's batch, and pauses the member if it must wait.
    fn request(&mut self, cx: &mut Context, stream: StreamId, request: Request, len: usize) -> Result {
        if request.is_question() && !cx.can_write(stream) {
            return Ok(());
        }
        let is_shutting_down = cx.is_shutting_down();
        let Some(member) = cx.state_mut::<Member>(stream).filter(|member| !member.is_leaving) else { return Ok(()) };
        let cost = len + LINE_COST;
        member.owes += cost;
        member.is_leaving = matches!(request, Request::Disconnect) || matches!(request.command(), Some(Command::Quit));
        // An answer can be far longer than its question, and the one to a name decides what the next line is.
        member.awaits_answer = !request.command().is_some_and(Command::is_speech);
        self.lent += cost;
        member.is_paused = is_shutting_down || !member.may_speak(self.lent);
        if member.is_paused {
            cx.pause(stream);
        }
        match self.batch.last_mut() {
            Some(run) if run.member == stream => {
                run.requests.push(request);
                run.permit.cost += cost;
            }
            _ => {
                if self.batch.is_empty() {
                    // While the shard is stopping this is refused, and there is nobody to tell.
                    let _ = cx.address().send(ToShard(ShardMail::SendBatch));
                }
                let permit = Permit { shard: cx.address(), member: stream, cost, memory: MemoryCharge::default() };
                self.batch.push(Run { member: stream, requests: vec![request], permit });
            }
        }
        Ok(())
    }

    fn on_released(&mut self, cx: &mut Scope, stream: StreamId, cost: usize) {
        self.lent -= cost;
        if cx.is_shutting_down() {
            return;
        }
        let Some(member) = cx.state_mut::<Member>(stream) else { return };
        member.owes -= cost;
        member.awaits_answer &= member.owes > 0;
        if member.is_paused && member.may_speak(self.lent) {
            member.is_paused = false;
            cx.resume(stream);
        }
    }

    fn unpack(&mut self, cx: &mut Context, Bundle { deliveries, permit }: Bundle) {
        let drained = cx.pace(|cx| {
            for delivery in deliveries {
                self.deliver(cx, delivery, &permit);
            }
        });
        if let Some(drained) = drained {
            cx.spawn_future(async {
                drained.await;
                drop(permit);
                ToShard(ShardMail::CaughtUp)
            });
        }
    }

    fn deliver(&mut self, cx: &mut Context, delivery: Delivery, permit: &Credit) {
        match delivery {
            Delivery::Room(room, speaker, texts) => {
                let Some(room) = self.rooms.get(&room) else { return };
                for (members, text) in [(&room.plain, texts.plain), (&room.numbered, texts.numbered)] {
                    match speaker {
                        Some(speaker) => members.send_except(cx, speaker, text),
                        None => members.send(cx, text),
                    }
                }
            }
            Delivery::Member(member, text) => cx.write(member, text),
            Delivery::Admit(stream, form) => {
                if let Some(member) = cx.state_mut::<Member>(stream) {
                    member.form = Some(form);
                }
                if form == Form::Numbered {
                    cx.set_framing(stream, TelnetLines::new(LONGEST_LINE + LINE_SLACK).whole_only().continued());
                }
            }
            Delivery::Enter(room, stream, form) => {
                let room = self.rooms.entry(room).or_default();
                let members = if form == Form::Plain { &mut room.plain } else { &mut room.numbered };
                members.join(cx, stream);
            }
            Delivery::Exit(key, stream) => {
                let room = self.rooms.entry(key.clone()).or_default();
                room.plain.leave(stream);
                room.numbered.leave(stream);
                if room.plain.members().is_empty() && room.numbered.members().is_empty() {
                    self.rooms.remove(&key);
                }
            }
            Delivery::MorePages(member, listing) => {
                let flushed = cx.flushed(member);
                let permit = permit.clone();
                cx.spawn_future(async move {
                    if let Some(flushed) = flushed {
                        flushed.await;
                    }
                    ToShard(ShardMail::NextPage(member, listing, permit))
                });
            }
            Delivery::Close(member) => cx.close(member),
        }
    }
}

fn is_request_line(line: &str) -> bool {
    matches!(line.split(' ').collect::<Vec<_>>()[..], [_, _, "HTTP/1.0" | "HTTP/1.1"])
}

impl Member {
    fn may_speak(&self, lent: usize) -> bool {
        !self.is_leaving && !self.awaits_answer && self.owes < member_credit(lent)
    }
}
