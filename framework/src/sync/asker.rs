//! Counts the requests that a stream's futures have under way. A future has no context, so this goes by the thread.

use std::cell::RefCell;
use std::sync::Arc;

thread_local! {
    static CURRENT: RefCell<Option<Asker>> = const { RefCell::new(None) };
}

/// The stream has one, and each request keeps a clone until its answer has been taken.
#[derive(Clone, Default)]
pub(crate) struct Asker(Arc<()>);

impl Asker {
    /// That of the future which is being polled.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(|current| current.borrow().clone()).ok()?
    }

    /// Returns the former one, which is to be put back.
    pub fn replace_current(asker: Option<Self>) -> Option<Self> {
        CURRENT.try_with(|current| current.replace(asker)).ok()?
    }

    pub fn has_requests(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}
