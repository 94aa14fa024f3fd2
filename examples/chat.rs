//! A chat with names, rooms and private messages, for `nc 127.0.0.1 7000`. The tutorial leads up to it.

use maypole::framing::Lines;
use maypole::{Closed, Error, EventLoop, Handler, ListenerId, Result, StreamId};
use maypole_handlers::{Broadcast, ShutdownOnCtrlC};
use std::collections::btree_map::{BTreeMap, Entry};
use std::time::Duration;

const LONGEST_LINE: usize = 1000;
const LONGEST_NAME: usize = 20;
const TIME_FOR_A_NAME: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Chat {
    /// Only those with members.
    rooms: BTreeMap<String, Broadcast>,
    /// In lower case, so that `Ann` and `ann` cannot be two members.
    names: BTreeMap<String, StreamId>,
}

/// The state of a stream whose client has given its name.
#[derive(Clone)]
struct Member {
    name: String,
    room: String,
}

/// The handler's message: the time for giving a name has passed.
struct TimeIsUp(StreamId);

type Context<'a> = maypole::Context<'a, TimeIsUp>;

fn is_name(text: &str) -> bool {
    (1..=LONGEST_NAME).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric())
}

/// It could command the others' terminals, or reorder what they show. `nc` also sends these for the arrow keys.
fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(' ').unwrap_or((text, ""));
    (word, rest.trim_start())
}

impl Chat {
    fn take_name(&mut self, cx: &mut Context, stream: StreamId, name: &str) {
        if !is_name(name) {
            cx.write(stream, format!("* a name has 1 to {LONGEST_NAME} ASCII letters or digits\n"));
        } else if let Entry::Vacant(free) = self.names.entry(name.to_lowercase()) {
            free.insert(stream);
            self.enter(cx, stream, Member { name: name.into(), room: "lobby".into() });
        } else {
            cx.write(stream, format!("* {name} is taken\n"));
        }
    }

    fn enter(&mut self, cx: &mut Context, stream: StreamId, member: Member) {
        let room = self.rooms.entry(member.room.clone()).or_default();
        room.join(cx, stream);
        room.send(cx, format!("* {} joined {}\n", member.name, member.room));
        cx.set_state(stream, member);
    }

    fn leave(&mut self, cx: &mut Context, stream: StreamId, member: &Member) {
        let Some(room) = self.rooms.get_mut(&member.room) else { return };
        room.leave(stream);
        room.send(cx, format!("* {} left\n", member.name));
        if room.members().is_empty() {
            self.rooms.remove(&member.room);
        }
    }

    fn obey(&mut self, cx: &mut Context, stream: StreamId, member: Member, text: &str) {
        match first_word(text) {
            ("/join", room) if is_name(room) => {
                self.leave(cx, stream, &member);
                self.enter(cx, stream, Member { room: room.to_lowercase(), ..member });
            }
            ("/msg", rest) if rest.contains(' ') => {
                let (name, text) = first_word(rest);
                match self.names.get(&name.to_lowercase()) {
                    Some(&other) => cx.write(other, format!("[{}] {text}\n", member.name)),
                    None => cx.write(stream, format!("* nobody is called {name}\n")),
                }
            }
            ("/quit", "") => cx.close(stream),
            _ if text.starts_with('/') => cx.write(stream, "* commands: /join ROOM, /msg NAME TEXT, /quit\n"),
            _ => {
                if let Some(room) = self.rooms.get_mut(&member.room) {
                    room.send_except(cx, stream, format!("<{}> {text}\n", member.name));
                }
            }
        }
    }
}

impl Handler<TimeIsUp> for Chat {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let listener = cx.listen(std::env::args().nth(1).unwrap_or("127.0.0.1:7000".into()))?;
        println!("listening on {}", cx.listener_addr(listener)?);
        Ok(())
    }

    fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
        cx.set_framing(stream, Lines::new(LONGEST_LINE));
        cx.write(stream, "* your name?\n");
        let timer = cx.send_after(TIME_FOR_A_NAME, TimeIsUp(stream));
        cx.tie_timer(timer, stream);
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, line: &[u8]) -> Result {
        let text = String::from_utf8_lossy(line).replace('\t', " ");
        let text = text.trim_start_matches(['\u{feff}', '\u{200b}']).trim();
        match cx.state::<Member>(stream).cloned() {
            _ if text.is_empty() => {}
            _ if text.contains(is_unsafe) => cx.write(stream, "* not sent: it has control characters\n"),
            // Otherwise any web page could speak here, through the body of a request.
            None if text.ends_with(" HTTP/1.1") => cx.close(stream),
            Some(member) => self.obey(cx, stream, member, text),
            None => self.take_name(cx, stream, text),
        }
        Ok(())
    }

    fn on_bad_frame(&mut self, cx: &mut Context, stream: StreamId, error: &Error) -> Result {
        cx.write(stream, format!("* {error}\n"));
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context, TimeIsUp(stream): TimeIsUp) -> Result {
        if cx.state::<Member>(stream).is_none() {
            cx.write(stream, "* too slow\n");
            cx.close(stream);
        }
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context, stream: StreamId, _: Closed) -> Result {
        if let Some(member) = cx.take_state::<Member>(stream) {
            self.names.remove(&member.name.to_lowercase());
            self.leave(cx, stream, &member);
        }
        Ok(())
    }

    fn on_shutdown(&mut self, cx: &mut Context) -> Result {
        // Without their rooms, members are not told of each other's leaving.
        while let Some((_, room)) = self.rooms.pop_first() {
            room.send(cx, "* closing time\n");
        }
        cx.stop_when_drained();
        Ok(())
    }
}

fn main() -> Result {
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(ShutdownOnCtrlC);
    event_loop.spawn(Chat::default());
    Ok(event_loop.run()?)
}
