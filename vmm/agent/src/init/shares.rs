//! What the host's virtio-fs servers ask of the agent, because FUSE has no way to ask the kernel.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

/// How often, and at what interval, a thread that hasn't gone to sleep yet is looked at again.
const SLEEP_CHECKS: usize = 200;
const SLEEP_CHECK_INTERVAL: Duration = Duration::from_millis(5);

const RENAME_CALLS: &[libc::c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_renameat,
    // This is `renameat`, which the libc crate doesn't name here.
    #[cfg(target_arch = "aarch64")]
    38,
    libc::SYS_renameat2,
];

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Has the kernel fetch the attributes of each open or mapped file that has one of these inode
/// numbers. That does no harm to a file with the same number on another file system.
pub fn refresh_inodes(inodes: &[u64]) {
    let mut refreshed = HashSet::new();
    for process in entries(Path::new("/proc")) {
        for link in entries(&process.join("fd")).chain(entries(&process.join("map_files"))) {
            if let Ok(file) = statx(CWD, &link, AtFlags::STATX_DONT_SYNC, StatxFlags::INO)
                && inodes.contains(&file.stx_ino)
                && refreshed.insert((file.stx_dev_major, file.stx_dev_minor, file.stx_ino))
                && statx(CWD, &link, AtFlags::STATX_FORCE_SYNC, StatxFlags::SIZE).is_err()
            {
                // The process has just closed the file, but another may have it open.
                refreshed.remove(&(file.stx_dev_major, file.stx_dev_minor, file.stx_ino));
            }
        }
    }
}

/// Whether a thread that waits for a FUSE reply is in one of the `rename` system calls.
pub fn is_renaming(thread: u32) -> bool {
    for _ in 0..SLEEP_CHECKS {
        let call = fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap_or_default();
        let number = call.split_whitespace().next().unwrap_or_default();
        if number != "running" {
            return number.parse().is_ok_and(|number| RENAME_CALLS.contains(&number));
        }
        std::thread::sleep(SLEEP_CHECK_INTERVAL);
    }
    false
}
