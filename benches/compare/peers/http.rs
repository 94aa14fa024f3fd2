//! The same router on each.

use axum::Router;
use axum::routing::get;
use hyper_util::service::TowerToHyperService;
use maypole::{EventLoop, ListenOptions};
use maypole_handlers::hyper::Server;
use std::net::TcpListener;

fn router() -> Router {
    // `with_state` makes the routes once, where they would be made again for each request.
    Router::new().route("/", get(async || "hello\n")).with_state(())
}

pub fn maypole(listener: TcpListener) {
    let mut event_loop = EventLoop::new().unwrap();
    let server = event_loop.spawn(Server::new(TowerToHyperService::new(router())));
    event_loop.with(&server, |_, cx| cx.adopt_listener(listener, &ListenOptions::new())).unwrap().unwrap();
    event_loop.run().unwrap();
}

pub fn tokio(listener: TcpListener) {
    let serve = async { axum::serve(tokio::net::TcpListener::from_std(listener)?, router()).await };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(serve).unwrap();
}
