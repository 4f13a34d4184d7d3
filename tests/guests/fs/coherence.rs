//! Two guests and the host on one directory: DAX, and the version table.

use std::fs;
use std::os::unix::fs::FileExt;

use ringlet::Vm;
use ringlet_test_driver::daemon::{Daemon, eventually};
use rustix::fs::{FlockOperation, fcntl_lock};

use super::defaults::two_guests;
use super::programs::{Mapping, Repl, create};
use crate::support::*;

const SH: Script = Script::new(include_str!("coherence.sh"));

crate::scenarios! {
    dax_mappings_and_locks_are_shared_and_follow_the_files_size {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
        quick: [(Ringlet, Split), (Distribution, Packed)], seconds: 15, arm: LargePages,
    }
    dax_files_sync_whatever_the_hosts_block_size {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Emulated,
    }
    a_shared_cache_is_quiet_and_never_stale {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 15,
    }
}

/// Both have the directory `shared` with DAX, the second through a daemon.
fn two_dax_guests(guest: &Guest) -> ([Vm; 2], Daemon) {
    let builders = [guest.builder(), guest.builder()];
    two_guests(builders, "shared", |share| share.dax(true), "--dax=64M", "dax")
}

/// A tmpfs with huge pages reports large blocks, as ZFS and NFS do.
fn dax_files_sync_whatever_the_hosts_block_size(guest: &Guest) {
    host("mkdir shared; mount -t tmpfs -o huge=always none shared; truncate -s 6M shared/file");
    assert_eq!(host("stat -c %o shared/file"), "2097152\n");
    let (vms, _daemon) = two_dax_guests(guest);
    for vm in &vms {
        let mut repl = Repl::program(vm, "mapped-file");
        for request in ["poke 8", "sync", "append-mapped 8"] {
            assert_eq!(repl.ask(request), "done", "{request}");
        }
    }
    assert!(fs::read("shared/file").unwrap().ends_with(b"\0pokepoke"));
}

fn dax_mappings_and_locks_are_shared_and_follow_the_files_size(guest: &Guest) {
    const FAR: u64 = 3 << 20;
    host("mkdir shared; truncate -s 6M shared/file");
    let file = create("shared/file");
    let (vms, _daemon) = two_dax_guests(guest);
    let [one, other] = &mut vms.each_ref().map(|vm| Repl::program(vm, "mapped-file"));
    let mapping = Mapping::new(&file);
    assert_eq!([one.ask("peek 8"), other.ask("peek 8")], [r"\0\0\0\0"; 2]);
    mapping.write(8, b"host");
    assert_eq!([one.ask("peek 8"), other.ask("peek 8")], ["host"; 2]);
    assert_eq!([one.ask("poke 10"), other.ask("peek 8")], ["done", "hopo"]);
    assert_eq!([other.ask("poke 6"), one.ask("peek 8")], ["done", "kepo"]);
    assert_eq!(mapping.read(6, 8), b"pokepoke");
    assert_eq!(other.ask("append-mapped 8"), "done");
    assert!(fs::read("shared/file").unwrap().ends_with(b"\0kepo"));
    const END: u64 = (6 << 20) + 4;
    file.write_all_at(b"more", END).unwrap();
    if guest.is_patched() {
        assert_eq!(one.ask(&format!("read {END}")), "more");
    } else {
        eventually("the guest has the new size", || one.ask(&format!("read {END}")) == "more");
    }
    file.write_all_at(b"last", END + 4).unwrap();
    assert_eq!(one.ask(&format!("lock-and-read {}", END + 4)), "last");

    // The first guest has this part mapped before the truncation, and the second only after.
    assert_eq!(one.ask(&format!("poke {FAR}")), "done");
    file.set_len(4096).unwrap();
    // The agent tells a stock guest of each new size, but a daemon can't reach the agent.
    let mut unaware = vec![&mut *other];
    if guest.is_patched() {
        unaware.push(one);
    } else {
        eventually("the guest has the new size", || one.ask(&format!("read {FAR}")).is_empty());
    }
    for repl in unaware {
        assert_eq!(repl.ask(&format!("peek {FAR}")), r"\0\0\0\0");
        assert_eq!([repl.ask("poke 8192"), repl.ask("peek 8")], ["done", "kepo"]);
    }
    file.write_all_at(b"back", FAR).unwrap();
    eventually("the guest has the new size", || one.ask(&format!("read {FAR}")) == "back");
    for repl in [&mut *one, other] {
        eventually("the file is back", || repl.ask(&format!("peek {FAR}")) == "back");
    }

    assert_eq!([one.ask("try-lock"), other.ask("try-lock")], ["done", "WouldBlock"]);
    assert!(fcntl_lock(&file, FlockOperation::NonBlockingLockShared).is_err());
    other.send("lock");
    assert_eq!(sh(&vms[1], "ls /s"), "file\n");
    assert_eq!(
        [one.ask("close-another"), other.receive(), one.ask("try-lock")],
        ["done", "done", "WouldBlock"]
    );
    file.lock().unwrap();
    assert_eq!(sh(&vms[0], "flock -w 0.5 /s/file true || echo busy"), "busy\n");
    file.unlock().unwrap();
    assert_eq!(sh(&vms[0], "flock /s/file echo free"), "free\n");
}

fn a_shared_cache_is_quiet_and_never_stale(guest: &Guest) {
    host("mkdir -p shared/a/b; cd shared; touch a/b/c; printf 0000 > file; ln -s a link");
    // With PAT, Linux lets no program map the version table, so the test couldn't try to write to
    // it.
    let builder = guest.builder().command_line("nopat");
    let (vms, _daemon) = two_guests([builder.clone(), builder], "shared", |share| share, "", "rw");
    let walks = Values::parse(&sh(&vms[0], &SH.call("measure_walks")));
    let requests = walks.number("requests");
    let ticks = walks.number("ticks");
    // The guest asks for a table update every few ticks. A few more requests follow the start and
    // each periodic revalidation.
    assert!(requests <= ticks + 60, "{requests} requests in {ticks} ticks");

    let [one, other] = &mut vms.each_ref().map(|vm| Repl::program(vm, "mapped-file"));
    for value in 1..=20 {
        let (writer, reader) =
            if value % 3 == 0 { (&mut *one, &mut *other) } else { (&mut *other, &mut *one) };
        assert_eq!(
            [writer.ask(&format!("write {value}")), reader.ask("read")],
            ["done".into(), format!("{value:04}")]
        );
    }
    let assert_tree = |vm: &Vm, [entries, mode_size_links, missing]: [&str; 3]| {
        Values::parse(&sh(vm, &SH.call("describe_tree"))).assert(&[
            ("entries", entries),
            ("mode_size_links", mode_size_links),
            ("missing", missing),
        ]);
    };
    for vm in &vms {
        assert_tree(vm, ["b", "644 0 1", ""]);
    }
    for (writer, change, expected) in [
        (
            0,
            "echo here > a/missing; chmod 600 a/b/c; ln a/b/c a/d",
            ["b d missing", "600 0 2", "here"],
        ),
        (
            1,
            "echo 123 >> a/d; echo there > new; mv new a/missing",
            ["b d missing", "600 4 2", "there"],
        ),
        (0, "rm a/missing; mv a/b a/e", ["d e", "", ""]),
    ] {
        sh(&vms[writer], &format!("cd /s; {change}"));
        assert_tree(&vms[1 - writer], expected);
        assert_tree(&vms[writer], expected);
    }
    host("cd shared; mv a/e a/b; printf host 1<> file");
    for (vm, repl) in vms.iter().zip([one, other]) {
        assert_tree(vm, ["b d", "600 4 2", ""]);
        assert_eq!(repl.ask("read"), "host");
        Values::parse(&sh(vm, &SH.call("write_to_version_table")))
            .assert(&[("table", "unchanged")]);
    }
}
