//! A realtime gateway on two loops: `gateway ADDR AUTH_URL`.
//!
//! `GET /ws/CHANNEL` subscribes by WebSocket, and `GET /events/CHANNEL` by Server-Sent Events. Each first asks
//! `GET AUTH_URL`, with the client's credentials. `POST /publish/CHANNEL` sends its body to all subscribers.

use axum::Router;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{HeaderMap, Request, StatusCode, Uri, header};
use axum::response::Response;
use axum::routing::{get, post};
use hyper_util::service::TowerToHyperService;
use maypole::{Builder, Context, EventLoop, Group, Handler, HandlerId, MemoryBudget};
use maypole::{Result, StreamId};
use maypole_handlers::hyper::client::{Client, Pool};
use maypole_handlers::hyper::{ResponseStream, Server, Upgrade};
use maypole_handlers::websocket::{Kind, Options};
use maypole_handlers::{Broadcast, Channels, ShutdownOnCtrlC};
use std::net::SocketAddr;
use std::time::Duration;

const LOOPS: usize = 2;
const LONGEST_MESSAGE: usize = 256 * 1024;

/// The state of a subscriber's stream.
#[derive(Clone)]
struct Channel(String);

/// Owns the subscribers of one loop.
struct Subscribers(Channels);

impl Handler for Subscribers {
    fn on_adopt(&mut self, cx: &mut Context, stream: StreamId) -> Result {
        let Channel(name) = cx.take_state(stream).ok_or("a stream without a channel")?;
        self.0.join(cx, &name, stream);
        Ok(())
    }

    fn isolates_panics(&self) -> bool {
        true
    }
}

/// What the routes of one loop share.
#[derive(Clone)]
struct App {
    channels: Channels,
    subscribers: HandlerId,
    client: Client,
    auth_url: Uri,
}

impl App {
    async fn authorize(&self, headers: &HeaderMap) -> Result<(), StatusCode> {
        let mut request = Request::new("");
        *request.uri_mut() = self.auth_url.clone();
        let is_credential = |name: &&_| [header::AUTHORIZATION, header::COOKIE].contains(name);
        for (name, value) in headers.iter().filter(|(name, _)| is_credential(name)) {
            request.headers_mut().append(name, value.clone());
        }
        match self.client.fetch(request).await {
            Ok(response) if response.status() == StatusCode::OK => Ok(()),
            Ok(_) => Err(StatusCode::FORBIDDEN),
            Err(error) => {
                log::warn!("cannot ask whether a subscriber is allowed: {error}");
                Err(StatusCode::FORBIDDEN)
            }
        }
    }
}

async fn websocket(
    State(app): State<App>,
    Path(name): Path<String>,
    headers: HeaderMap,
) -> Result<Response, StatusCode> {
    app.authorize(&headers).await?;
    Ok(Upgrade::new(app.subscribers, Options::new().kind(Kind::Text)).state(Channel(name)).into_response())
}

async fn events(State(app): State<App>, Path(name): Path<String>, headers: HeaderMap) -> Result<Response, StatusCode> {
    app.authorize(&headers).await?;
    Ok(ResponseStream::events(app.subscribers).state(Channel(name)).into_response())
}

async fn publish(State(app): State<App>, Path(name): Path<String>, text: String) -> StatusCode {
    match app.channels.publish(&name, text.as_bytes()).await {
        Ok(()) => StatusCode::OK,
        Err(_) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

fn builder() -> Builder {
    EventLoop::builder().memory_budget(MemoryBudget::new(16 << 20))
}

/// Returns the address that it listens on.
fn set_up(group: &mut Group, address: &str, auth_url: &str) -> Result<SocketAddr> {
    let auth_url = auth_url.parse().ok().filter(|url: &Uri| url.scheme().is_some());
    let auth_url = auth_url.ok_or("AUTH_URL must be a URL, such as http://127.0.0.1:9000/check")?;
    let channels = Channels::new(group, Broadcast::new());
    let servers = group.each(move |_, event_loop| {
        let app = App {
            channels: channels.clone(),
            subscribers: event_loop.spawn(Subscribers(channels.clone())).id(),
            client: Client::new(event_loop.spawn(Pool::new().timeout(Duration::from_secs(1))).address()),
            auth_url: auth_url.clone(),
        };
        let router = Router::new()
            .route("/ws/{channel}", get(websocket))
            .route("/events/{channel}", get(events))
            .route("/publish/{channel}", post(publish))
            .layer(DefaultBodyLimit::max(LONGEST_MESSAGE))
            .with_state(app);
        event_loop.spawn(Server::new(TowerToHyperService::new(router)))
    });
    group.first().spawn(ShutdownOnCtrlC);
    let listener = group.listen(address, &servers)?;
    Ok(group.listener_addr(listener)?)
}

fn main() -> Result {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("warn"));
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [address, auth_url] = &args[..] else { return Err("usage: gateway ADDR AUTH_URL".into()) };
    let mut group = builder().build_group(LOOPS)?;
    println!("listening on {}", set_up(&mut group, address, auth_url)?);
    Ok(group.run()?)
}

#[cfg(test)]
#[path = "gateway_tests.rs"]
mod tests;
