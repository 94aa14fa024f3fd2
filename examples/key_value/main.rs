//! A store that speaks enough of Redis's protocol for its tools: PING, GET, SET, DEL and EXPIRE.
//!
//! `key_value [ADDR]`, and then `redis-cli set colour green` or `redis-benchmark -t get,set -P 16`.

mod resp;

use maypole::{Error, EventLoop, Handler, ListenerId, Result, StreamId, TimerId};
use maypole_handlers::ShutdownOnCtrlC;
use std::collections::HashMap;
use std::time::Duration;

const MEMORY_LIMIT: usize = 1024 * 1024 * 1024;
/// About what an entry takes beyond its bytes.
const ENTRY_COST: usize = 128;

type Context<'a> = maypole::Context<'a, Expired>;

/// A key's time is up.
struct Expired(Vec<u8>);

struct Entry {
    value: Vec<u8>,
    expiry: Option<TimerId>,
}

#[derive(Default)]
struct Store {
    address: String,
    entries: HashMap<Vec<u8>, Entry>,
    memory: usize,
}

impl Store {
    fn remove(&mut self, cx: &mut Context, key: &[u8]) -> bool {
        let Some(Entry { value, expiry }) = self.entries.remove(key) else { return false };
        if let Some(timer) = expiry {
            cx.cancel_timer(timer);
        }
        self.memory -= key.len() + value.len() + ENTRY_COST;
        true
    }

    fn set(&mut self, cx: &mut Context, key: &[u8], value: &[u8]) -> &'static str {
        let cost = key.len() + value.len() + ENTRY_COST;
        if self.memory + cost > MEMORY_LIMIT {
            return "-OOM the store holds at most 1 GiB\r\n";
        }
        self.remove(cx, key);
        self.entries.insert(key.to_vec(), Entry { value: value.to_vec(), expiry: None });
        self.memory += cost;
        "+OK\r\n"
    }

    fn expire(&mut self, cx: &mut Context, key: &[u8], seconds: &[u8]) -> &'static str {
        match (String::from_utf8_lossy(seconds).parse::<i64>(), self.entries.get_mut(key)) {
            (Err(_), _) => return "-ERR value is not an integer or out of range\r\n",
            (_, None) => return ":0\r\n",
            (Ok(..=0), _) => _ = self.remove(cx, key),
            (Ok(seconds), Some(entry)) => {
                let timer = cx.send_after(Duration::from_secs(seconds.unsigned_abs()), Expired(key.to_vec()));
                if let Some(earlier) = entry.expiry.replace(timer) {
                    cx.cancel_timer(earlier);
                }
            }
        }
        ":1\r\n"
    }
}

fn bulk(bytes: &[u8]) -> Vec<u8> {
    [format!("${}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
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
        // Escaped, so that an answer that quotes it stays one line.
        let command = command[..command.len().min(32)].to_ascii_lowercase().escape_ascii().to_string();
        let answer: Vec<u8> = match (command.as_str(), arguments) {
            ("ping", []) => "+PONG\r\n".into(),
            ("ping", [text]) => bulk(text),
            ("get", [key]) => self.entries.get(*key).map_or_else(|| "$-1\r\n".into(), |entry| bulk(&entry.value)),
            ("set", [key, value]) => self.set(cx, key, value).into(),
            ("del", keys @ [_, ..]) => {
                format!(":{}\r\n", keys.iter().filter(|key| self.remove(cx, key)).count()).into()
            }
            ("expire", [key, seconds]) => self.expire(cx, key, seconds).into(),
            ("ping" | "get" | "set" | "del" | "expire", _) => {
                format!("-ERR wrong number of arguments for '{command}' command\r\n").into()
            }
            _ => format!("-ERR unknown command '{command}'\r\n").into(),
        };
        cx.write_owned(stream, answer);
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
