//! The PL031 real-time clock.

use ringlet_bus::{BusDevice, GuestRequest};

use super::primecell;
use crate::arch::wall_time;

const ID: u32 = 0x0004_1031;
const DATA: u64 = 0x00;
const CONTROL: u64 = 0x0c;
const IS_STARTED: u32 = 1;

/// Shows the host's time in UTC, which the guest can't set. It has no interrupt.
pub struct Rtc;

impl BusDevice for Rtc {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let value = match offset {
            DATA => (wall_time() / 1_000_000_000) as u32,
            CONTROL => IS_STARTED,
            _ => primecell::id_register(ID, offset),
        };
        primecell::answer(data, value);
    }

    fn write(&self, _offset: u64, _data: &[u8]) -> Option<GuestRequest> {
        None
    }
}
