//! How a thread or a task reports to the event loop without knowing the loop's type.

use std::sync::Arc;

use tokio::sync::mpsc::UnboundedSender;

/// A message together with its handler.
pub type Delivery<Loop> = Box<dyn FnOnce(&mut Loop) + Send>;

/// All mailboxes feed one queue, so messages arrive in the order in which they were sent. The queue
/// is unbounded, so each sender must bound the messages that it has in flight.
pub struct Mailbox<T>(Arc<dyn Fn(T) -> bool + Send + Sync>);

impl<T: Send + 'static> Mailbox<T> {
    pub fn new<L: 'static>(queue: &UnboundedSender<Delivery<L>>, handler: fn(&mut L, T)) -> Self {
        let queue = queue.clone();
        Self(Arc::new(move |message| queue.send(Box::new(move |it| handler(it, message))).is_ok()))
    }

    /// Returns false if the event loop has ended.
    pub fn send(&self, message: T) -> bool {
        self.0(message)
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}
