//! Methods that let other code's descriptors join the loop.

use super::Scope;
use crate::base::error::{Error, Result};
use crate::base::id::WatchId;
use crate::driver::os::native::{Pollable, duplicate};
use crate::runtime::recorded::taped;
use crate::source::watch::{Readiness, Trigger};

/// # Foreign descriptors
impl<A: ?Sized> Scope<'_, A> {
    /// Calls [`on_ready`](crate::Handler::on_ready) when `descriptor` is ready.
    ///
    /// The handler does the I/O itself, so the descriptor must be non-blocking. It can be any `AsFd` type on Unix, or
    /// any `AsSocket` type on Windows.
    ///
    /// The loop keeps a duplicate until the watch ends, so closing the original is safe but does not close the file.
    pub fn watch(&mut self, descriptor: &impl Pollable, wanted: Readiness, trigger: Trigger) -> Result<WatchId, Error> {
        taped!(self.watch(wanted, trigger as u64) => {
            let added = duplicate(descriptor).and_then(|copy| self.state.watches.add(self.me, copy, wanted, trigger));
            added.map(WatchId).map_err(|error| Error::io("cannot watch a descriptor", error))
        })
    }

    /// Changes what the watch waits for, and arms a [oneshot](Trigger::Oneshot) again.
    pub fn rewatch(&mut self, watch: WatchId, wanted: Readiness) -> Result<(), Error> {
        taped!(self.rewatch(watch, wanted) => self.state.watches.change(watch.0, wanted))
    }

    /// Ends the watch, even if it is already due.
    pub fn unwatch(&mut self, watch: WatchId) {
        taped!(self.unwatch(watch) => self.state.watches.remove(watch.0));
    }

    /// Calls [`on_before_sleep`](crate::Handler::on_before_sleep) at the end of every turn from now on.
    #[doc(alias = "uv_prepare_t")]
    pub fn watch_sleep(&mut self) {
        taped!(self.watch_sleep() => _ = self.state.sleep_watchers.insert(self.key()));
    }
}
