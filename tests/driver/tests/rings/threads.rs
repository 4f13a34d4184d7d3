//! A driver and a worker on two real threads, each of which sleeps whenever it is idle.

use ringlet_devices::{Activation, Device, Fault, Handler, Poller, Queue, Worker};
use ringlet_test_driver::{Driver, for_each_ring};
use ringlet_virtqueue::{Chain, Ring, features};

#[derive(Default)]
struct Echo(Chain);

impl Handler<1> for Echo {
    fn process<R: Ring>(&mut self, [queue]: &mut [Queue<R>; 1], _: &Poller) -> Result<(), Fault> {
        while queue.pop(&mut self.0)? {
            let number: u32 = self.0.readable().take().unwrap();
            queue.complete(&self.0, self.0.writable().copy_from(&number.to_le_bytes()));
        }
        Ok(())
    }
}

struct EchoDevice;

impl Device for EchoDevice {
    fn id(&self) -> u32 {
        0
    }

    fn features(&self) -> u64 {
        features::IN_ORDER
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![16]
    }

    fn workers(&self, _: &Activation) -> Vec<Worker> {
        vec![Worker::new("echo", [0], Echo::default())]
    }
}

#[test]
fn no_request_is_lost_or_garbled() {
    for_each_ring(|ring_features| {
        let mut driver = Driver::start(&EchoDevice, ring_features);
        let mut received = 0u32;
        for sent in 0..70_000u32 {
            driver.submit(0, &[&sent.to_le_bytes()], &[1, 3]);
            // Vary the depth from 0 to 4, so that each side is often about to sleep.
            while sent + 1 - received > sent / 64 % 5 {
                assert_eq!(driver.wait(0).data, received.to_le_bytes());
                received += 1;
            }
        }
    });
}
