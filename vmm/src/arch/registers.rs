//! The registers that both a platform device and the tables that describe it must know.

/// The index of the CMOS clock's register for the century.
pub const CMOS_CENTURY: u8 = 0x32;

/// The byte-wide registers of the CPU hotplug controller, after a bitmap of the vCPUs that are present.
pub mod cpu_hotplug {
    pub const NEXT_ADDED: u64 = 32;
    pub const NEXT_TO_EJECT: u64 = 33;
    pub const EJECT: u64 = 34;
    /// What the first two read as when there is no further event. No vCPU has this index.
    pub const NO_CPU: u8 = 0xff;
}

/// The registers of the watchdog. A write to any of them starts the countdown anew.
pub mod watchdog {
    pub const IS_RUNNING: u64 = 0;
    pub const TIMEOUT: u64 = 4;
    pub const REMAINING: u64 = 8;
    /// The unit of the last two.
    pub const TICK: std::time::Duration = std::time::Duration::from_secs(1);
}
