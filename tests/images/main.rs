//! `ringlet image`, with real and with faulty registries on loopback. None of this needs a guest.

mod faults;
mod layers;
mod registry;
mod store;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use serde_json::Value;
use tempfile::TempDir;

/// This machine's architecture, as images name it.
const NATIVE: &str = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };
const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests");

/// A user's empty home directory, which is also the working directory.
struct Home(TempDir);

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {status}\n{}", text(&stderr));
    text(&stdout).trim_end().into()
}

#[track_caller]
fn fails(command: &mut Command, words: &str) {
    let Output { status, stderr, .. } = command.output().unwrap();
    assert!(text(&stderr).contains(words), "{words:?} is not in: {}", text(&stderr));
    assert_eq!(status.code(), Some(1), "{}", text(&stderr));
}

impl Home {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn store(&self) -> PathBuf {
        self.path(".local/share/ringlet/images")
    }

    /// A command that sees none of the real user's logins or proxies.
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).stdin(Stdio::null()).env_clear();
        command.env("PATH", format!("/usr/bin:/usr/sbin:{TESTS}")).env("HOME", self.0.path());
        command.env("XDG_RUNTIME_DIR", self.0.path());
        command
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        succeeds(self.command("sh").args(["-ec", script]))
    }

    /// `ringlet image` with the words of `line`.
    fn image(&self, line: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_ringlet"));
        command.arg("image").args(line.split_whitespace());
        command
    }

    /// Returns the image's ID.
    #[track_caller]
    fn pull(&self, reference: &str) -> String {
        succeeds(&mut self.image(&format!("pull {reference}")))
    }

    /// Makes an OCI layout whose first layer is always the same, and whose second has the file `name`.
    fn make_image(&self, name: &str) {
        self.sh(&format!(
            "[ -e base.tar ] || {{ seq 200000 > base; tar -cf base.tar base; rm base; }}
            echo {name} > name; tar -cf name.tar name; make-image {name} {{}} base.tar name.tar"
        ));
    }

    /// Checks the file system of a stored image, unpacks it into `root`, and runs `script` there.
    #[track_caller]
    fn in_root(&self, id: &str, script: &str) -> String {
        let image = self.store().join(format!("roots/{id}.erofs"));
        self.sh(&format!(
            "rm -rf root; fsck.erofs --extract=root {} >&2; cd root; {script}",
            image.display()
        ))
    }

    /// The names of each stored image, sorted.
    fn names(&self) -> Vec<Vec<String>> {
        let list: Vec<Value> =
            serde_json::from_str(&succeeds(&mut self.image("ls --json"))).unwrap();
        let names = |image: Value| serde_json::from_value(image["names"].clone()).unwrap();
        let mut names = Vec::from_iter(list.into_iter().map(names));
        names.sort();
        names
    }

    /// How many files the store has in `roots`, `blobs` and `tmp`.
    fn file_counts(&self) -> [usize; 3] {
        ["roots", "blobs", "tmp"].map(|name| fs::read_dir(self.store().join(name)).unwrap().count())
    }
}
