//! What vhost-user expects of a transmit virtqueue that is started but disabled.

use ringlet_virtqueue::{Chain, Ring};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;

use super::QUEUE_SIZE;
use crate::runtime::{Activation, Device, Fault, Handler, Poller, Queue, Worker};

/// A network device that only has workers for its transmit virtqueues, and drops their frames.
#[derive(Clone, Copy)]
pub struct Discard {
    /// The number of virtqueues, of both directions.
    pub queues: usize,
}

impl Device for Discard {
    fn id(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn features(&self) -> u64 {
        0
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![QUEUE_SIZE; self.queues]
    }

    fn workers(&self, _: &Activation) -> Vec<Worker> {
        let transmit_queues = (1..self.queues).step_by(2);
        transmit_queues.map(|queue| Worker::new("virtio-net-drop", [queue], *self)).collect()
    }
}

impl Handler<1> for Discard {
    fn process<R: Ring>(&mut self, [queue]: &mut [Queue<R>; 1], _: &Poller) -> Result<(), Fault> {
        let mut frame = Chain::all_readable();
        while queue.pop(&mut frame)? {
            queue.complete(&frame, 0);
        }
        Ok(())
    }
}
