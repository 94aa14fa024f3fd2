//! A client library that needs tokio, used from a handler: `redis [ADDR [REDIS_URL]]`.
//!
//! A client sends `incr KEY` and receives the new value. After `follow CHANNEL`, it receives the messages published on
//! that channel until it disconnects.

use futures_util::StreamExt;
use maypole::framing::Lines;
use maypole::{Closed, Context, Error, EventLoop, Handler, ListenerId, Result, StreamId, TaskId};
use maypole_handlers::ShutdownOnCtrlC;
use maypole_handlers::tokio::Bridge;
use redis::aio::ConnectionManager;
use redis::{AsyncTypedCommands, Client, RedisResult};
use tokio::sync::mpsc::Sender;

const MOST_BEHIND: usize = 1024 * 1024;

/// The outer error is the task's own, such as a panic.
type Outcome<T> = Result<RedisResult<T>, Error>;

enum Message {
    Connected(Outcome<ConnectionManager>),
    Counted(StreamId, Outcome<isize>),
    Published(StreamId, String),
    Unsubscribed(StreamId, Outcome<()>),
}

struct Gateway {
    address: String,
    client: Client,
    redis: Option<ConnectionManager>,
}

async fn follow(client: Client, channel: String, lines: Sender<String>) -> RedisResult<()> {
    let mut subscriber = client.get_async_pubsub().await?;
    subscriber.subscribe(channel).await?;
    let mut messages = subscriber.into_on_message();
    while let Some(message) = messages.next().await {
        let line = format!("{}\n", message.get_payload_bytes().escape_ascii());
        if lines.send(line).await.is_err() {
            break;
        }
    }
    Ok(())
}

fn flatten<T>(outcome: Outcome<T>) -> Result<T> {
    Ok(outcome??)
}

impl Handler<Message> for Gateway {
    fn on_start(&mut self, cx: &mut Context<Message>) -> Result {
        Bridge::new().spawn(cx, ConnectionManager::new(self.client.clone()), Message::Connected);
        Ok(())
    }

    fn on_accept(&mut self, cx: &mut Context<Message>, stream: StreamId, _: ListenerId) -> Result {
        cx.set_framing(stream, Lines::new(1024).require_ending());
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context<Message>, stream: StreamId, line: &[u8]) -> Result {
        if cx.state::<TaskId>(stream).is_some() {
            return Ok(());
        }
        let words: Vec<_> = str::from_utf8(line)?.split_whitespace().collect();
        match words[..] {
            [] => {}
            // Otherwise any web page could send commands here, through the body of a request.
            [_, _, "HTTP/1.1"] => cx.close(stream),
            [command, key] if command.eq_ignore_ascii_case("incr") => {
                let mut redis = self.redis.clone().ok_or("not connected")?;
                let key = key.to_owned();
                let count = async move { redis.incr(key, 1).await };
                Bridge::new().spawn(cx, count, move |count| Message::Counted(stream, count));
                // One command at a time keeps the answers in order, and a client from starting tasks without limit.
                cx.pause(stream);
            }
            [command, channel] if command.eq_ignore_ascii_case("follow") => {
                // The library reads ahead without limit, so a slow follower is disconnected and not waited for.
                cx.configure(stream, |options| options.marks(usize::MAX, usize::MAX).queue_limit(MOST_BEHIND))?;
                let client = self.client.clone();
                let channel = channel.to_owned();
                let task = Bridge::new().spawn_producer(
                    cx,
                    |lines| follow(client, channel, lines),
                    move |line| Message::Published(stream, line),
                    move |outcome| Message::Unsubscribed(stream, outcome),
                );
                cx.set_state(stream, task);
            }
            _ => cx.write(stream, "error: try `incr KEY` or `follow CHANNEL`\n"),
        }
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<Message>, message: Message) -> Result {
        match message {
            Message::Connected(redis) => {
                self.redis = Some(flatten(redis).map_err(|error| format!("cannot connect to Redis: {error}"))?);
                let listener = cx.listen(&self.address)?;
                println!("listening on {}", cx.listener_addr(listener)?);
            }
            Message::Counted(stream, count) => {
                match flatten(count) {
                    Ok(count) => cx.write(stream, format!("{count}\n")),
                    Err(error) => cx.write(stream, format!("error: {error}\n")),
                }
                cx.resume(stream);
            }
            Message::Published(stream, line) => cx.write(stream, line),
            Message::Unsubscribed(stream, outcome) => {
                let error = flatten(outcome).err().unwrap_or("Redis has gone".into());
                cx.write(stream, format!("error: {error}\n"));
                cx.close(stream);
            }
        }
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context<Message>, stream: StreamId, _: Closed) -> Result {
        if let Some(&task) = cx.state::<TaskId>(stream) {
            cx.cancel_task(task);
        }
        Ok(())
    }
}

fn main() -> Result {
    let mut args = std::env::args().skip(1);
    let address = args.next().unwrap_or("127.0.0.1:7000".into());
    let client = Client::open(args.next().unwrap_or("redis://127.0.0.1/".into()))?;
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(ShutdownOnCtrlC);
    event_loop.spawn(Gateway { address, client, redis: None });
    Ok(event_loop.run()?)
}
