//! The PL011 UART. It sends each byte at once, so its transmit FIFO is always empty.

use std::io::{self, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use ringlet_bus::{BusDevice, GuestRequest};
use ringlet_state::aarch64 as saved;
use ringlet_state::malformed;
use ringlet_sys::event::{self, EventFd};
use ringlet_sys::warn_limited;

use super::primecell;

/// Revision 3, which has FIFOs of this size.
const ID: u32 = 0x0034_1011;
const FIFO_SIZE: usize = 32;

const DATA: u64 = 0x00;
const FLAGS: u64 = 0x18;
const INTEGER_DIVISOR: u64 = 0x24;
const FRACTIONAL_DIVISOR: u64 = 0x28;
const LINE_CONTROL: u64 = 0x2c;
const CONTROL: u64 = 0x30;
const FIFO_LEVELS: u64 = 0x34;
const INTERRUPT_MASK: u64 = 0x38;
const RAW_INTERRUPTS: u64 = 0x3c;
const MASKED_INTERRUPTS: u64 = 0x40;
const CLEAR_INTERRUPTS: u64 = 0x44;

/// CTS, DSR and DCD, so that nothing waits for a modem.
const MODEM_IS_READY: u16 = 0b111;
const RECEIVE_FIFO_EMPTY: u16 = 1 << 4;
const RECEIVE_FIFO_FULL: u16 = 1 << 6;
const TRANSMIT_FIFO_EMPTY: u16 = 1 << 7;

const RECEIVE_INTERRUPT: u16 = 1 << 4;
const TRANSMIT_INTERRUPT: u16 = 1 << 5;

pub struct Uart<W> {
    registers: Mutex<saved::Serial>,
    /// A slow reader blocks whoever holds this lock.
    output: Mutex<W>,
    irqfd: Arc<EventFd>,
    fifo_empty: Arc<EventFd>,
}

fn bit_if(condition: bool, bit: u16) -> u16 {
    if condition { bit } else { 0 }
}

fn raw_interrupts(state: &saved::Serial) -> u16 {
    bit_if(!state.in_buffer.is_empty(), RECEIVE_INTERRUPT)
        | bit_if(state.has_sent, TRANSMIT_INTERRUPT)
}

fn masked_interrupts(state: &saved::Serial) -> u16 {
    raw_interrupts(state) & state.interrupt_mask
}

fn signal(event: &EventFd) {
    if let Err(error) = event::signal(event) {
        warn_limited!("the serial port failed: {error}");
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
        let state = saved.cloned().unwrap_or_default();
        if state.in_buffer.len() > FIFO_SIZE {
            return Err(malformed("the serial port has too much input"));
        }
        if masked_interrupts(&state) != 0 {
            event::signal(&irqfd)?;
        }
        Ok(Self { registers: state.into(), output: output.into(), irqfd, fifo_empty })
    }

    /// The interrupt is edge-triggered, and has an edge whenever `change` gives it a further cause.
    fn update<T>(&self, change: impl FnOnce(&mut saved::Serial) -> T) -> T {
        let mut state = self.registers.lock();
        let before = masked_interrupts(&state);
        let result = change(&mut state);
        if masked_interrupts(&state) & !before != 0 {
            signal(&self.irqfd);
        }
        result
    }

    /// Returns how many of the bytes the receive FIFO had room for.
    pub fn receive(&self, bytes: &[u8]) -> usize {
        self.update(|state| {
            let count = bytes.len().min(FIFO_SIZE - state.in_buffer.len());
            state.in_buffer.extend(&bytes[..count]);
            count
        })
    }

    pub fn save(&self) -> saved::Serial {
        self.registers.lock().clone()
    }
}

impl<W: Write + Send> BusDevice for Uart<W> {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let mut state = self.registers.lock();
        let waiting = state.in_buffer.len();
        let value = match offset {
            DATA if waiting > 0 => {
                if waiting == 1 {
                    signal(&self.fifo_empty);
                }
                state.in_buffer.remove(0).into()
            }
            FLAGS => {
                let receiver = bit_if(waiting == 0, RECEIVE_FIFO_EMPTY)
                    | bit_if(waiting == FIFO_SIZE, RECEIVE_FIFO_FULL);
                MODEM_IS_READY | TRANSMIT_FIFO_EMPTY | receiver
            }
            INTEGER_DIVISOR => state.integer_divisor,
            FRACTIONAL_DIVISOR => state.fractional_divisor,
            LINE_CONTROL => state.line_control,
            CONTROL => state.control,
            FIFO_LEVELS => state.fifo_levels,
            INTERRUPT_MASK => state.interrupt_mask,
            RAW_INTERRUPTS => raw_interrupts(&state),
            MASKED_INTERRUPTS => masked_interrupts(&state),
            _ => primecell::id_register(ID, offset) as u16,
        };
        primecell::answer(data, value.into());
    }

    fn write(&self, offset: u64, data: &[u8]) -> Option<GuestRequest> {
        let low = *data.first()?;
        let value = u16::from_le_bytes([low, data.get(1).copied().unwrap_or(0)]);
        if offset == DATA
            && let Err(error) = self.output.lock().write_all(&[low])
        {
            warn_limited!("the serial port failed: {error}");
        }
        self.update(|state| match offset {
            DATA => state.has_sent = true,
            INTEGER_DIVISOR => state.integer_divisor = value,
            FRACTIONAL_DIVISOR => state.fractional_divisor = value,
            LINE_CONTROL => state.line_control = value,
            CONTROL => state.control = value,
            FIFO_LEVELS => state.fifo_levels = value,
            INTERRUPT_MASK => state.interrupt_mask = value,
            CLEAR_INTERRUPTS => state.has_sent &= value & TRANSMIT_INTERRUPT == 0,
            _ => {}
        });
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_interrupts_once_it_is_unmasked_and_again_after_a_restore() {
        let [irqfd, fifo_empty] = [(); 2].map(|()| event::new().unwrap());
        let new = |saved| Uart::new(saved, irqfd.clone(), fifo_empty.clone(), Vec::new()).unwrap();
        let uart = new(None);
        assert_eq!(uart.receive(&[7; 40]), FIFO_SIZE);
        assert!(!event::take(&irqfd));
        uart.write(INTERRUPT_MASK, &RECEIVE_INTERRUPT.to_le_bytes());
        assert!(event::take(&irqfd));

        let saved = uart.save();
        let uart = new(Some(&saved));
        assert!(event::take(&irqfd));
        for _ in 0..FIFO_SIZE {
            assert!(!event::take(&fifo_empty));
            let mut data = [0xff; 2];
            uart.read(DATA, &mut data);
            assert_eq!(data, [7, 0]);
        }
        assert!(event::take(&fifo_empty));
    }
}
