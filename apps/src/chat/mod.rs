//! The chat server. `docs/programs.md` has the protocol.

mod command;
mod rooms;
mod text;

use command::{Command, HELP};
use maypole::framing::Lines;
use maypole::{Closed, Context, Error, Handler, ListenerId, Result, Scope, StreamId, StreamOptions};
use rooms::Rooms;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;
use text::Name;

const KIB: usize = 1024;
const LONGEST_LINE: usize = 4 * KIB;
/// A list is broken into notices of this many items, which keeps each under the longest line.
const ITEMS_PER_LINE: usize = 20;

/// The settings that a member's stream needs: the policy for slow members is all here.
pub fn stream_options() -> StreamOptions {
    StreamOptions::new().marks(64 * KIB, 256 * KIB).stall_time(Duration::from_secs(1)).queue_limit(1024 * KIB)
}

/// The state of a stream whose client has a name.
#[derive(Clone)]
struct Member {
    name: Name,
    room: Name,
}

/// Runs the chat on whatever listeners it is given.
#[derive(Debug, Default)]
pub struct Chat {
    /// Members by the keys of their names.
    names: BTreeMap<Rc<str>, StreamId>,
    rooms: Rooms,
}

/// An error for the member to read.
type Refusal = String;

impl Handler for Chat {
    fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
        cx.set_framing(stream, Lines::new(LONGEST_LINE));
        cx.write(stream, "* what is your name?\n");
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, line: &[u8]) -> Result {
        let line = String::from_utf8_lossy(line);
        // A file saved on Windows may begin with a byte order mark.
        let line = line.trim_start_matches('\u{feff}').trim_end_matches('\r');
        let outcome = match cx.state::<Member>(stream).cloned() {
            _ if line.trim().is_empty() => Ok(()),
            None => self.admit(cx, stream, line.trim()).map_err(|refusal| format!("{refusal}; try another")),
            Some(member) => Command::parse(line).and_then(|command| self.obey(cx, stream, member, command)),
        };
        outcome.unwrap_or_else(|refusal| cx.write(stream, format!("! {refusal}\n")));
        Ok(())
    }

    fn on_bad_frame(&mut self, cx: &mut Context, stream: StreamId, error: &Error) -> Result {
        cx.write(stream, format!("! {error}\n"));
        self.dismiss(cx, stream);
        Ok(())
    }

    fn on_eof(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        self.dismiss(cx, stream);
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context, stream: StreamId, closed: Closed) -> Result {
        log::info!("{stream}: {closed}");
        self.dismiss(cx, stream);
        Ok(())
    }

    fn on_shutdown(&mut self, cx: &mut Context) -> Result {
        // With the names forgotten, nobody is told of each other member's leaving.
        for member in std::mem::take(&mut self.names).into_values() {
            cx.write(member, "* the server is shutting down\n");
        }
        cx.stop();
        Ok(())
    }
}

impl Chat {
    fn admit(&mut self, cx: &mut Scope, stream: StreamId, name: &str) -> Result<(), Refusal> {
        let name = Name::new(name)?;
        self.claim(&name, stream)?;
        let room = self.rooms.enter(cx, &self.rooms.lobby.clone(), stream, &name);
        cx.write(stream, format!("* welcome, {name}: you are in {room}, and /help lists the commands\n"));
        cx.set_state(stream, Member { name, room });
        Ok(())
    }

    fn claim(&mut self, name: &Name, stream: StreamId) -> Result<(), Refusal> {
        let holder = *self.names.entry(name.key.clone()).or_insert(stream);
        if holder == stream { Ok(()) } else { Err(format!("the name {name} is taken")) }
    }

    /// Closes the stream. The room hears now, and only once, however long the flush takes.
    fn dismiss(&mut self, cx: &mut Scope, stream: StreamId) {
        if let Some(Member { name, room }) = cx.state(stream).cloned()
            && self.names.get(&name.key) == Some(&stream)
        {
            self.names.remove(&name.key);
            self.rooms.leave(cx, &room, stream, &name);
        }
        cx.close(stream);
    }

    fn obey(&mut self, cx: &mut Scope, stream: StreamId, member: Member, command: Command) -> Result<(), Refusal> {
        let Member { name, room } = member;
        match command {
            Command::Say(text) => self.rooms.tell(cx, &room, stream, &format!("<{name}> {text}\n")),
            Command::Me(text) => self.rooms.tell(cx, &room, stream, &format!("~ {name} {text}\n")),
            Command::Msg(target, text) => {
                let target = self.names.get(&target.key).ok_or_else(|| format!("nobody is called {target}"))?;
                cx.write(*target, format!("[{name}] {text}\n"));
            }
            Command::Join(new) if new.key == room.key => cx.write(stream, format!("* you are already in {room}\n")),
            Command::Join(new) => {
                self.rooms.leave(cx, &room, stream, &name);
                let room = self.rooms.enter(cx, &new, stream, &name);
                cx.write(stream, format!("* you are now in {room}\n"));
                cx.set_state(stream, Member { name, room });
            }
            Command::Nick(new) => {
                self.claim(&new, stream)?;
                if new.key != name.key {
                    self.names.remove(&name.key);
                }
                self.rooms.tell(cx, &room, stream, &format!("* {name} is now known as {new}\n"));
                cx.write(stream, format!("* you are now known as {new}\n"));
                cx.set_state(stream, Member { name: new, room });
            }
            Command::Who => {
                let name_of = |&other: &StreamId| cx.state::<Member>(other).map(|other| other.name.to_string());
                let names: Vec<_> = self.rooms.members(&room).iter().filter_map(name_of).collect();
                cx.write(stream, listing(&format!("members of {room}"), &names));
            }
            Command::Rooms => {
                let rooms: Vec<_> = self.rooms.list().map(|(room, size)| format!("{room} ({size})")).collect();
                cx.write(stream, listing("rooms", &rooms));
            }
            Command::Help => cx.write(stream, HELP),
            Command::Quit => {
                cx.write(stream, "* goodbye\n");
                self.dismiss(cx, stream);
            }
        }
        Ok(())
    }
}

fn listing(title: &str, items: &[String]) -> String {
    items.chunks(ITEMS_PER_LINE).map(|items| format!("* {title}: {}\n", items.join(", "))).collect()
}
