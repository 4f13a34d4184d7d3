//! Two guests and the host on one directory: DAX, and the version table.

use std::fs;
use std::os::unix::fs::FileExt;

use ringlet_test_driver::daemon::eventually;
use rustix::fs::{FlockOperation, fcntl_lock};

use super::defaults::two_guests;
use super::programs::{Mapping, Puppet, create};
use crate::support::*;

crate::scenarios! {
    mappings_and_locks_are_common_and_truncation_is_survived {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    a_shared_cache_is_quiet_and_never_stale { kernels: [Ringlet], rings: [Packed], host: Any }
}

fn mappings_and_locks_are_common_and_truncation_is_survived(guest: &Guest) {
    const FAR: u64 = 3 << 20;
    host("mkdir shared; truncate -s 6M shared/file");
    let file = create("shared/file");
    let (vms, _daemon) = two_guests(
        [guest.builder(), guest.builder()],
        "shared",
        |share| share.dax(true),
        "--dax=64M",
        "dax",
    );
    let [one, other] = &mut vms.each_ref().map(|vm| Puppet::program(vm, "puppet"));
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
    for puppet in unaware {
        assert_eq!(puppet.ask(&format!("peek {FAR}")), r"\0\0\0\0");
        assert_eq!([puppet.ask("poke 8192"), puppet.ask("peek 8")], ["done", "kepo"]);
    }
    file.write_all_at(b"back", FAR).unwrap();
    eventually("the guest has the new size", || one.ask(&format!("read {FAR}")) == "back");
    for puppet in [&mut *one, other] {
        eventually("the file is back", || puppet.ask(&format!("peek {FAR}")) == "back");
    }

    assert_eq!([one.ask("try-lock"), other.ask("try-lock")], ["done", "WouldBlock"]);
    assert!(fcntl_lock(&file, FlockOperation::NonBlockingLockShared).is_err());
    other.order("lock");
    assert_eq!(sh(&vms[1], "ls /s"), "file\n");
    assert_eq!(
        [one.ask("close-another"), other.answer(), one.ask("try-lock")],
        ["done", "done", "WouldBlock"]
    );
    file.lock().unwrap();
    assert_eq!(sh(&vms[0], "flock -w 0.5 /s/file true || echo busy"), "busy\n");
    file.unlock().unwrap();
    assert_eq!(sh(&vms[0], "flock /s/file echo free"), "free\n");
}

/// Prints how many interrupts the share has had in 6,000 path walks, and the ticks that those took.
const COUNT_REQUESTS: &str = r#"device=$(basename $(readlink $(dirname $(grep -lx ringlet.0 /sys/fs/virtiofs/*/tag))/device))
    count() { grep $device-requests /proc/interrupts | awk '{ print $2 }'; }
    ticks() { awk '{ print int($1 * 250) }' /proc/uptime; }
    walk() { perl -e 'stat("/s/a/b/c") && stat("/s/link/b") && !stat("/s/a/missing") or die for 1..2000'; }
    walk; before=$(count); start=$(ticks); walk; echo $(($(count) - before)) $(($(ticks) - start))"#;

/// Tries to write to the root's slot of the table, and prints whether it is as before.
const WRITE_TABLE: &str = r#"for bar in /sys/bus/pci/devices/*/resource4; do
        perl -e 'open(F, "+<", $ARGV[0]) or die; $at = syscall(9, 0, 4096, 3, 1, fileno(F), 0); $at > 0 or die; $at += 16;
            $peek = sub { unpack("Q", unpack("P8", pack("Q", $at))) }; $before = &$peek();
            open(Z, "<", "/dev/urandom"); syscall(0, fileno(Z), $at, 8) == 8 or die;
            print $before > 0 && &$peek() == $before ? "unchanged\n" : "changed\n"' $bar
    done"#;

fn a_shared_cache_is_quiet_and_never_stale(guest: &Guest) {
    host("mkdir -p shared/a/b; cd shared; touch a/b/c; printf 0000 > file; ln -s a link");
    // With PAT, Linux lets no program map the table, and so none could try to write to it.
    let builder = guest.builder().command_line("nopat");
    let (vms, _daemon) = two_guests([builder.clone(), builder], "shared", |share| share, "", "rw");
    let counts = sh(&vms[0], COUNT_REQUESTS);
    let [requests, ticks] =
        Vec::from_iter(counts.split_whitespace().flat_map(str::parse::<u32>))[..]
    else {
        panic!("{counts}")
    };
    // The table is renewed every few ticks, and a few requests follow the start and each sweep.
    assert!(requests <= ticks + 60, "{requests} requests in {ticks} ticks");

    let [one, other] = &mut vms.each_ref().map(|vm| Puppet::program(vm, "puppet"));
    for value in 1..=20 {
        let (writer, reader) =
            if value % 3 == 0 { (&mut *one, &mut *other) } else { (&mut *other, &mut *one) };
        assert_eq!(
            [writer.ask(&format!("write {value}")), reader.ask("read")],
            ["done".into(), format!("{value:04}")]
        );
    }
    let look =
        "cd /s; echo $(ls a; stat -c '%a %s %h' a/b/c 2> /dev/null; cat a/missing 2> /dev/null)";
    assert_eq!(vms.each_ref().map(|vm| sh(vm, look)), ["b 644 0 1\n"; 2]);
    for (index, (change, expected)) in [
        ("echo here > a/missing; chmod 600 a/b/c; ln a/b/c a/d", "b d missing 600 0 2 here\n"),
        ("echo 123 >> a/d; echo there > new; mv new a/missing", "b d missing 600 4 2 there\n"),
        ("rm a/missing; mv a/b a/e", "d e\n"),
    ]
    .into_iter()
    .enumerate()
    {
        sh(&vms[index % 2], &format!("cd /s; {change}"));
        assert_eq!([1 - index % 2, index % 2].map(|it| sh(&vms[it], look)), [expected; 2]);
    }
    host("cd shared; mv a/e a/b; printf host 1<> file");
    for (vm, puppet) in vms.iter().zip([one, other]) {
        assert_eq!([sh(vm, look), puppet.ask("read")], ["b d 600 4 2\n", "host"]);
        assert_eq!(sh(vm, WRITE_TABLE), "unchanged\n");
    }
}
