//! Two stock guests under a VMM with no window, each with a daemon on this machine's real cores.

use std::process::Command;

use ringlet_test_driver::daemon::Daemon;

use super::programs::{FLAG, Repl};
use super::{databases, defaults, differential};
use crate::daemons::ours;
use crate::own_init::{MOUNT_HOST, make_initramfs};
use crate::support::*;

crate::scenarios! {
    daemons_are_coherent_and_refuse_a_second_party_in_wal_mode {
        kernels: [Distribution], rings: [Split], host: Native,
        quick: [], rest: Exotic, long: Long, seconds: 50,
    }
}

/// A shell in a new guest, which has `disk` at `/tmp/s`.
fn boot(guest: &Guest, name: &str) -> (Repl, [Daemon; 2]) {
    let sockets = [format!("{name}-share"), format!("{name}-host")];
    let daemons = [
        ours(FS_DAEMON, &sockets[0], "--shared-dir disk --xattr"),
        ours(FS_DAEMON, &sockets[1], "--shared-dir / --readonly --cache always"),
    ];
    let mut qemu = Command::new("setpriv");
    let line = format!(
        "--pdeathsig KILL qemu-system-x86_64 -machine q35,memory-backend=ram -accel tcg,thread=multi
        -smp 2 -cpu max -m 512 -object memory-backend-memfd,id=ram,size=512M,share=on -nodefaults
        -display none -no-reboot -initrd initramfs -chardev stdio,id=console,signal=off
        -device virtio-serial-pci -device virtconsole,chardev=console
        -chardev socket,id=share,path={} -device vhost-user-fs-pci,chardev=share,tag=share,num-request-queues=2
        -chardev socket,id=host,path={} -device vhost-user-fs-pci,chardev=host,tag=host",
        sockets[0], sockets[1]
    );
    qemu.args(line.split_whitespace()).arg("-kernel").arg(&guest.kernel);
    qemu.args(["-append", "console=hvc0 loglevel=0 panic=-1 no_timer_check"]);
    (Repl::on_host(qemu), daemons)
}

fn daemons_are_coherent_and_refuse_a_second_party_in_wal_mode(guest: &Guest) {
    let (seeds, steps) = if guest.long { (10..20, 3000) } else { (10..12, 500) };
    for seed in seeds.clone() {
        differential::make_layout(&format!("disk/{seed}"));
    }
    std::fs::copy(std::env::current_exe().unwrap(), "disk/program").unwrap();
    let script = "mkdir /host/tmp/s; mount -t virtiofs share /host/tmp/s; echo ready; hosts sh -c 'cat | sh' 2>&1";
    make_initramfs(guest, &format!("{MOUNT_HOST}; {script}"));
    let [(one, _daemons), (other, _more_daemons)] = ["one", "other"].map(|name| boot(guest, name));
    let shells = &mut [one, other];
    for shell in shells.iter_mut() {
        assert_eq!(shell.receive(), "ready");
        shell.ask(&format!("cd /tmp/s; echo; ./program {FLAG} differential; echo"));
    }
    for seed in seeds {
        differential::run(shells, &format!("disk/{seed}"), &format!("/tmp/s/{seed}"), seed, steps);
    }
    for shell in shells.iter_mut() {
        shell.ask("leave");
    }

    defaults::check_appends(shells, "disk", 100, 1000);
    std::fs::write("disk/original", noise(8 << 20)).unwrap();
    shells[0].ask(
        "dd if=original of=copy bs=32M oflag=append,direct,dsync conv=notrunc status=none; echo",
    );
    host("cmp disk/original disk/copy");

    let connect = |shell: &mut Repl| shell.ask(&format!("echo; {}; echo", databases::SHELL));
    let [one, other] = shells;
    databases::create("disk", "delete");
    connect(one);
    connect(other);
    databases::keeps_every_commit("disk", [one, other, &mut databases::connect_on_host("disk")]);
    one.ask(".quit");
    other.ask(".quit");

    databases::create("disk", "wal");
    connect(one);
    connect(other);
    assert_eq!(databases::insert(one), "1");
    let mut latecomers = [other, &mut databases::connect_on_host("disk")];
    for latecomer in &mut latecomers {
        latecomer.send("insert into t values(0);");
    }
    for latecomer in latecomers {
        let answer = latecomer.receive();
        assert!(answer.contains("locking protocol"), "{answer}");
    }
    assert_eq!(databases::insert(one), "2");
    one.ask(".quit");
    databases::assert_intact("disk", 2);
}
