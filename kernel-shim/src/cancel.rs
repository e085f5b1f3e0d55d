//! Cancels a request that is running.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Stops a batch between two items.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
