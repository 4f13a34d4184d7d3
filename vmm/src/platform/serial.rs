//! The 16550 serial port.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use ringlet_bus::{BusDevice, GuestRequest};
use ringlet_devices::console::TerminalSize;
use ringlet_sandbox::{self as sandbox, Role};
use ringlet_state::machine as saved;
use ringlet_sys::event::{self, EventFd};
use ringlet_sys::warn_limited;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use vm_superio::Trigger;
use vm_superio::serial::{SerialEvents, SerialState};

use crate::outcome::Outcome;

/// The host files behind a serial port or a virtio console.
#[derive(Clone, Default)]
pub struct ConsoleFiles {
    pub input: Option<Arc<File>>,
    pub output: Option<Arc<File>>,
    /// Only a virtio console has a size.
    pub size: Option<Arc<TerminalSize>>,
}

/// Signals an eventfd, either as the UART's interrupt or when its receive FIFO has emptied.
struct Signal(Arc<EventFd>);

impl Trigger for Signal {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        event::signal(&self.0)
    }
}

impl SerialEvents for Signal {
    fn buffer_read(&self) {}
    fn out_byte(&self) {}
    fn tx_lost_byte(&self) {}

    fn in_buffer_empty(&self) {
        let _ = self.trigger();
    }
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

struct Uart(Mutex<vm_superio::Serial<Signal, Signal, Output>>);

impl BusDevice for Uart {
    fn read(&self, register: u64, data: &mut [u8]) {
        if let [byte] = data {
            *byte = self.0.lock().read(register as u8);
        }
    }

    fn write(&self, register: u64, data: &[u8]) -> Option<GuestRequest> {
        if let &[byte] = data
            && let Err(error) = self.0.lock().write(register as u8, byte)
        {
            warn_limited!("the serial port failed: {error}");
        }
        None
    }
}

impl Uart {
    /// Copies `input` to the receive FIFO, until the input ends or `stop` is signalled.
    fn feed(&self, input: &File, fifo_empty: &EventFd, stop: &EventFd) -> io::Result<()> {
        let mut buffer = [0; 64];
        while wait(input, PollFlags::IN, stop)? {
            let mut bytes = match rustix::io::read(input, &mut buffer) {
                Ok(0) => break,
                Err(Errno::AGAIN | Errno::INTR) => continue,
                result => &buffer[..result?],
            };
            loop {
                bytes = &bytes[self.0.lock().enqueue_raw_bytes(bytes).unwrap_or(0)..];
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
}

/// A serial port. Dropping it ends the input, and releases a vCPU that is blocked on the output.
pub struct Serial {
    uart: Arc<Uart>,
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
        let state = saved.map(restore_state).unwrap_or_default();
        let uart = vm_superio::Serial::from_state(
            &state,
            Signal(irqfd),
            Signal(fifo_empty.clone()),
            output,
        )
        .map_err(|error| io::Error::other(error.to_string()))?;
        let mut serial = Self { uart: Arc::new(Uart(Mutex::new(uart))), stop, input_thread: None };
        if let Some(input) = files.input {
            let uart = serial.uart.clone();
            let stop = serial.stop.clone();
            let feed = move || uart.feed(&input, &fifo_empty, &stop);
            serial.input_thread = Some(sandbox::spawn("serial-input", Role::BASIC, feed)?);
        }
        Ok(serial)
    }

    pub fn bus_device(&self) -> Arc<dyn BusDevice> {
        self.uart.clone()
    }

    pub fn save(&self) -> saved::Serial {
        let state = self.uart.0.lock().state();
        saved::Serial {
            baud_divisor_low: state.baud_divisor_low,
            baud_divisor_high: state.baud_divisor_high,
            interrupt_enable: state.interrupt_enable,
            interrupt_identification: state.interrupt_identification,
            line_control: state.line_control,
            line_status: state.line_status,
            modem_control: state.modem_control,
            modem_status: state.modem_status,
            scratch: state.scratch,
            in_buffer: state.in_buffer,
        }
    }
}

fn restore_state(saved: &saved::Serial) -> SerialState {
    SerialState {
        baud_divisor_low: saved.baud_divisor_low,
        baud_divisor_high: saved.baud_divisor_high,
        interrupt_enable: saved.interrupt_enable,
        interrupt_identification: saved.interrupt_identification,
        line_control: saved.line_control,
        line_status: saved.line_status,
        modem_control: saved.modem_control,
        modem_status: saved.modem_status,
        scratch: saved.scratch,
        in_buffer: saved.in_buffer.clone(),
    }
}

impl Drop for Serial {
    fn drop(&mut self) {
        event::signal(&self.stop).expect("a write to our own eventfd can't fail");
        // An error on the input only means that the input has ended.
        let _ = self.input_thread.take().map(JoinHandle::join);
    }
}
