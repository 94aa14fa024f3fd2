//! Support for systemd services: socket activation, notices of readiness and reloads, and the watchdog. It needs the
//! feature `systemd`.
//!
//! Outside systemd, there are no passed sockets and no notifications are sent.
//!
//! ```no_run
//! use maypole::{EventLoop, ListenOptions};
//! use maypole_handlers::systemd;
//!
//! # fn main() -> maypole::Result {
//! let passed = systemd::take_listeners()?;
//! let mut event_loop = EventLoop::new()?;
//! let echo = event_loop.spawn(maypole_handlers::Echo);
//! for listener in passed {
//!     event_loop.with(&echo, |_, cx| listener.adopt(cx, &ListenOptions::new()))??;
//! }
//! event_loop.spawn(systemd::Service::from_env()?.reporter());
//! # Ok(event_loop.run()?) }
//! ```

mod listeners;
mod service;

pub use listeners::{PassedListener, PassedSocket, take_listeners};
pub use service::{Reload, Reporter, Service};
