//! Boots, saves and restores a guest under each VMM.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use ringlet_bench_support::vmm::{Guest, Vmm, firecracker_config};

const PARAMETERS: &str = "console=ttyS0 loglevel=2 panic=0 pci=noearly";
const FIRECRACKER: &str = "--no-seccomp --level Error --api-sock api";
/// The wait between attempts to connect to an API socket that doesn't exist yet.
const CONNECT_RETRY_INTERVAL: Duration = Duration::from_micros(200);

fn start(flags: &str, more: &[&str]) -> Guest {
    let _ = fs::remove_file("api");
    Guest::start(flags, more)
}

fn request(method_and_path: &str, body: &Value) {
    let mut stream = loop {
        match UnixStream::connect("api") {
            Ok(stream) => break BufReader::new(stream),
            Err(_) => thread::sleep(CONNECT_RETRY_INTERVAL),
        }
    };
    let body = body.to_string();
    let mut status = String::new();
    let request =
        format!("{method_and_path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.get_mut().write_all(request.as_bytes()).unwrap();
    stream.read_line(&mut status).unwrap();
    assert!(status.contains(" 204"), "{status}{}", stream.buffer().escape_ascii());
}

/// Boots a guest. Firecracker gets no devices and no PCI bus, which is its fastest config.
/// Ringlet always has an entropy device.
pub fn boot(vmm: Vmm, mib: u32) -> Guest {
    if vmm == Vmm::Ringlet {
        let flags =
            "vm --kernel kernel --initramfs initramfs --serial tty --console off --api-socket api";
        return start(&format!("{flags} --memory size={mib}M --cmdline"), &[PARAMETERS]);
    }
    let mut config = firecracker_config(PARAMETERS, mib);
    config["machine-config"]["track_dirty_pages"] = true.into();
    fs::write("config", config.to_string()).unwrap();
    start(FIRECRACKER, &["--config-file", "config"])
}

/// Saves a snapshot of the running guest in the directory `saved`.
pub fn save(vmm: Vmm) {
    if vmm == Vmm::Ringlet {
        return request("PUT /api/v1/vm.snapshot", &json!({"destination_url": "file://saved"}));
    }
    // Firecracker's first diff is a complete snapshot, with holes for the pages that were never
    // written.
    let body = json!({"snapshot_type": "Diff", "snapshot_path": "saved/state", "mem_file_path": "saved/memory"});
    fs::create_dir("saved").unwrap();
    request("PATCH /vm", &json!({"state": "Paused"}));
    request("PUT /snapshot/create", &body);
}

/// Restores the snapshot, with `input` already waiting on the serial port. Both VMMs run
/// without their sandboxes.
pub fn restore(vmm: Vmm, input: &str) -> Guest {
    let flags = if vmm == Vmm::Ringlet {
        "vm --no-sandbox --restore source_url=file://saved"
    } else {
        FIRECRACKER
    };
    let guest = start(flags, &[]);
    guest.send(input);
    if vmm == Vmm::Firecracker {
        let memory = json!({"backend_type": "File", "backend_path": "saved/memory"});
        let body =
            json!({"snapshot_path": "saved/state", "mem_backend": memory, "resume_vm": true});
        request("PUT /snapshot/load", &body);
    }
    guest
}
