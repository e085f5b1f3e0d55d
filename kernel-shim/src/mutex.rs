//! Locking for the caches that requests share.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning: a cache is still usable after a request has panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
