//! An actor-style callback event loop. **The loop does the I/O; a handler only gets callbacks and calls its context.**
//!
//! A [`Handler`] never holds a socket. It holds small ids, receives bytes in callbacks, and calls its [`Context`] to
//! write, connect, set a timer or spawn a child. The example below is a complete and correct server. The loop handles
//! partial writes, slow readers, half-close, resets and running out of file descriptors.
//!
//! ```no_run
//! use maypole::{Context, EventLoop, Handler, Result, StreamId};
//!
//! struct Echo;
//!
//! impl Handler for Echo {
//!     fn on_start(&mut self, cx: &mut Context) -> Result {
//!         cx.listen("127.0.0.1:7000")?;
//!         Ok(())
//!     }
//!
//!     fn on_read(&mut self, cx: &mut Context, stream: StreamId, data: &[u8]) -> Result {
//!         cx.write(stream, data);
//!         Ok(())
//!     }
//! }
//!
//! fn main() -> Result {
//!     let mut event_loop = EventLoop::new()?;
//!     event_loop.spawn(Echo);
//!     Ok(event_loop.run()?)
//! }
//! ```
//!
//! - [`Handler`] lists the events, and [`Scope`] what a handler can do.
//! - [`framing`] turns bytes into lines or other frames, and a [`Layer`] transforms them.
//! - TCP and Unix sockets, [UDP](Scope::bind_udp), a [`Pipe`] and the output of a [`Process`] are all streams.
//! - With the feature `quic`, QUIC connections and their streams are streams too.
//! - An [`Address`] sends a handler messages, and [requests](Reply), from any thread.
//! - A [`Group`] runs a loop on each core.
//! - [`EventLoop::pump`] runs a loop inside the main loop of a game or a GUI.
//! - The module `sim`, behind the feature of that name, tests handlers in a simulated network.
//! - With the feature `record`, a [`Builder`] keeps the last minutes of a real run, and replays them offline.
//! - [`Stats`], [`EventLoop::dump`] and [`Builder::slow_callback`] show what a loop is doing.
//! - [`StreamOptions`] and [`Builder`] hold the limits and their defaults, and a [`MemoryBudget`] limits whole loops.
//!
//! Failures that reach no handler are logged through the [`log`] crate. With the feature
//! `tracing`, each callback runs in a `tracing` span, and closes, failures and restarts are `tracing` events.

// What only a recording calls needs no `cfg` of its own. A build with the feature still finds code that nothing uses.
#![cfg_attr(not(feature = "record"), allow(dead_code))]

mod base;
mod buffer;
mod driver;
mod event_loop;
mod mailbox;
#[cfg(feature = "record")]
pub mod recording;
mod runtime;
#[cfg(feature = "sim")]
pub mod sim;
mod source;
mod stream;
mod sync;

pub use base::endpoint::Endpoint;
pub use base::error::{BoxError, Error, ErrorKind, Result};
pub use base::id::{FileId, HandlerId, ListenerId, ProcessId, StreamId, TaskId, TimerId, WatchId};
#[cfg(feature = "quic")]
pub use base::quic_close::QuicClose;
pub use buffer::{MemoryBudget, MemoryCharge};
pub use driver::disk::{Access, Metadata};
#[cfg(feature = "record")]
pub use driver::replay::{RecordOptions, ReplayOptions};
pub use driver::{Interface, Pipe, Signal};
pub use event_loop::builder::Builder;
pub use event_loop::embedding::Status;
pub use event_loop::group::{Group, SetUpResult};
pub use event_loop::{EventLoop, ShutdownCause, side_effect};
pub use mailbox::address::{Address, SendError};
pub use mailbox::pause::Pause;
pub use runtime::context::{Context, Scope};
pub use runtime::diagnostics::{Dump, Stats};
pub use runtime::handle::Handle;
pub use runtime::handler::{ErrorOrigin, Handler};
pub use runtime::restart::Restart;
pub use source::clock::{Clock, Sleep};
pub use source::process::{Process, ProcessOptions};
#[cfg(feature = "quic")]
pub use source::quic::{QuicInfo, QuicOptions};
pub use source::watch::{Readiness, Trigger};
pub use stream::AsyncStream;
pub use stream::Drained;
pub use stream::framing;
pub use stream::{AddressLimit, ConnectOptions, ConnectionLimit, ListenOptions, StreamOptions, UdpOptions};
pub use stream::{CloseCounts, CloseReason, Closed};
pub use stream::{Decoded, Ending, Layer, Link};
pub use sync::remote::ShutdownHandle;
pub use sync::reply::{Reply, Response};
