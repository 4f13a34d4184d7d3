//! How other threads of this process reach the worker.

use std::io;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use ringlet_sys::event::{self, EventFd};

use super::client::Client;

/// A message from another thread to the worker.
pub(super) enum Notification {
    Client(Client),
    /// The pipe of the connection with this index has changed state.
    Pipe(usize),
}

/// Queues [`Notification`]s, and wakes the worker.
pub(super) struct Notifier {
    pub(super) event: Arc<EventFd>,
    notifications: Mutex<Vec<Notification>>,
}

impl Notifier {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { event: event::new()?, notifications: Mutex::default() }))
    }

    pub(super) fn notify(&self, item: Notification) {
        let mut notifications = self.notifications.lock();
        notifications.push(item);
        let is_first = notifications.len() == 1;
        drop(notifications);
        if is_first {
            event::signal(&self.event).expect("an eventfd of our own takes a write");
        }
    }

    /// Takes the queued notifications by swapping them with `empty`, which reuses its allocation.
    pub(super) fn collect(&self, empty: &mut Vec<Notification>) {
        std::mem::swap(&mut *self.notifications.lock(), empty);
    }

    pub(super) fn waker(self: &Arc<Self>, index: usize) -> Waker {
        Arc::new(PipeWaker(Arc::downgrade(self), index)).into()
    }
}

/// Notifies the worker about one connection's pipe. The reference is weak, since a pipe may outlive
/// the device.
struct PipeWaker(Weak<Notifier>, usize);

impl Wake for PipeWaker {
    fn wake(self: Arc<Self>) {
        if let Some(notifier) = self.0.upgrade() {
            notifier.notify(Notification::Pipe(self.1));
        }
    }
}
