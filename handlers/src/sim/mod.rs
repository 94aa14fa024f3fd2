//! Scripted HTTP and WebSocket peers for a [simulation](maypole::sim). It needs the feature `sim`.
//!
//! Each wraps a [`Peer`](maypole::sim::Peer), from `Sim::connect` for a client or from `PeerListener::accept` for a
//! server. Nothing blocks, so run the simulation between a request and the look at its answer. They panic if the other
//! end breaks its protocol, which fails the test.

mod http;
mod websocket;

pub use http::{HttpMessage, HttpPeer};
pub use websocket::WebSocketPeer;
