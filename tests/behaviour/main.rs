//! The loop's rules, through the public API and real sockets. The same tests run on every back end.

// `Ok(cx.stop())` keeps a one-line reaction on one line.
#![allow(clippy::unit_arg)]

mod backpressure;
mod closing;
mod connecting;
mod embedding;
mod framing;
mod futures;
mod groups;
mod jobs;
mod layers;
mod lifecycle;
mod listening;
mod messages;
mod requests;
mod signals;
mod streams;
mod supervision;
mod timeouts;
mod timers;
#[cfg(unix)] // Windows has no signal but Ctrl-C.
mod unix_signals;

mod prelude {
    pub use maypole::*;
    pub use maypole_tests::*;
    pub use std::io::{self, Read, Write};
    pub use std::net::{Shutdown, SocketAddr, TcpStream};
    pub use std::sync::mpsc;
    pub use std::thread;
    pub use std::time::{Duration, Instant};
}
