//! The serial port's ends on the host. Its UART is the architecture's.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use ringlet_bus::BusDevice;
use ringlet_devices::console::TerminalSize;
use ringlet_sandbox::{self as sandbox, Role};
use ringlet_state::arch as saved;
use ringlet_sys::event::{self, EventFd};
use ringlet_sys::warn_limited;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};

use crate::arch::Uart;
use crate::outcome::Outcome;

/// The host files behind a serial port or a virtio console.
#[derive(Clone, Default)]
pub struct ConsoleFiles {
    pub input: Option<Arc<File>>,
    pub output: Option<Arc<File>>,
    /// Only a virtio console has a size.
    pub size: Option<Arc<TerminalSize>>,
}

/// Waits until `file` is ready or `stop` is signalled, and returns whether `file` is ready.
fn wait(file: impl AsFd, interest: PollFlags, stop: &EventFd) -> io::Result<bool> {
    let mut fds = [PollFd::new(&file, interest), PollFd::new(stop, PollFlags::IN)];
    retry_on_intr(|| poll(&mut fds, None))?;
    Ok(!fds[0].revents().is_empty())
}

struct Output {
    file: Option<Arc<File>>,
    outcome: Arc<Outcome>,
    stop: Arc<EventFd>,
}

impl Write for Output {
    /// A slow reader blocks the vCPU, as flow control would, but can't keep the VM from stopping.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.outcome.log(bytes);
        if let Some(file) = &self.file
            && wait(file, PollFlags::OUT, &self.stop)?
            && let Err(error) = (&**file).write_all(bytes)
        {
            warn_limited!("dropping the serial port's output from here on: {error}");
            self.file = None;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Copies `input` to the receive FIFO, until the input ends or `stop` is signalled.
fn feed(uart: &Uart<Output>, input: &File, fifo_empty: &EventFd, stop: &EventFd) -> io::Result<()> {
    let mut buffer = [0; 64];
    while wait(input, PollFlags::IN, stop)? {
        let mut bytes = match rustix::io::read(input, &mut buffer) {
            Ok(0) => break,
            Err(Errno::AGAIN | Errno::INTR) => continue,
            result => &buffer[..result?],
        };
        loop {
            bytes = &bytes[uart.receive(bytes)..];
            if bytes.is_empty() {
                break;
            }
            if !wait(fifo_empty, PollFlags::IN, stop)? {
                return Ok(());
            }
            event::take(fifo_empty);
        }
    }
    Ok(())
}

/// A serial port. Dropping it ends the input, and releases a vCPU that is blocked on the output.
pub struct Serial {
    uart: Arc<Uart<Output>>,
    stop: Arc<EventFd>,
    input_thread: Option<JoinHandle<io::Result<()>>>,
}

impl Serial {
    /// The guest's output is also logged in `outcome`.
    pub fn new(
        files: ConsoleFiles,
        saved: Option<&saved::Serial>,
        irqfd: Arc<EventFd>,
        outcome: Arc<Outcome>,
    ) -> io::Result<Self> {
        let stop = event::new()?;
        let fifo_empty = event::new()?;
        let output = Output { file: files.output, outcome, stop: stop.clone() };
        let uart = Uart::new(saved, irqfd, fifo_empty.clone(), output)?;
        let mut serial = Self { uart: Arc::new(uart), stop, input_thread: None };
        if let Some(input) = files.input {
            let uart = serial.uart.clone();
            let stop = serial.stop.clone();
            let feed = move || feed(&uart, &input, &fifo_empty, &stop);
            serial.input_thread = Some(sandbox::spawn("serial-input", Role::BASIC, feed)?);
        }
        Ok(serial)
    }

    pub fn bus_device(&self) -> Arc<dyn BusDevice> {
        self.uart.clone()
    }

    pub fn save(&self) -> saved::Serial {
        self.uart.save()
    }
}

impl Drop for Serial {
    fn drop(&mut self) {
        event::signal(&self.stop).expect("a write to our own eventfd can't fail");
        // An error on the input only means that the input has ended.
        let _ = self.input_thread.take().map(JoinHandle::join);
    }
}
