//! The streams of earlier releases.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::{fs, thread};

use super::Receiver;
use super::proxy::*;
use crate::api::ctl;
use crate::snapshots::format::{FIXTURES, field, host_tsc_khz};
use crate::support::*;

crate::scenarios! {
    version_1_still_arrives {
        kernels: [Ringlet], rings: [Packed], host: Emulated, isolated: true, arm: No,
    }
}

fn version_1_still_arrives(guest: &Guest) {
    host(&format!("tar -xf {FIXTURES}/migration-1.tar.xz"));
    let mut recording = fs::read("stream").unwrap();
    let receiver = Receiver::start(guest, "", "unix:link");
    let mut link = UnixStream::connect("link").unwrap();
    let mut replies = link.try_clone().unwrap();
    thread::spawn(move || io::copy(&mut replies, &mut io::sink()));
    let (greeting, mut messages) = recording.split_at(GREETING_LEN);
    link.write_all(greeting).unwrap();
    while let Ok(mut message) = Message::read(&mut messages) {
        match message.kind {
            OFFER => {
                message.edit(|offer| *field(offer, "processor.tsc_khz") = host_tsc_khz().into())
            }
            STATE => {
                message.edit(|state| *field(state, "machine.clock.tsc_khz") = host_tsc_khz().into())
            }
            _ => {}
        }
        message.write(&link).unwrap();
    }
    let mut vm = receiver.arrive();
    vm.say(".");
    assert_eq!(vm.expect("\n"), "registers 1");
    ctl(guest, "snapshot saved --with-disks");
    ctl(guest, "shutdown-vmm");
    vm.finish_with_log();
    guest.ringlet("vm --restore source_url=saved --disk path=disk --pmem file=pmem").feed(b"!");
    assert_eq!(host("wc -c < disk; cat disk pmem | tr -d '\\0'"), "8388608\nfirst\nlast\npmem\n");

    let receiver = Receiver::start(guest, "", "unix:link");
    recording[GREETING_LEN - 1] = 1;
    UnixStream::connect("link").unwrap().write_all(&recording[..GREETING_LEN]).unwrap();
    receiver.give_up(guest, "use a newer one");
}
