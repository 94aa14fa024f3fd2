//! A store that speaks enough of Redis's protocol for its tools: PING, GET, SET, DEL and EXPIRE.
//!
//! `key_value [ADDR]`, and then `redis-cli set colour green` or `redis-benchmark -t get,set -P 16`.

mod resp;

use maypole::{Error, EventLoop, Handler, ListenerId, Result, StreamId, TimerId};
use maypole_handlers::ShutdownOnCtrlC;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

const MEMORY_LIMIT: usize = 1024 * 1024 * 1024;
/// About what an entry takes beyond its bytes.
const ENTRY_COST: usize = 128;

type Context<'a> = maypole::Context<'a, Expired>;

/// A key's time is up.
struct Expired(Arc<[u8]>);

struct Entry {
    value: Vec<u8>,
    expiry: Option<TimerId>,
}

#[derive(Default)]
struct Store {
    address: String,
    entries: HashMap<Arc<[u8]>, Entry>,
    memory: usize,
}

impl Store {
    fn remove(&mut self, cx: &mut Context, key: &[u8]) -> bool {
        let Some(Entry { value, expiry }) = self.entries.remove(key) else { return false };
        if let Some(timer) = expiry {
            cx.cancel_timer(timer);
        }
        self.memory -= cost_of(key, &value);
        true
    }

    fn set(&mut self, cx: &mut Context, key: &[u8], value: &[u8]) -> &'static str {
        let cost = cost_of(key, value);
        let replaced = || self.entries.get(key).map_or(0, |old| cost_of(key, &old.value));
        if self.memory + cost > MEMORY_LIMIT && self.memory + cost - replaced() > MEMORY_LIMIT {
            return "-OOM the store holds at most 1 GiB\r\n";
        }
        self.remove(cx, key);
        self.entries.insert(key.into(), Entry { value: value.to_vec(), expiry: None });
        self.memory += cost;
        "+OK\r\n"
    }

    fn expire(&mut self, cx: &mut Context, key: &[u8], seconds: &[u8]) -> &'static str {
        let shared_key = self.entries.get_key_value(key).map(|(key, _)| key.clone());
        match (String::from_utf8_lossy(seconds).parse::<i64>(), shared_key.zip(self.entries.get_mut(key))) {
            (Err(_), _) => return "-ERR value is not an integer or out of range\r\n",
            (_, None) => return ":0\r\n",
            (Ok(..=0), _) => _ = self.remove(cx, key),
            (Ok(seconds), Some((key, entry))) => {
                let timer = cx.send_after(Duration::from_secs(seconds.unsigned_abs()), Expired(key));
                if let Some(earlier) = entry.expiry.replace(timer) {
                    cx.cancel_timer(earlier);
                }
            }
        }
        ":1\r\n"
    }
}

fn cost_of(key: &[u8], value: &[u8]) -> usize {
    key.len() + value.len() + ENTRY_COST
}

fn bulk(bytes: &[u8]) -> Vec<u8> {
    [format!("${}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

fn refusal(command: &[u8]) -> String {
    // Escaped, so that the answer stays one line.
    let command = command[..command.len().min(32)].to_ascii_lowercase().escape_ascii().to_string();
    match command.as_str() {
        "ping" | "get" | "set" | "del" | "expire" => {
            format!("-ERR wrong number of arguments for '{command}' command\r\n")
        }
        _ => format!("-ERR unknown command '{command}'\r\n"),
    }
}

impl Handler<Expired> for Store {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let listener = cx.listen(&self.address)?;
        println!("listening on {}", cx.listener_addr(listener)?);
        Ok(())
    }

    fn on_accept(&mut self, cx: &mut Context, stream: StreamId, _: ListenerId) -> Result {
        cx.set_framing(stream, resp::Commands::default());
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, frame: &[u8]) -> Result {
        let words = resp::words(frame)?;
        let Some((command, arguments)) = words.split_first() else { return Ok(()) };
        let is = |name: &str| command.eq_ignore_ascii_case(name.as_bytes());
        match arguments {
            [] if is("ping") => cx.write(stream, "+PONG\r\n"),
            [text] if is("ping") => cx.write_owned(stream, bulk(text)),
            [key] if is("get") => match self.entries.get(*key) {
                Some(entry) => cx.write_owned(stream, bulk(&entry.value)),
                None => cx.write(stream, "$-1\r\n"),
            },
            [key, value] if is("set") => {
                let answer = self.set(cx, key, value);
                cx.write(stream, answer);
            }
            [key, seconds] if is("expire") => {
                let answer = self.expire(cx, key, seconds);
                cx.write(stream, answer);
            }
            keys @ [_, ..] if is("del") => {
                let count = keys.iter().filter(|key| self.remove(cx, key)).count();
                cx.write(stream, format!(":{count}\r\n"));
            }
            // Otherwise any web page could give commands, in the body of a request.
            _ if is("post") || is("host:") => cx.close(stream),
            _ => cx.write(stream, refusal(command)),
        }
        Ok(())
    }

    fn on_bad_frame(&mut self, cx: &mut Context, stream: StreamId, error: &Error) -> Result {
        cx.write(stream, format!("-ERR {error}\r\n"));
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context, Expired(key): Expired) -> Result {
        self.remove(cx, &key);
        Ok(())
    }
}

fn main() -> Result {
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(ShutdownOnCtrlC);
    event_loop.spawn(Store { address: std::env::args().nth(1).unwrap_or("127.0.0.1:6379".into()), ..Store::default() });
    Ok(event_loop.run()?)
}
