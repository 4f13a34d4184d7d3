//! A benchmark's part on a host.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::files::shell;

pub(super) const ROLE: &str = "--host";

#[derive(Deserialize, Serialize)]
pub(super) struct Order<J> {
    pub job: J,
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub host: Host,
}

#[derive(Deserialize, Serialize)]
pub struct Host {
    pub counts_instructions: bool,
    /// The number of figures to leave out, since earlier hosts gave them.
    pub reported: usize,
}

/// If this program was started on a host, does its job and exits. The working directory is then in
/// memory, and has `kernel` and `initramfs`.
pub fn serve<J: DeserializeOwned>(work: impl FnOnce(J, &Host)) {
    let words: Vec<_> = env::args().skip(1).collect();
    let [role, order] = &words[..] else { return };
    if role != ROLE {
        return;
    }
    let Order { job, kernel, initramfs, host } = serde_json::from_str(order).unwrap();
    // What goes for other files goes for this program and its libraries.
    rustix::mm::mlockall(rustix::mm::MlockAllFlags::CURRENT).unwrap();
    let mut directory = tempfile::tempdir_in("/dev/shm").unwrap();
    // It may have mounts, which end with the host.
    directory.disable_cleanup(host.counts_instructions);
    env::set_current_dir(&directory).unwrap();
    in_memory(&kernel, "kernel");
    in_memory(&initramfs, "initramfs");
    work(job, &host);
    drop(directory);
    std::process::exit(0);
}

impl Host {
    /// Copies `program` to `./vmm`, and sees to it that its start waits for no slow library.
    pub fn prepare_to_time(&self, program: &Path) {
        in_memory(program, "vmm");
        if self.counts_instructions {
            shell(
                "cp --parents $(ldd vmm | grep -o '/[^ ]*') .
                for it in dev proc sys; do mkdir $it; mount --bind /$it $it; done",
            );
            std::os::unix::fs::chroot(".").unwrap();
        }
    }
}

/// Hands a figure to [`Hosts::run`](super::hosts::Hosts::run).
pub fn report(figure: &impl Serialize) {
    println!("{}", serde_json::to_string(figure).unwrap());
}

/// An emulated host's own files are slow, and the wait for them makes its clock leap.
pub fn in_memory(file: &Path, name: &str) -> PathBuf {
    fs::copy(file, name).unwrap();
    std::path::absolute(name).unwrap()
}
