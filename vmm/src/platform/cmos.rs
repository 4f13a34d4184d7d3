//! The CMOS real-time clock, which firmware needs.

use std::time::SystemTime;

use parking_lot::Mutex;
use ringlet_bus::{BusDevice, GuestRequest};
use ringlet_state::machine as saved;
use time::OffsetDateTime;

use crate::arch::layout;
use crate::arch::registers::CMOS_CENTURY as CENTURY;

const INDEX_PORT: u64 = 0;
/// The index port's top bit masks NMIs.
const INDEX_MASK: u8 = 0x7f;

const SECOND: u8 = 0x00;
const MINUTE: u8 = 0x02;
const HOUR: u8 = 0x04;
const WEEKDAY: u8 = 0x06;
const DAY: u8 = 0x07;
const MONTH: u8 = 0x08;
const YEAR: u8 = 0x09;
const STATUS_A: u8 = 0x0a;
const STATUS_B: u8 = 0x0b;
const STATUS_D: u8 = 0x0d;
/// Two bytes, for the RAM between 16 MiB and 4 GiB in units of 64 KiB.
const LOW_RAM: u8 = 0x34;
/// Three bytes, for the RAM above 4 GiB in the same units.
const HIGH_RAM: u8 = 0x5b;

const USUAL_DIVIDERS: u8 = 0x26;
const HAS_24_HOURS: u8 = 1 << 1;
const IS_BINARY: u8 = 1 << 2;
const IS_AFTERNOON: u8 = 1 << 7;
const BATTERY_IS_GOOD: u8 = 1 << 7;

/// Shows the host's time in UTC, which the guest can't set. It has no interrupt.
pub struct Cmos {
    state: Mutex<saved::Cmos>,
    ram_size: u64,
}

impl Cmos {
    pub fn new(ram_size: u64, saved: Option<saved::Cmos>) -> Self {
        let state = saved.unwrap_or(saved::Cmos { index: 0, status_b: HAS_24_HOURS });
        Self { state: state.into(), ram_size }
    }

    pub fn save(&self) -> saved::Cmos {
        *self.state.lock()
    }

    fn register(&self, now: OffsetDateTime) -> u8 {
        let saved::Cmos { index, status_b } = self.save();
        let encode = |value: u8| match status_b & IS_BINARY {
            0 => ((value / 10) << 4) | (value % 10),
            _ => value,
        };
        let low = layout::ram(self.ram_size).next().map_or(0, |range| range.end);
        let byte_of =
            |bytes: u64, first: u8| (bytes >> 16).to_le_bytes()[usize::from(index - first)];
        match index {
            SECOND => encode(now.second()),
            MINUTE => encode(now.minute()),
            HOUR if status_b & HAS_24_HOURS != 0 => encode(now.hour()),
            HOUR => {
                let half = if now.hour() < 12 { 0 } else { IS_AFTERNOON };
                encode((now.hour() + 11) % 12 + 1) | half
            }
            WEEKDAY => now.weekday().number_from_sunday(),
            DAY => encode(now.day()),
            MONTH => encode(now.month().into()),
            YEAR => encode((now.year() % 100) as u8),
            CENTURY => encode((now.year() / 100) as u8),
            STATUS_A => USUAL_DIVIDERS,
            STATUS_B => status_b,
            STATUS_D => BATTERY_IS_GOOD,
            LOW_RAM..=0x35 => byte_of(low - 16 * layout::MIB, LOW_RAM),
            HIGH_RAM..=0x5d => byte_of(self.ram_size - low, HIGH_RAM),
            _ => 0,
        }
    }
}

impl BusDevice for Cmos {
    fn read(&self, port: u64, data: &mut [u8]) {
        match data {
            [index] if port == INDEX_PORT => *index = self.save().index,
            [value] => *value = self.register(SystemTime::now().into()),
            _ => {}
        }
    }

    fn write(&self, port: u64, data: &[u8]) -> Option<GuestRequest> {
        let mut state = self.state.lock();
        match *data {
            [index] if port == INDEX_PORT => state.index = index & INDEX_MASK,
            [value] if state.index == STATUS_B => state.status_b = value,
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg_attr(not(target_arch = "x86_64"), ignore = "it has the sizes of x86's RAM")]
    fn the_time_comes_in_the_format_that_the_guest_chose() {
        // Sunday, 29 February 2032, 13:45:59.
        let now = OffsetDateTime::from_unix_timestamp(1_961_675_159).unwrap();
        let read = |status_b, index| {
            Cmos::new(5 << 30, Some(saved::Cmos { index, status_b })).register(now)
        };
        let fields = [CENTURY, YEAR, MONTH, DAY, WEEKDAY, HOUR, MINUTE, SECOND];
        let bcd = [0x20, 0x32, 0x02, 0x29, 1, 0x13, 0x45, 0x59];
        assert_eq!(fields.map(|index| read(HAS_24_HOURS, index)), bcd);
        assert_eq!(fields.map(|index| read(IS_BINARY, index)), [20, 32, 2, 29, 1, 0x81, 45, 59]);
        assert_eq!([0x34, 0x35, 0x5b, 0x5c].map(|index| read(0, index)), [0, 0xbf, 0, 0x80]);
    }
}
