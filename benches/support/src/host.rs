//! The part of a benchmark that runs on a host, where it starts guests and measures them.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::files::shell;

/// The argument that makes a benchmark take this role. An [`Assignment`] in JSON follows it.
pub(crate) const ROLE: &str = "--host";

/// What the runner asks of a host.
#[derive(Deserialize, Serialize)]
pub(crate) struct Assignment<J> {
    pub job: J,
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub host: Host,
}

/// The host on which a job runs.
#[derive(Deserialize, Serialize)]
pub struct Host {
    /// Whether the host is emulated, with clocks that count instructions.
    pub counts_instructions: bool,
    /// How many figures to skip, because earlier hosts reported them before they hung.
    pub reported: usize,
}

/// If the runner started this program on a host, runs the job and exits. Otherwise returns. The
/// job's working directory is on a tmpfs, and has the files `kernel` and `initramfs`.
pub fn serve<J: DeserializeOwned>(work: impl FnOnce(J, &Host)) {
    let words: Vec<_> = env::args().skip(1).collect();
    let [role, assignment] = &words[..] else { return };
    if role != ROLE {
        return;
    }
    let Assignment { job, kernel, initramfs, host } = serde_json::from_str(assignment).unwrap();
    // Keep this program and its libraries from being paged in during a measurement. See
    // `in_memory`.
    rustix::mm::mlockall(rustix::mm::MlockAllFlags::CURRENT).unwrap();
    let mut directory = tempfile::tempdir_in("/dev/shm").unwrap();
    // The directory may get bind mounts, which go away with the emulated host.
    directory.disable_cleanup(host.counts_instructions);
    env::set_current_dir(&directory).unwrap();
    in_memory(&kernel, "kernel");
    in_memory(&initramfs, "initramfs");
    work(job, &host);
    drop(directory);
    std::process::exit(0);
}

impl Host {
    /// Copies `program` to `./vmm`. On an emulated host, also chroots into the working directory,
    /// so that the VMM's start doesn't wait for libraries on the slow root file system.
    pub fn prepare_to_time(&self, program: &Path) {
        in_memory(program, "vmm");
        if self.counts_instructions {
            shell(include_str!("prepare-chroot.sh"));
            std::os::unix::fs::chroot(".").unwrap();
        }
    }
}

/// Hands a figure to [`Hosts::run`](crate::hosts::Hosts::run).
pub fn report(figure: &impl Serialize) {
    println!("{}", serde_json::to_string(figure).unwrap());
}

/// Copies `file` to `name` in the working directory, and returns the copy's absolute path. An
/// emulated host's root file system is slow, and waiting for it makes the host's clock jump.
pub fn in_memory(file: &Path, name: &str) -> PathBuf {
    fs::copy(file, name).unwrap();
    std::path::absolute(name).unwrap()
}
