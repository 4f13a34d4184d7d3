//! The programs and images that a benchmark needs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::build_paths;

/// A temporary directory on the build's file system.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in(build_paths::tmp_dir()).unwrap()
}

/// The path of a peer's program. The error is the name of the missing program.
pub fn on_path(name: &'static str) -> Result<PathBuf, &'static str> {
    let directories = env::var_os("PATH").unwrap_or_default();
    let mut candidates = env::split_paths(&directories).map(|directory| directory.join(name));
    candidates.find(|path| path.is_file()).ok_or(name)
}

/// Runs a shell script, and panics if any command of it fails.
pub fn shell(script: &str) {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success(), "{script}");
}

/// Makes an initramfs in `directory` whose init only prints "ready", and returns its path.
pub fn make_tiny_initramfs(directory: &Path) -> PathBuf {
    let mut shell = Command::new("sh");
    shell.args(["-ec", include_str!("make-tiny-initramfs.sh")]);
    assert!(
        shell.current_dir(directory).status().unwrap().success(),
        "is busybox-static installed?"
    );
    directory.join("initramfs")
}

/// Makes an initramfs in `directory`, and returns its path. It has BusyBox, this program as
/// `/program` with its libraries, `files` in `/files`, and the shell script `init`.
pub fn make_initramfs(directory: &Path, init: &str, files: &[PathBuf]) -> PathBuf {
    let script = include_str!("make-initramfs.sh");
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, "sh"]).arg(env::current_exe().unwrap()).arg(init).args(files);
    let status = shell.current_dir(directory).status().unwrap();
    assert!(status.success(), "is busybox-static installed?");
    directory.join("initramfs")
}
