//! An axum router on the loop, with no tokio runtime and no other thread: `axum [ADDR [CERT KEY]]`.
//!
//! `GET /` greets, `POST /echo` streams its body back, `/ws` is a WebSocket that a handler echoes, and `GET /count`
//! asks that handler how many messages it has had. Try `curl --http2-prior-knowledge http://127.0.0.1:7000/`.

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{any, get, post};
use hyper_util::service::TowerToHyperService;
use maypole::{Address, Context, EventLoop, Handler, ListenOptions, Reply, Result, StreamId};
use maypole_handlers::ShutdownOnCtrlC;
use maypole_handlers::hyper::{Server, Upgrade, alpn_protocols};
use maypole_handlers::tls::{self, Tls};
use maypole_handlers::websocket::{self, Kind, Options, WebSocket};
use std::sync::Arc;

struct Count(Reply<u64>);

#[derive(Default)]
struct Echo {
    messages: u64,
}

impl Handler<Count> for Echo {
    fn on_read(&mut self, cx: &mut Context<Count>, stream: StreamId, message: &[u8]) -> Result {
        self.messages += 1;
        let kind = cx.layer(stream).map_or(Kind::Binary, WebSocket::kind);
        websocket::send(cx, stream, kind, message);
        Ok(())
    }

    fn on_message(&mut self, _: &mut Context<Count>, Count(reply): Count) -> Result {
        reply.send(self.messages);
        Ok(())
    }
}

async fn count(State(echo): State<Address<Count>>) -> Result<String, StatusCode> {
    let count = echo.request(Count).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    Ok(format!("{count}\n"))
}

async fn upgrade(State(echo): State<Address<Count>>) -> Response {
    Upgrade::new(echo.id(), Options::new()).into_response()
}

fn main() -> Result {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("warn"));
    let mut args = std::env::args().skip(1);
    let address = args.next().unwrap_or("127.0.0.1:7000".into());
    let mut options = ListenOptions::new();
    if let Some(certificate) = args.next() {
        let mut config = tls::server_config(certificate, args.next().ok_or("usage: axum [ADDR [CERT KEY]]")?)?;
        config.alpn_protocols = alpn_protocols();
        let config = Arc::new(config);
        options = options.layer(move || Tls::server(config.clone()));
    }

    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(ShutdownOnCtrlC);
    let echo = event_loop.spawn(Echo::default());
    let router = Router::new()
        .route("/", get(async || "hello from maypole\n"))
        // Without a type, a browser would run whatever page another site has posted here.
        .route("/echo", post(async |body: Body| ([("content-type", "application/octet-stream")], body)))
        .route("/count", get(count))
        .route("/ws", any(upgrade))
        .with_state(echo.address());
    let server = event_loop.spawn(Server::new(TowerToHyperService::new(router)));
    let listener = event_loop.with(&server, |_, cx| cx.listen_with(address, &options))??;
    println!("listening on {}", event_loop.with(&server, |_, cx| cx.listener_addr(listener))??);
    Ok(event_loop.run()?)
}
