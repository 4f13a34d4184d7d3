//! Puts added CPUs online, as udev would.

use std::{fs, io};

/// Returns how many CPUs are online.
pub fn online_all() -> io::Result<u32> {
    // CPU 0 can't go offline, and has no such file.
    let mut count = 1;
    for entry in fs::read_dir("/sys/devices/system/cpu")? {
        let entry = entry?;
        let file = entry.path().join("online");
        // This fails for a CPU that is just coming or going, and for the directories that are no CPUs.
        let is_online = match fs::read(&file).as_deref() {
            Ok(b"0\n") => fs::write(&file, "1").is_ok(),
            state => state.is_ok(),
        };
        count += u32::from(is_online && entry.file_name() != "cpu0");
    }
    Ok(count)
}
