//! The 16550 serial port.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use ringlet_sandbox::{self as sandbox, Role};
use ringlet_sys::event::EventFd;
use ringlet_sys::{event, warn_limited};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use serde::{Deserialize, Serialize};
use vm_superio::serial::{SerialEvents, SerialState};
use vm_superio::{Serial, Trigger};

use crate::ending::Ending;

/// The host's ends of a serial port or console.
#[derive(Clone, Default)]
pub struct Ends {
    pub input: Option<Arc<File>>,
    pub output: Option<Arc<File>>,
}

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

/// Waits for `file`, and returns false if `stop` is signalled and `file` still isn't ready.
fn wait(file: impl AsFd, interest: PollFlags, stop: &EventFd) -> io::Result<bool> {
    let mut fds = [PollFd::new(&file, interest), PollFd::new(stop, PollFlags::IN)];
    retry_on_intr(|| poll(&mut fds, None))?;
    Ok(!fds[0].revents().is_empty())
}

struct Output {
    file: Option<Arc<File>>,
    ending: Arc<Ending>,
    stop: Arc<EventFd>,
}

impl Write for Output {
    /// A slow reader holds the guest up, as a real line would, but can't keep it from stopping.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.ending.log(bytes);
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

pub struct SerialPort(Mutex<Serial<Signal, Signal, Output>>);

#[derive(Deserialize, Serialize)]
#[serde(remote = "SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

/// The default is a port that was just reset.
#[derive(Default, Deserialize, Serialize)]
pub struct SerialRegisters(#[serde(with = "Registers")] SerialState);

impl SerialPort {
    pub fn save(&self) -> SerialRegisters {
        SerialRegisters(self.0.lock().state())
    }

    pub fn read(&self, register: u8) -> u8 {
        self.0.lock().read(register)
    }

    pub fn write(&self, register: u8, value: u8) {
        if let Err(error) = self.0.lock().write(register, value) {
            warn_limited!("the serial port failed: {error}");
        }
    }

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

/// The port's link with the host. Dropping it ends input, and releases a vCPU that waits to write.
pub struct SerialLine {
    pub port: Arc<SerialPort>,
    stop: Arc<EventFd>,
    feeder: Option<JoinHandle<io::Result<()>>>,
}

impl SerialLine {
    /// What the guest writes is also kept in `ending`.
    pub fn new(
        ends: Ends,
        registers: &SerialRegisters,
        interrupt: Arc<EventFd>,
        ending: Arc<Ending>,
    ) -> io::Result<Self> {
        let (stop, fifo_empty) = (event::new()?, event::new()?);
        let output = Output { file: ends.output, ending, stop: stop.clone() };
        let serial =
            Serial::from_state(&registers.0, Signal(interrupt), Signal(fifo_empty.clone()), output);
        let serial = serial.map_err(|error| io::Error::other(error.to_string()))?;
        let port = Arc::new(SerialPort(Mutex::new(serial)));
        let feeder = ends.input.map(|input| {
            let (port, stop) = (port.clone(), stop.clone());
            sandbox::spawn("serial-input", Role::BASIC, move || {
                port.feed(&input, &fifo_empty, &stop)
            })
        });
        Ok(Self { port, stop, feeder: feeder.transpose()? })
    }
}

impl Drop for SerialLine {
    fn drop(&mut self) {
        event::signal(&self.stop).expect("an eventfd of our own takes a write");
        // Input that failed has simply ended.
        let _ = self.feeder.take().map(JoinHandle::join);
    }
}
