//! An echo server in async code, with a future for each client and no other runtime.
//!
//! `cargo run --example async_echo [ADDRESS]`

use futures_util::{AsyncReadExt, io};
use maypole::{Context, EventLoop, Handler, ListenerId, Result, StreamId};

struct Server;

/// What a client's future ends with: how many bytes it echoed.
type Outcome = std::io::Result<u64>;

impl Handler<Outcome> for Server {
    fn on_accept(&mut self, cx: &mut Context<Outcome>, stream: StreamId, _: ListenerId) -> Result {
        let (reader, mut writer) = cx.async_stream(stream)?.split();
        // Reading waits while the client is behind, and dropping the halves closes the stream.
        cx.spawn_future(async move { io::copy(reader, &mut writer).await });
        Ok(())
    }

    fn on_message(&mut self, _: &mut Context<Outcome>, outcome: Outcome) -> Result {
        match outcome {
            Ok(bytes) => println!("echoed {bytes} bytes"),
            Err(error) => println!("lost a client: {error}"),
        }
        Ok(())
    }
}

fn main() -> Result {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7000".into());
    let mut event_loop = EventLoop::new()?;
    let server = event_loop.spawn(Server);
    let address = event_loop.with(&server, |_, cx| cx.listen(address).and_then(|id| cx.listener_addr(id)))??;
    println!("listening on {address}");
    Ok(event_loop.run()?)
}
