//! Many slow requests, made from one thread, finish in the time of the slowest.

use maypole::framing::Lines;
use maypole::{Closed, Context, EventLoop, Handler, ListenerId, Result, StreamId};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

const REQUESTS: u64 = 50;

/// Reads a number of milliseconds, and answers after that long.
struct SlowServer;

impl Handler<StreamId> for SlowServer {
    fn on_accept(&mut self, cx: &mut Context<StreamId>, stream: StreamId, _: ListenerId) -> Result {
        cx.set_framing(stream, Lines::new(20));
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context<StreamId>, stream: StreamId, line: &[u8]) -> Result {
        // A bad number closes this stream, and nothing else.
        cx.send_after(Duration::from_millis(str::from_utf8(line)?.parse()?), stream);
        // The default `on_eof` waits for no timer, so a client that has finished sending would lose its answer.
        cx.pause(stream);
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<StreamId>, stream: StreamId) -> Result {
        cx.write(stream, "done\n");
        cx.close(stream);
        Ok(())
    }
}

struct Client {
    server: SocketAddr,
    waiting: u64,
}

impl Handler for Client {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        for millis in (1..=REQUESTS).map(|request| request * 10) {
            let stream = cx.connect(self.server);
            cx.set_framing(stream, Lines::new(20));
            cx.set_state(stream, millis);
            cx.write(stream, format!("{millis}\n"));
        }
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, line: &[u8]) -> Result {
        let millis = cx.state::<u64>(stream).ok_or("every stream was given a state")?;
        println!("{millis} ms: {}", line.escape_ascii());
        Ok(())
    }

    fn on_close(&mut self, cx: &mut Context, _: StreamId, closed: Closed) -> Result {
        self.waiting -= 1;
        if self.waiting == 0 {
            cx.shutdown();
        }
        closed.error().map_or(Ok(()), |error| Err(error.to_string().into()))
    }
}

fn main() -> Result {
    let mut event_loop = EventLoop::new()?;
    let server = event_loop.spawn(SlowServer);
    let server = event_loop.with(&server, |_, cx| cx.listen("127.0.0.1:0").and_then(|id| cx.listener_addr(id)))??;
    event_loop.spawn(Client { server, waiting: REQUESTS });
    let start = Instant::now();
    event_loop.run()?;
    let sum = Duration::from_millis((1..=REQUESTS).sum::<u64>() * 10);
    println!("{REQUESTS} requests took {:.2?}; one after another they would take {sum:?}", start.elapsed());
    Ok(())
}
