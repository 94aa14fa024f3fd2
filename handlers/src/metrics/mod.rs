//! Exports the counters of a loop or a group in the Prometheus text format. It needs the feature `metrics`.
//!
//! ```no_run
//! use maypole::Group;
//! use maypole_handlers::metrics::{Metrics, Server};
//!
//! # fn main() -> maypole::Result {
//! let mut group = Group::new(4)?;
//! let metrics = Metrics::new();
//! let server = group.first().spawn(metrics.server());
//! group.first().with(&server, |_, cx| cx.listen_with("127.0.0.1:9100", &Server::listen_options()))??;
//! group.each(move |_, event_loop| event_loop.spawn(metrics.collector()));
//! # Ok(()) }
//! ```

mod collector;
mod loops;
mod series;
mod server;

pub use collector::Collector;
pub use server::{Server, ServerMessage};

use crate::lock::lock;
use maypole::{Address, MemoryBudget, Reply};
use series::Series;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

/// Counters summed over all loops that run one of this value's [collectors](Self::collector). The series
/// `maypole_loop_…` tell the loops of a group apart. Clones share the counters.
#[derive(Clone, Default)]
pub struct Metrics(Arc<Shared>);

#[derive(Default)]
struct Shared {
    series: Series,
    budget: Mutex<Option<MemoryBudget>>,
    collectors: Mutex<Vec<Address<Reply<()>>>>,
    /// By the loops' indices.
    readings: Mutex<BTreeMap<usize, loops::Reading>>,
    extras: Mutex<Vec<Arc<dyn Fn() -> String + Send + Sync>>>,
}

impl Metrics {
    /// Creates a set of metrics with no collectors yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the usage and the limit of `budget` to the metrics.
    #[must_use]
    pub fn budget(self, budget: MemoryBudget) -> Self {
        *lock(&self.0.budget) = Some(budget);
        self
    }

    /// Adds your own series. Each scrape appends what `text` returns, which must be in the Prometheus text format.
    #[must_use]
    pub fn extra(self, text: impl Fn() -> String + Send + Sync + 'static) -> Self {
        lock(&self.0.extras).push(Arc::new(text));
        self
    }

    /// Returns a handler that adds its loop's counters to these metrics. Spawn exactly one on each loop.
    pub fn collector(&self) -> Collector {
        Collector::new(self.clone())
    }

    /// Returns a handler that serves these metrics over HTTP, on all listeners that it is given.
    pub fn server(&self) -> Server {
        Server::new(self.clone())
    }

    /// Returns the metrics in the Prometheus text format, to serve from your own HTTP server.
    ///
    /// Each collector updates its loop's counters every 5 s.
    pub fn text(&self) -> String {
        let mut text = self.0.series.text(lock(&self.0.budget).as_ref(), &lock(&self.0.readings));
        let extras = lock(&self.0.extras).clone();
        for extra in extras {
            text += &extra();
            if !text.ends_with('\n') {
                text.push('\n');
            }
        }
        text
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").finish_non_exhaustive()
    }
}
