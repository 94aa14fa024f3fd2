use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic under one of this crate's locks leaves nothing half done.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
