//! A WebSocket server and client.
//!
//! `websocket [ADDR]` echoes each message, text or binary. `websocket ADDR TEXT` sends TEXT to such a server and prints
//! the reply. The client retries for as long as the server is unreachable.

use maypole::{Closed, ConnectOptions, Context, EventLoop, Handler, ListenOptions, Result, StreamId};
use maypole_handlers::websocket::{self, Kind, Options, WebSocket};
use maypole_handlers::{Reconnect, ShutdownOnCtrlC};

struct Server {
    address: String,
}

impl Handler for Server {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let options = ListenOptions::new().layer(|| WebSocket::server(Options::new()));
        let listener = cx.listen_with(&self.address, &options)?;
        println!("listening on {}", cx.listener_addr(listener)?);
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, message: &[u8]) -> Result {
        let kind = cx.layer(stream).map_or(Kind::Binary, WebSocket::kind);
        websocket::send(cx, stream, kind, message);
        Ok(())
    }
}

struct Client {
    address: String,
    text: String,
}

impl Handler for Client {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let host = self.address.clone();
        let options =
            ConnectOptions::new().layer(move || WebSocket::client(&host, "/", Options::new().kind(Kind::Text)));
        cx.spawn(Reconnect::new(&self.address, cx.id()).options(options));
        Ok(())
    }

    fn on_adopt(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        cx.write(stream, &self.text);
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, stream: StreamId, message: &[u8]) -> Result {
        println!("{:?}", String::from_utf8_lossy(message));
        cx.close(stream);
        cx.stop();
        Ok(())
    }

    fn on_close(&mut self, _: &mut Context, _: StreamId, closed: Closed) -> Result {
        if let Some(error) = closed.error() {
            eprintln!("{error}");
        }
        Ok(())
    }
}

fn main() -> Result {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("warn"));
    let mut event_loop = EventLoop::new()?;
    let mut args = std::env::args().skip(1);
    event_loop.spawn(ShutdownOnCtrlC);
    let address = args.next().unwrap_or("127.0.0.1:7000".into());
    match args.next() {
        None => _ = event_loop.spawn(Server { address }),
        Some(text) => _ = event_loop.spawn(Client { address, text }),
    }
    Ok(event_loop.run()?)
}
