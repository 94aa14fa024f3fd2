//! Ready-made handlers and layers for [`maypole`], written on its public API alone.
//!
//! | Feature | Adds |
//! |---|---|
//! | (none) | [`Echo`], [`Proxy`], [`Reconnect`], [`Broadcast`], [`Channels`], [`Monitor`], [`struct@ShutdownOnCtrlC`] |
//! | `tls` | the module `tls`: a layer for any rustls configuration |
//! | `tls-config` | helpers in `tls` that build a configuration from PEM files or the OS's root certificates |
//! | `tls-keys` | helpers in `tls` for a server with no certificate files, and for clients that pin its key |
//! | `websocket` | the module `websocket`: a layer, for servers and clients |
//! | `websocket-deflate` | compression for WebSocket messages |
//! | `http` | the module `http`: a framing for requests |
//! | `hyper` | the module `hyper`: an HTTP/1.1 and HTTP/2 server for axum and other services, and a client |
//! | `tokio` | the module `tokio`: runs futures that need tokio, such as a database client's |
//! | `nats` | the module `nats`: handlers and topics across machines |
//! | `json`, `postcard` | `JsonLines`, `Postcard`: framings for serde messages |
//! | `watch` | `FileWatcher` |
//! | `metrics` | the module `metrics`: counters for Prometheus, and a health check |
//! | `proxy-protocol` | `ProxyProtocol`: a layer that reads the client's address from a PROXY protocol header |
//! | `sim` | the module `sim`: scripted HTTP and WebSocket peers for a simulation |
//! | `systemd` | the module `systemd`, on Unix: socket activation, readiness and the watchdog |

#![forbid(unsafe_code)]

mod broadcast;
mod channels;
mod ctrl_c;
mod echo;
#[cfg(feature = "watch")]
mod file_watcher;
#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "hyper")]
pub mod hyper;
#[cfg(feature = "json")]
mod json;
mod lock;
#[cfg(feature = "metrics")]
pub mod metrics;
mod monitor;
#[cfg(feature = "nats")]
pub mod nats;
#[cfg(any(feature = "hyper", feature = "tokio"))]
mod panic;
#[cfg(feature = "postcard")]
mod postcard;
mod proxy;
#[cfg(feature = "proxy-protocol")]
mod proxy_protocol;
mod reconnect;
#[cfg(feature = "sim")]
pub mod sim;
#[cfg(all(unix, feature = "systemd"))]
pub mod systemd;
#[cfg(feature = "tls")]
pub mod tls;
#[cfg(feature = "tokio")]
pub mod tokio;
#[cfg(feature = "websocket")]
pub mod websocket;

pub use broadcast::{Broadcast, SlowMember};
pub use channels::Channels;
pub use ctrl_c::ShutdownOnCtrlC;
pub use echo::Echo;
#[cfg(feature = "watch")]
pub use file_watcher::FileWatcher;
#[cfg(feature = "json")]
pub use json::JsonLines;
pub use monitor::Monitor;
#[cfg(feature = "postcard")]
pub use postcard::Postcard;
pub use proxy::Proxy;
#[cfg(feature = "proxy-protocol")]
pub use proxy_protocol::ProxyProtocol;
pub use reconnect::Reconnect;
