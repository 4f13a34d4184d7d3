//! The Watchdog Action Table, which tells a generic driver how to work the watchdog's registers.

use acpi_tables::Aml;
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::sdt::Sdt;

use super::{OEM, OEM_TABLE};
use crate::arch::layout::WATCHDOG_PORTS;
use crate::arch::registers::watchdog::{IS_RUNNING, REMAINING, TICK, TIMEOUT};

// Actions.
const RESET: u8 = 1;
const QUERY_REMAINING: u8 = 4;
const SET_COUNTDOWN: u8 = 6;
const QUERY_RUNNING: u8 = 8;
const START: u8 = 9;
const STOP: u8 = 11;

// Instructions.
const READ_VALUE: u8 = 0;
const READ_COUNTDOWN: u8 = 1;
const WRITE_VALUE: u8 = 2;
const WRITE_COUNTDOWN: u8 = 3;

const HEADER_LEN: u32 = 32;
const NOT_ON_PCI: [u8; 8] = [0xff, 0, 0xff, 0xff, 0xff, 0, 0, 0];
const MAX_TICKS: u32 = 0xffff;
const ENABLED: u32 = 1;

pub fn table() -> Sdt {
    let entries = [
        (RESET, WRITE_VALUE, REMAINING, 0u32),
        (QUERY_REMAINING, READ_COUNTDOWN, REMAINING, 0),
        (SET_COUNTDOWN, WRITE_COUNTDOWN, TIMEOUT, 0),
        (QUERY_RUNNING, READ_VALUE, IS_RUNNING, 1),
        (START, WRITE_VALUE, IS_RUNNING, 1),
        (STOP, WRITE_VALUE, IS_RUNNING, 0),
    ];
    let mut body = [&HEADER_LEN.to_le_bytes()[..], &NOT_ON_PCI].concat();
    let limits = [TICK.as_millis() as u32, MAX_TICKS, 1, ENABLED, entries.len() as u32];
    body.extend(limits.into_iter().flat_map(u32::to_le_bytes));
    for (action, instruction, register, value) in entries {
        let port = u64::from(WATCHDOG_PORTS.start) + register;
        body.extend([action, instruction, 0, 0]);
        GAS::new(AddressSpace::SystemIo, 32, 0, AccessSize::DwordAccess, port)
            .to_aml_bytes(&mut body);
        body.extend([value, u32::MAX].into_iter().flat_map(u32::to_le_bytes));
    }
    let mut table = Sdt::new(*b"WDAT", 36, 1, OEM, OEM_TABLE, 1);
    table.append_slice(&body);
    table
}
