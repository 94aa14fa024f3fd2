//! Streams: their state and their rules. Nothing here calls a handler; it queues work for the turn to pick up.
//!
//! Each module uses only those that are declared before it. A stream's parts keep their fields to themselves, `conn/`
//! makes them act together, and `table/` finds the stream.

pub mod framing;

mod layer;

mod options;

mod state;

mod transport;

mod output;

mod async_io;

mod codec;

mod limits;

mod outcome;

mod conn;

mod table;

pub use async_io::AsyncStream;
pub use layer::{Decoded, Ending, Layer, Link};
pub use limits::Drained;
pub use options::{AddressLimit, ConnectOptions, ConnectionLimit, ListenOptions, StreamOptions, UdpOptions};
pub use outcome::{CloseCounts, CloseReason, Closed};

pub(crate) use codec::Reader;
pub(crate) use conn::{OwnerEnd, ReadEvent, Steady, StreamEvent};
pub(crate) use limits::{Cause, MOST_TASKS, Origin, Pacing, STALL_TIME, TaskShare};
pub(crate) use options::{Settings, Transport};
pub(crate) use state::Work;
pub(crate) use table::{Extensions, Input, Streams};
pub(crate) use transport::DetachedStream;
#[cfg(feature = "quic")]
pub(crate) use transport::{Channel, Kind, Session};
