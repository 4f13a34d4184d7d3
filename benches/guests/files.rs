//! The programs and images that a benchmark needs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

pub fn scratch() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// A peer's program, or its name if it is missing.
pub fn on_path(name: &'static str) -> Result<PathBuf, &'static str> {
    let directories = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&directories).map(|it| it.join(name)).find(|it| it.is_file()).ok_or(name)
}

pub fn shell(script: &str) {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success(), "{script}");
}

/// Packs BusyBox, this program as `/program` with its libraries, `files` in `/files`, and the
/// shell script `init`.
pub fn make_initramfs(directory: &Path, init: &str, files: &[PathBuf]) -> PathBuf {
    let script = r#"mkdir -p tree/bin tree/dev tree/files; cd tree; cp /bin/busybox bin; cp "$1" program
        for library in $(ldd program | grep -o '/[^ ]*'); do cp --parents "$library" .; done
        printf '#!/bin/busybox sh\nset -e\n/bin/busybox --install -s /bin\n%s\n' "$2" > init
        chmod +x init; shift 2; for file; do cp "$file" files; done
        find . | busybox cpio -o -H newc > ../initramfs 2> /dev/null"#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, "sh"]).arg(env::current_exe().unwrap()).arg(init).args(files);
    let status = shell.current_dir(directory).status().unwrap();
    assert!(status.success(), "is busybox-static installed?");
    directory.join("initramfs")
}
