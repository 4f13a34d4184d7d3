//! The console device with one port (virtio 1.2, section 5.3).

use std::fs::File;
use std::io;
use std::sync::Arc;

use ringlet_state::device::ConsoleState;
use ringlet_state::{decode, encode};
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Chain, Ring, features};
use rustix::event::PollFlags;
use virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;

use crate::runtime::{Activation, Device, Fault, Handler, Poller, Queue, Worker};

/// Connects the guest's `hvc0` to host files, which may be in blocking mode and shared with other
/// processes.
pub struct Console {
    input: Option<Arc<File>>,
    output: Option<Arc<File>>,
}

impl Console {
    /// Without `input` the guest reads nothing, and without `output` its writes are dropped.
    pub fn new(input: Option<Arc<File>>, output: Option<Arc<File>>) -> Self {
        Self { input, output }
    }
}

impl Device for Console {
    fn id(&self) -> u32 {
        VIRTIO_ID_CONSOLE
    }

    fn features(&self) -> u64 {
        features::IN_ORDER
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![64, 64]
    }

    fn workers(&self, _: &Activation) -> Vec<Worker> {
        let port = Port {
            input: self.input.clone(),
            output: self.output.clone(),
            chain: Chain::default(),
            sent: 0,
        };
        vec![Worker::new("virtio-console", [0, 1], port)]
    }
}

struct Port {
    input: Option<Arc<File>>,
    output: Option<Arc<File>>,
    chain: Chain,
    /// How much of the oldest transmit request has been written.
    sent: usize,
}

impl Port {
    fn receive(&mut self, queue: &mut Queue<impl Ring>, poller: &Poller) -> Result<(), Fault> {
        while let Some(input) = &self.input
            && poller.is_ready(input, PollFlags::IN)?
            && queue.pop(&mut self.chain)?
        {
            let buffer = self.chain.writable();
            match buffer.read_from(input) {
                Ok(len) if len > 0 || buffer.is_empty() => queue.complete(&self.chain, len),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => queue.unpop(&self.chain),
                Ok(_) | Err(_) => {
                    queue.unpop(&self.chain);
                    self.input = None;
                }
            }
        }
        Ok(())
    }

    fn transmit(&mut self, queue: &mut Queue<impl Ring>, poller: &Poller) -> Result<(), Fault> {
        while queue.pop(&mut self.chain)? {
            while let Some(output) = &self.output
                && self.sent < self.chain.readable().len()
            {
                if !poller.is_ready(output, PollFlags::OUT)? {
                    queue.unpop(&self.chain);
                    return Ok(());
                }
                // A pipe that polls as writable accepts PIPE_BUF bytes without blocking.
                let piece = self.chain.readable().skip(self.sent).limit(libc::PIPE_BUF);
                match piece.write_to(output) {
                    Ok(len) => self.sent += len,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Err(error) => {
                        warn_limited!("dropping the console's output from here on: {error}");
                        self.output = None;
                    }
                }
            }
            self.sent = 0;
            queue.complete(&self.chain, 0);
        }
        Ok(())
    }
}

impl Handler<2> for Port {
    fn process<R: Ring>(
        &mut self,
        [receive, transmit]: &mut [Queue<R>; 2],
        poller: &Poller,
    ) -> Result<(), Fault> {
        self.transmit(transmit, poller)?;
        self.receive(receive, poller)
    }

    fn save(&mut self) -> io::Result<Vec<u8>> {
        Ok(encode(&self.sent))
    }

    fn load(&mut self, saved: &[u8]) -> io::Result<()> {
        self.sent = decode::<ConsoleState>(saved)?;
        Ok(())
    }
}
