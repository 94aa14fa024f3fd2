//! What every other folder uses: ids, tables, errors and deadlines.

pub(crate) mod deadline;
pub(crate) mod endpoint;
pub(crate) mod error;
pub(crate) mod id;
pub(crate) mod json;
pub(crate) mod lock;
#[cfg(feature = "quic")]
pub(crate) mod quic_close;
pub(crate) mod sweep;
pub(crate) mod table;
pub(crate) mod text;
pub(crate) mod threading;
pub(crate) mod trace;
