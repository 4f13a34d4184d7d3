//! Boots, saves and restores a guest under each VMM, with its serial port on pipes.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use ringlet_test_driver::daemon::Daemon;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::hosts::on_path;

const PARAMETERS: &str = "console=ttyS0 loglevel=2 panic=0 pci=noearly";
const FIRECRACKER: &str = "--no-seccomp --level Error --api-sock api";
/// Between tries to reach a socket that isn't there yet.
const PAUSE: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Vmm {
    Ringlet,
    Firecracker,
}

pub struct Guest(pub Daemon);

impl Guest {
    pub fn start(flags: &str, more: &[&str]) -> Self {
        let _ = fs::remove_file("api");
        let mut command = Command::new("./vmm");
        command.args(flags.split_whitespace()).args(more);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Self(Daemon::spawn(command))
    }

    pub fn say(&self, line: &str) {
        self.0.child.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
    }

    pub fn expect(&mut self, word: &str) {
        let mut lines = BufReader::new(self.0.child.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains(word)), "the guest never said {word}");
    }
}

fn request(method_and_path: &str, body: &Value) {
    let mut stream = loop {
        match UnixStream::connect("api") {
            Ok(stream) => break BufReader::new(stream),
            Err(_) => thread::sleep(PAUSE),
        }
    };
    let (body, mut status) = (body.to_string(), String::new());
    let request =
        format!("{method_and_path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.get_mut().write_all(request.as_bytes()).unwrap();
    stream.read_line(&mut status).unwrap();
    assert!(status.contains(" 204"), "{status}{}", stream.buffer().escape_ascii());
}

impl Vmm {
    pub fn program(self) -> Result<PathBuf, &'static str> {
        match self {
            Self::Ringlet => Ok(env!("CARGO_BIN_EXE_ringlet").into()),
            Self::Firecracker => on_path("firecracker"),
        }
    }

    /// Firecracker has no device and no PCI, which is its fastest. Ringlet always has entropy.
    pub fn boot(self, mib: u32) -> Guest {
        if self == Self::Ringlet {
            let flags = "vm --kernel kernel --initramfs initramfs --serial tty --console off --api-socket api";
            return Guest::start(&format!("{flags} --memory size={mib}M --cmdline"), &[PARAMETERS]);
        }
        let config = json!({
            "boot-source": {"kernel_image_path": "kernel", "initrd_path": "initramfs", "boot_args": PARAMETERS},
            "machine-config": {"vcpu_count": 1, "mem_size_mib": mib, "track_dirty_pages": true},
            "drives": [],
        });
        fs::write("config", config.to_string()).unwrap();
        Guest::start(FIRECRACKER, &["--config-file", "config"])
    }

    /// Fills the directory `saved`.
    pub fn save(self) {
        if self == Self::Ringlet {
            return request("PUT /api/v1/vm.snapshot", &json!({"destination_url": "file://saved"}));
        }
        // Its first diff is a whole snapshot, with holes for the pages that were never written.
        let body = json!({"snapshot_type": "Diff", "snapshot_path": "saved/state", "mem_file_path": "saved/memory"});
        fs::create_dir("saved").unwrap();
        request("PATCH /vm", &json!({"state": "Paused"}));
        request("PUT /snapshot/create", &body);
    }

    /// Restores the guest, for which `input` is waiting. Neither VMM has its sandbox.
    pub fn restore(self, input: &str) -> Guest {
        let flags = if self == Self::Ringlet {
            "vm --no-sandbox --restore source_url=file://saved"
        } else {
            FIRECRACKER
        };
        let guest = Guest::start(flags, &[]);
        guest.say(input);
        if self == Self::Firecracker {
            let memory = json!({"backend_type": "File", "backend_path": "saved/memory"});
            let body =
                json!({"snapshot_path": "saved/state", "mem_backend": memory, "resume_vm": true});
            request("PUT /snapshot/load", &body);
        }
        guest
    }
}
