//! A complete echo server. Try it with `nc 127.0.0.1 7000`.

use maypole::{Context, EventLoop, Handler, Result, StreamId};

struct Echo;

impl Handler for Echo {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let listener = cx.listen(std::env::args().nth(1).unwrap_or("127.0.0.1:7000".into()))?;
        println!("listening on {}", cx.listener_addr(listener)?);
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
        cx.write(stream, data);
        Ok(())
    }
}

fn main() -> Result {
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(Echo);
    Ok(event_loop.run()?)
}
