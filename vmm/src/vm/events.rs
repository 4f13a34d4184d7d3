//! The events of a VM, and their subscribers.

use std::pin::Pin;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::exit::Exit;

/// A guest can reboot for ever, so a subscriber's backlog needs a bound.
const BACKLOG: usize = 1024;

/// A change in the life of a VM.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The VM was paused, by a call or by a write to a protected page.
    Paused,
    /// The VM was resumed.
    Resumed,
    /// The guest is booting again.
    Rebooted,
    /// The guest was asked to have another number of vCPUs, or another size of memory.
    Resized,
    /// The guest has not fed its watchdog in time, and is being reset.
    WatchdogExpired,
    /// The device with this id was added.
    DeviceAdded(String),
    /// The device with this id was removed, at the host's request or by the guest itself.
    DeviceRemoved(String),
    /// The subscriber is more than 1,000 events behind, and misses some, but never the last one.
    Missed,
    /// The VM has ended. This is the last event.
    Ended(Exit),
    /// The VM has ended with an error, which [`Vm::wait`](crate::Vm::wait) returns. This is the
    /// last event.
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

    /// Like [`recv`](Self::recv), for a plain thread. It panics in an async task.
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
pub(crate) struct EventBroadcaster(Mutex<Subscribers>);

#[derive(Default)]
struct Subscribers {
    all: Vec<mpsc::Sender<Event>>,
    last: Option<Event>,
    observer: Option<Observer>,
}

type Observer = Box<dyn Fn(&Event) + Send>;

impl EventBroadcaster {
    /// Calls `observer` for each event, before anyone else learns of it. It must not block.
    #[cfg(feature = "api")]
    pub(crate) fn observe(&self, observer: Observer) {
        let mut subscribers = self.0.lock();
        match &subscribers.last {
            Some(event) => observer(event),
            None => subscribers.observer = Some(observer),
        }
    }

    /// A subscriber that comes after the VM's end still gets the last event.
    pub(crate) fn subscribe(&self) -> Events {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        let mut subscribers = self.0.lock();
        subscribers.all.retain(|subscriber| !subscriber.is_closed());
        match &subscribers.last {
            Some(event) => drop(sender.try_send(event.clone())),
            None => subscribers.all.push(sender),
        }
        Events(receiver)
    }

    pub(crate) fn send(&self, event: Event) {
        self.send_after(event, || {});
    }

    /// Logs the event, runs `announce`, and only then tells the subscribers.
    pub(crate) fn send_after(&self, event: Event, announce: impl FnOnce()) {
        tracing::debug!(?event, "the VM has changed");
        let mut subscribers = self.0.lock();
        if let Some(observer) = &subscribers.observer {
            observer(&event);
        }
        announce();
        let is_last = matches!(event, Event::Ended(_) | Event::Failed);
        for subscriber in &subscribers.all {
            // The last two places are kept for `Missed` and for the last event.
            let _ = match subscriber.capacity() {
                ..2 if !is_last => continue,
                2 if !is_last => subscriber.try_send(Event::Missed),
                _ => subscriber.try_send(event.clone()),
            };
        }
        if is_last {
            *subscribers = Subscribers { last: Some(event), ..Default::default() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_subscriber_hears_of_its_loss_and_of_the_end() {
        let broadcaster = EventBroadcaster::default();
        let mut slow = broadcaster.subscribe();
        (0..2 * BACKLOG).for_each(|_| broadcaster.send(Event::Rebooted));
        broadcaster.send(Event::Ended(Exit::Stopped));
        let heard: Vec<_> = std::iter::from_fn(|| slow.blocking_recv()).collect();
        let end = [Event::Rebooted, Event::Missed, Event::Ended(Exit::Stopped)];
        assert_eq!(heard[BACKLOG - 3..], end);
        let mut late = broadcaster.subscribe();
        assert_eq!([late.blocking_recv(), late.blocking_recv()], [Some(end[2].clone()), None]);
    }
}
