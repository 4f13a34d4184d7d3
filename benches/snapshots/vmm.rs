//! Saves and restores a guest under each VMM.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use ringlet_bench_support::vmm::{Guest, Vmm};

const FIRECRACKER: &str = "--level Error --api-sock api";
/// The wait between attempts to connect to an API socket that doesn't exist yet.
const CONNECT_RETRY_INTERVAL: Duration = Duration::from_micros(200);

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

/// Restores the snapshot, with `input` already waiting on the serial port.
pub fn restore(vmm: Vmm, input: &str) -> Guest {
    let flags =
        if vmm == Vmm::Ringlet { "vm --restore source_url=file://saved" } else { FIRECRACKER };
    let _ = fs::remove_file("api");
    let guest = Guest::start(flags, &[]);
    guest.send(input);
    if vmm == Vmm::Firecracker {
        let memory = json!({"backend_type": "File", "backend_path": "saved/memory"});
        let body =
            json!({"snapshot_path": "saved/state", "mem_backend": memory, "resume_vm": true});
        request("PUT /snapshot/load", &body);
    }
    guest
}
