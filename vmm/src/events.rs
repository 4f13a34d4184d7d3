//! What happens to a VM, for those who listen.

use std::pin::Pin;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::Exit;

/// A guest can reboot for ever, so a listener's backlog needs a bound.
const BACKLOG: usize = 1024;

/// A change in the life of a VM.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// It was paused, by a call or by a write to a protected page.
    Paused,
    /// It goes on.
    Resumed,
    /// It boots again.
    Rebooted,
    /// It has the device with this id now.
    DeviceAdded(String),
    /// The device with this id is gone, be it at the host's wish or at the guest's own.
    DeviceRemoved(String),
    /// The listener is more than 1,000 events behind, and misses some. It never misses the last.
    Missed,
    /// It has ended, and nothing follows.
    Ended(Exit),
    /// The same after an error, which [`Vm::wait`](crate::Vm::wait) returns.
    Failed,
}

/// The [events](crate::Vm::events) of one VM, in order. This is also a `Stream`.
#[derive(Debug)]
pub struct Events(mpsc::Receiver<Event>);

impl Events {
    /// The next event, or `None` after the last. This is safe to cancel.
    pub async fn recv(&mut self) -> Option<Event> {
        self.0.recv().await
    }

    /// The same for a thread that runs no async task. It panics in one.
    pub fn blocking_recv(&mut self) -> Option<Event> {
        self.0.blocking_recv()
    }
}

impl futures_core::Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Event>> {
        self.0.poll_recv(context)
    }
}

#[derive(Default)]
pub(crate) struct Audience(Mutex<Listeners>);

#[derive(Default)]
struct Listeners {
    all: Vec<mpsc::Sender<Event>>,
    last: Option<Event>,
}

impl Audience {
    /// One who comes after the end still hears of that.
    pub(crate) fn join(&self) -> Events {
        let ((sender, receiver), mut listeners) = (mpsc::channel(BACKLOG), self.0.lock());
        listeners.all.retain(|it| !it.is_closed());
        match &listeners.last {
            Some(event) => drop(sender.try_send(event.clone())),
            None => listeners.all.push(sender),
        }
        Events(receiver)
    }

    pub(crate) fn tell(&self, event: Event) {
        tracing::debug!(?event, "the VM has changed");
        let mut listeners = self.0.lock();
        let is_last = matches!(event, Event::Ended(_) | Event::Failed);
        for listener in &listeners.all {
            let _ = match listener.capacity() {
                ..2 if !is_last => continue,
                2 if !is_last => listener.try_send(Event::Missed),
                _ => listener.try_send(event.clone()),
            };
        }
        if is_last {
            *listeners = Listeners { all: Vec::new(), last: Some(event) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_listener_hears_of_its_loss_and_of_the_end() {
        let audience = Audience::default();
        let mut slow = audience.join();
        (0..2 * BACKLOG).for_each(|_| audience.tell(Event::Rebooted));
        audience.tell(Event::Ended(Exit::Stopped));
        let heard: Vec<_> = std::iter::from_fn(|| slow.blocking_recv()).collect();
        let end = [Event::Rebooted, Event::Missed, Event::Ended(Exit::Stopped)];
        assert_eq!(heard[BACKLOG - 3..], end);
        let mut late = audience.join();
        assert_eq!([late.blocking_recv(), late.blocking_recv()], [Some(end[2].clone()), None]);
    }
}
