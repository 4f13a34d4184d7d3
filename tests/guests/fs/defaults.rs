//! Two guests and the host on a share with no options. One guest is served in process, and the
//! other by a daemon.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;
use std::thread;

use ringlet::{Cache, Share, Vm, VmBuilder};
use ringlet_test_driver::daemon::Daemon;
use rustix::fs::{FlockOperation, fcntl_lock};

use super::programs::{Mapping, Repl, create};
use super::{databases, differential};
use crate::support::*;

const SH: Script = Script::new(include_str!("defaults.sh"));

crate::scenarios! {
    random_turns_agree_with_a_local_directory {
        kernels: [Ringlet], rings: [Packed], host: Private,
        quick: [], rest: Exotic, long: Long, seconds: 90,
    }
    nothing_is_lost_or_stale {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Emulated, seconds: 45,
    }
}

/// Starts guests that have `directory` at `/s`.
pub fn two_guests(
    builders: [VmBuilder; 2],
    directory: &str,
    share: impl Fn(Share) -> Share,
    daemon_flags: &str,
    mount_options: &str,
) -> ([Vm; 2], Daemon) {
    let mut daemon = Command::new(FS_DAEMON);
    daemon.args(["--socket-path=socket", "--shared-dir", directory]);
    daemon.args(daemon_flags.split_whitespace());
    let daemon = Daemon::start(daemon, "socket");
    let programs = Share::new(this_program().0, "/mnt").read_only(true).cache(Cache::Always);
    let [first, second] = builders;
    let first = first.share(share(Share::new(directory, "/s")));
    let second = second.share(Share::vhost_user("socket", "daemon"));
    let vms = [first, second].map(|builder| builder.share(programs.clone()).start().unwrap());
    sh(&vms[1], &format!("mkdir /s; mount -t virtiofs -o {mount_options} daemon /s"));
    (vms, daemon)
}

fn random_turns_agree_with_a_local_directory(guest: &Guest) {
    let (seeds, steps) = if guest.long { (0..4, 500) } else { (0..2, 150) };
    let runs = differential::on_each_file_system(seeds);
    let stock = guest.builder().kernel(ringlet::kernel::distribution().unwrap());
    let (vms, _daemon) =
        two_guests([guest.builder(), stock], "disks", |share| share, "--xattr", "rw");
    let mut guests = vms.each_ref().map(|vm| Repl::program(vm, "differential"));
    for (directory, seed) in runs {
        let on_host = format!("disks/{directory}");
        let in_guest = format!("/s/{directory}");
        differential::run(&mut guests, &on_host, &in_guest, seed, steps);
    }
}

fn nothing_is_lost_or_stale(guest: &Guest) {
    host("mkdir shared");
    let (vms, _daemon) =
        two_guests([guest.builder(), guest.builder()], "shared", |share| share, "", "rw");
    let mut shells = vms.each_ref().map(|vm| Repl::shell(vm, SH));
    changes_show_at_once(&mut shells[0]);
    nodes_keep_their_identity(&mut shells[0]);
    a_held_directory_that_has_moved_can_be_renamed(&mut shells[0]);
    locks_act_as_local_ones(&mut shells[0], guest.is_patched());
    appends_land_whole(&mut shells, guest.is_patched());
    for mode in ["delete", "wal"] {
        databases::create("shared", mode);
        let [one, other] = vms.each_ref().map(|vm| databases::connect_in(vm, "/s"));
        let mut connections = [one, other, databases::connect_on_host("shared")];
        databases::keeps_every_commit("shared", connections.each_mut());
        connections.into_iter().for_each(Repl::finish);
    }
    if guest.is_patched() {
        any_shared_mapping_is_coherent(&vms);
    } else {
        mapped_copies_are_merged(&vms);
    }
}

fn changes_show_at_once(shell: &mut Repl) {
    fs::write("shared/cfg", r#"{"a":1}"#).unwrap();
    shell
        .values(
            "cd /s; capture cfg cat cfg; capture size stat -c %s cfg; succeeds later test -e later",
        )
        .assert(&[("cfg", r#"{"a":1}"#), ("size", "7"), ("later", "no")]);
    fs::write("shared/cfg", r#"{"a":123456}"#).unwrap();
    fs::write("shared/later", "").unwrap();
    shell
        .values("succeeds later test -e later; capture cfg cat cfg")
        .assert(&[("cfg", r#"{"a":123456}"#), ("later", "yes")]);
    host("echo new > shared/new; mv shared/new shared/cfg");
    shell.ask("echo x > cfg; echo");
    assert_eq!(fs::read("shared/cfg").unwrap(), b"x\n");

    // inotify reports neither of these.
    assert_eq!(shell.ask("cat cfg"), "x");
    host("ln shared/cfg outside; echo longer > outside");
    assert_eq!(shell.ask("cat cfg"), "longer");
    let mapping = Mapping::new(&create("shared/cfg"));
    for text in ["first!", "second"] {
        mapping.write(0, text.as_bytes());
        assert_eq!(shell.ask("cat cfg"), text);
    }
}

fn nodes_keep_their_identity(shell: &mut Repl) {
    host(&SH.call("make_tree"));
    shell.values("cd /s/top/deep/cwd; use_other_files; ls /s/alias");
    host("cd shared; mv top far/away/moved; touch d/sub/shown; mount --bind d/sub alias");
    assert_eq!(shell.ask("echo here > file; cat file"), "here");
    assert_eq!(fs::read("shared/far/away/moved/deep/cwd/file").unwrap(), b"here\n");
    assert_eq!(shell.ask("cd /s; ls alias"), "shown");
    shell
        .values("capture rename raw_rename d/f d/sub/f; report entries alias/*")
        .assert(&[("rename", "ok"), ("entries", "alias/f alias/shown")]);
    host("mv shared/others/1 shared/far");
    shell
        .values("capture rename raw_rename far/1 d/1; report entries d/1/*")
        .assert(&[("rename", "ok"), ("entries", "d/1/file")]);
    assert_eq!(shell.ask("echo appended >> log; cat log"), "appended");
    assert!(shell.ask("(echo lost 1<> log)").contains("not permitted"));
    shell.values("capture links_and_size stat_unlinked_path").assert(&[("links_and_size", "0 4")]);
    host("chattr -a shared/log; umount -l shared/alias");
}

fn a_held_directory_that_has_moved_can_be_renamed(shell: &mut Repl) {
    host("cd shared; mkdir -p from/held via to; touch from/held/file");
    shell.values("cd /s/from/held");
    host("mv shared/from/held shared/via");
    for paths in ["/s/via/held /s/to/held", "/s/to/held /s/via/held"] {
        shell.values(&format!("capture rename raw_rename {paths}")).assert(&[("rename", "ok")]);
    }
    shell
        .values("report by_path /s/via/held/*; report in_cwd *; capture cwd /bin/pwd; cd /s")
        .assert(&[("by_path", "/s/via/held/file"), ("in_cwd", "file"), ("cwd", "/s/via/held")]);
}

fn locks_act_as_local_ones(shell: &mut Repl, is_patched: bool) {
    let file = create("shared/lock");
    file.lock().unwrap();
    assert_eq!(shell.ask("flock -w 1 lock echo ran; echo $?"), "1");
    if is_patched {
        let directory = File::open("shared/d").unwrap();
        directory.lock().unwrap();
        assert_eq!(shell.ask("flock -n d echo ran; echo $?"), "1");
    }
    host("cp /bin/true shared/program");
    assert_eq!(shell.ask("hold_read_lock program"), "locked");
    host("shared/program");
    let program = create("shared/program");
    assert!(fcntl_lock(&program, FlockOperation::NonBlockingLockExclusive).is_err());
    assert_eq!(shell.ask(""), "done");
}

/// A command that appends `count` lines of `len` bytes to `appended`, each filled with `letter`.
fn appender(letter: char, len: usize, count: usize) -> String {
    format!(
        r#"perl -e 'open(F, ">>", "appended"); syswrite(F, "{letter}" x {} . "\n") for 1..{count}'; echo"#,
        len - 1
    )
}

/// Has both guests append lines, while the host appends its own to the file in `directory`.
pub fn check_appends(shells: &mut [Repl; 2], directory: &str, len: usize, count: usize) {
    let path = format!("{directory}/appended");
    let mut file = File::options().append(true).create(true).open(&path).unwrap();
    let mut own = 0;
    thread::scope(|scope| {
        let writers = shells.iter_mut().zip(['a', 'b']);
        let writers =
            Vec::from_iter(writers.map(|(shell, letter)| {
                scope.spawn(move || shell.ask(&appender(letter, len, count)))
            }));
        while !writers.iter().all(|writer| writer.is_finished()) {
            file.write_all(b"host\n").unwrap();
            own += 1;
            thread::sleep(std::time::Duration::from_millis(2));
        }
    });
    let text = fs::read_to_string(&path).unwrap();
    let lines = ["a".repeat(len - 1), "b".repeat(len - 1), "host".into()];
    let counts = lines.map(|expected| text.lines().filter(|line| *line == expected).count());
    assert_eq!(counts, [count, count, own]);
    fs::remove_file(path).unwrap();
}

fn appends_land_whole(shells: &mut [Repl; 2], is_patched: bool) {
    shells[1].ask("cd /s; echo");
    check_appends(shells, "shared", 100, 200);
    // A stock kernel cuts a write after 256 pages, the first of which may hold only one byte.
    check_appends(shells, "shared", if is_patched { 3 << 20 } else { 255 * 4096 + 1 }, 2);
}

fn mapped_copies_are_merged(vms: &[Vm; 2]) {
    fs::write("shared/file", [b'.'; 8192]).unwrap();
    let mapping = Mapping::new(&create("shared/file"));
    let [mut one, mut other] = vms.each_ref().map(|vm| Repl::program(vm, "mapped-file"));
    assert_eq!([one.ask("poke 4"), other.ask("poke 12")], ["done"; 2]);
    mapping.write(8, b"host");
    assert_eq!([one.ask("sync"), other.ask("sync")], ["done"; 2]);
    assert_eq!(one.ask("write 7"), "done");
    assert_eq!(mapping.read(0, 17), b"0007pokehostpoke.");

    assert_eq!(one.ask("peek 4096"), "....");
    mapping.write(4096, b"host");
    assert_eq!([one.ask("poke 4096"), one.ask("sync")], ["done", "EIO"]);
    assert_eq!(mapping.read(4096, 4), b"host");
    [one, other].into_iter().for_each(Repl::finish);
}

fn any_shared_mapping_is_coherent(vms: &[Vm; 2]) {
    const FAR: u64 = 3 << 20;
    host("truncate -s 6M shared/file");
    let mapping = Mapping::new(&create("shared/file"));
    let [mut one, mut other] = vms.each_ref().map(|vm| Repl::program(vm, "mapped-file"));
    assert_eq!([one.ask("peek 8"), other.ask("read 8")], [r"\0\0\0\0"; 2]);
    mapping.write(8, b"host");
    assert_eq!([one.ask("peek 8"), other.ask("read 8")], ["host"; 2]);
    assert_eq!(
        [one.ask(&format!("poke {FAR}")), other.ask(&format!("peek {FAR}"))],
        ["done", "poke"]
    );
    assert_eq!(
        [one.ask("write 7"), one.ask("peek 0"), other.ask("peek 0")],
        ["done", "0007", "0007"]
    );
    assert_eq!(mapping.read(FAR, 4), b"poke");
    [one, other].into_iter().for_each(Repl::finish);

    // The host can run the program once the guest has unmapped it.
    sh(&vms[0], &SH.call("link_through_mapping"));
    host("shared/linked");
}
