//! Streams: their state and their rules. Nothing here calls a handler; it queues work for the turn to pick up.
//!
//! Each module uses only those that are declared before it. A stream's parts keep their fields to themselves, `conn/`
//! makes them act together, and `table/` finds the stream.
//!
//! One byte, from the socket to `on_read` and back:
//!
//! 1. `Reactor::wait` reports the socket. The stream notes that, and joins the queue for reading.
//! 2. The turn calls `Streams::next_frame`. `Net::read` fills the `Reader`'s shared buffer.
//! 3. Each layer decodes the bytes, in place if it can. The framing then finds a frame.
//! 4. `on_read` receives a slice of that buffer. A partial frame moves to a pooled buffer until the next read.
//! 5. The handler calls `write`. The bottom layer encodes the bytes into the loop's gather buffer, and the stream's queue
//!    records the range. Identical bytes for the next stream reuse it.
//! 6. The flush passes older segments and that range to `Net::write`, in one vectored call. A layer that joins writes,
//!    such as TLS, encodes only now. So a broadcast's plaintext is stored once, and each member gets one record.
//! 7. Unsent bytes are copied to pooled segments until the socket is writable. Then the owner gets `on_write`.

pub mod framing;

mod layer;

mod options;

mod state;

mod transport;

mod output;

mod async_io;

mod codec;

mod limits;

mod detached;

mod outcome;

mod conn;

mod table;

pub use async_io::AsyncStream;
pub use layer::{Decoded, Ending, Layer, Link};
pub use limits::Drained;
pub use options::{AddressLimit, ConnectOptions, ConnectionLimit, ListenOptions, StreamOptions, UdpOptions};
pub use outcome::{CloseCounts, CloseReason, Closed};

pub(crate) use codec::Reader;
pub(crate) use conn::{OwnerEnd, ReadEvent, Steady, StreamEvent, datagrams, sources};
pub(crate) use detached::DetachedStream;
pub(crate) use limits::{Cause, MOST_TASKS, Origin, STALL_TIME, Start, TaskShare};
pub(crate) use options::{DEFAULT_FLUSH_TIMEOUT, Settings, Transport};
pub(crate) use state::Work;
pub(crate) use table::{Extensions, Input, Streams};
#[cfg(feature = "quic")]
pub(crate) use transport::{Channel, Kind, Session};
