//! The 16550 UART.

use std::io::{self, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use ringlet_bus::{BusDevice, GuestRequest};
use ringlet_state::x86_64 as saved;
use ringlet_sys::event::{self, EventFd};
use ringlet_sys::warn_limited;
use vm_superio::Trigger;
use vm_superio::serial::{SerialEvents, SerialState};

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

pub struct Uart<W: Write>(Mutex<vm_superio::Serial<Signal, Signal, W>>);

impl<W: Write + Send> BusDevice for Uart<W> {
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

impl<W: Write> Uart<W> {
    /// `fifo_empty` is signalled whenever the guest has read all input.
    pub fn new(
        saved: Option<&saved::Serial>,
        irqfd: Arc<EventFd>,
        fifo_empty: Arc<EventFd>,
        output: W,
    ) -> io::Result<Self> {
        let state = saved.map(restore_state).unwrap_or_default();
        let uart =
            vm_superio::Serial::from_state(&state, Signal(irqfd), Signal(fifo_empty), output);
        Ok(Self(uart.map_err(|error| io::Error::other(error.to_string()))?.into()))
    }

    /// Returns how many of the bytes the receive FIFO had room for.
    pub fn receive(&self, bytes: &[u8]) -> usize {
        self.0.lock().enqueue_raw_bytes(bytes).unwrap_or(0)
    }

    pub fn save(&self) -> saved::Serial {
        let state = self.0.lock().state();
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
