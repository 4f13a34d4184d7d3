//! Boots, saves and restores a guest under each VMM.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::guests::vmm::{Guest, Vmm, firecracker_config};

const PARAMETERS: &str = "console=ttyS0 loglevel=2 panic=0 pci=noearly";
const FIRECRACKER: &str = "--no-seccomp --level Error --api-sock api";
/// Between tries to reach a socket that isn't there yet.
const PAUSE: Duration = Duration::from_micros(200);

fn start(flags: &str, more: &[&str]) -> Guest {
    let _ = fs::remove_file("api");
    Guest::start(flags, more)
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
    /// Firecracker has no device and no PCI, which is its fastest. Ringlet always has entropy.
    pub fn boot(self, mib: u32) -> Guest {
        if self == Self::Ringlet {
            let flags = "vm --kernel kernel --initramfs initramfs --serial tty --console off --api-socket api";
            return start(&format!("{flags} --memory size={mib}M --cmdline"), &[PARAMETERS]);
        }
        let mut config = firecracker_config(PARAMETERS, mib);
        config["machine-config"]["track_dirty_pages"] = true.into();
        fs::write("config", config.to_string()).unwrap();
        start(FIRECRACKER, &["--config-file", "config"])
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
        let guest = start(flags, &[]);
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
