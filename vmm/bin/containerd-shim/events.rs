//! Sends events to containerd in their order, also across a restart of containerd.

use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use containerd_shim::event::Event;
use containerd_shim::protos::protobuf::MessageDyn;
use containerd_shim::protos::ttrpc::context;
use containerd_shim::publisher::RemotePublisher;

const TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// A containerd that is away for longer finds the tasks' states by asking.
const MAX_ATTEMPTS: u32 = 240;

enum Item {
    Event(String, Box<dyn MessageDyn>),
    /// Dropped once the earlier events have been sent.
    Mark(#[expect(dead_code, reason = "only its drop counts")] mpsc::Sender<()>),
}

#[derive(Clone)]
pub struct Events(mpsc::Sender<Item>);

impl Events {
    pub fn start(mut publisher: RemotePublisher, namespace: String) -> Self {
        let (sender, items) = mpsc::channel();
        let address = env::var("TTRPC_ADDRESS").unwrap_or_default();
        thread::spawn(move || {
            for item in items {
                let Item::Event(topic, event) = item else { continue };
                for attempt in 1..=MAX_ATTEMPTS {
                    let context = context::with_duration(TIMEOUT);
                    match publisher.publish(context, &topic, &namespace, event.clone()) {
                        Ok(()) => break,
                        Err(error) if attempt == MAX_ATTEMPTS => {
                            tracing::warn!("lost {topic}: {error}")
                        }
                        // After a restart of containerd, a new connection works at once.
                        Err(_) if attempt == 1 => {}
                        Err(_) => thread::sleep(RETRY_INTERVAL),
                    }
                    if let Ok(new) = RemotePublisher::new(&address) {
                        publisher = new;
                    }
                }
            }
        });
        Self(sender)
    }

    pub fn send(&self, event: impl Event + 'static) {
        let _ = self.0.send(Item::Event(event.topic(), Box::new(event)));
    }

    /// Waits until the events so far have been sent.
    pub fn flush(&self) {
        let (mark, dropped) = mpsc::channel();
        let _ = self.0.send(Item::Mark(mark));
        let _ = dropped.recv_timeout(TIMEOUT);
    }
}
