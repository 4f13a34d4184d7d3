//! The console device with one port (virtio 1.2, section 5.3).

mod size;

use std::fs::File;
use std::io;
use std::sync::Arc;

use ringlet_state::device::ConsoleState;
use ringlet_state::{decode, encode};
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Chain, Ring, features};
use rustix::event::PollFlags;
pub use size::TerminalSize;
use virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;

use crate::roles;
use crate::runtime::{Activation, Device, Fault, Handler, LiveConfig, Poller, Queue, Worker};

const VIRTIO_CONSOLE_F_SIZE: u64 = 1;

/// Connects the guest's `hvc0` to host files, which may be in blocking mode and shared with other
/// processes.
pub struct Console {
    input: Option<Arc<File>>,
    output: Option<Arc<File>>,
    size: Option<Arc<TerminalSize>>,
}

impl Console {
    /// Without `input` the guest reads nothing, and without `output` its writes are dropped.
    pub fn new(input: Option<Arc<File>>, output: Option<Arc<File>>) -> Self {
        Self { input, output, size: None }
    }

    /// Tells the guest the terminal's size. It is read again whenever the console is used.
    pub fn with_size(self, size: Option<Arc<TerminalSize>>) -> Self {
        Self { size, ..self }
    }
}

impl Device for Console {
    fn id(&self) -> u32 {
        VIRTIO_ID_CONSOLE
    }

    fn features(&self) -> u64 {
        features::IN_ORDER | if self.size.is_some() { VIRTIO_CONSOLE_F_SIZE } else { 0 }
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![64, 64]
    }

    fn config(&self) -> Vec<u8> {
        self.size.as_deref().map(LiveConfig::read).unwrap_or_default()
    }

    fn live_config(&self) -> Option<&dyn LiveConfig> {
        Some(self.size.as_deref()?)
    }

    fn workers(&self, activation: &Activation) -> Vec<Worker> {
        let size = self.size.clone().filter(|_| activation.features & VIRTIO_CONSOLE_F_SIZE != 0);
        if let Some(size) = &size {
            size.start();
        }
        let port = Port {
            input: self.input.clone(),
            output: self.output.clone(),
            size,
            chain: Chain::default(),
            sent: 0,
        };
        vec![Worker::new("virtio-console", [0, 1], port).in_role(roles::CONSOLE)]
    }
}

struct Port {
    input: Option<Arc<File>>,
    output: Option<Arc<File>>,
    size: Option<Arc<TerminalSize>>,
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
        if let Some(size) = &self.size {
            size.refresh();
        }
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
