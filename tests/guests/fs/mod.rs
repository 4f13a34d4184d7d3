//! Shared directories: their semantics, their caches, and DAX.

pub mod coherence;
mod databases;
pub mod defaults;
mod differential;
mod model;
pub mod owners;
pub mod programs;
pub mod roots;
mod semantics;
pub mod under_qemu;
pub mod watching;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use ringlet_test_driver::daemon::Daemon;

use crate::support::*;

const SH: Script = Script::new(include_str!("mod.sh"));

crate::scenarios! {
    pjdfstest_passes_what_it_passes_on_the_host {
        kernels: [Ringlet], rings: [Packed], host: Emulated,
        quick: [], rest: Exotic, long: Long, seconds: 40,
    }
    real_work_is_done_with_and_without_root {
        kernels: [Ringlet], rings: [Packed], host: Emulated, quick: [], rest: Exotic, seconds: 60,
    }
    a_share_acts_as_a_local_file_system {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Emulated, seconds: 20,
    }
    random_operations_agree_with_a_model {
        kernels: [Ringlet], rings: [Packed], host: Any,
        quick: [], rest: Exotic,
    }
}

/// The options of the shares that pjdfstest runs on. Its short form takes only the first.
const MODES: [&str; 10] = [
    "cache=shared",
    "cache=none",
    "cache=auto",
    "cache=always",
    "cache=always,writeback",
    "cache=none,dax",
    "cache=shared,dax",
    "cache=always,dax",
    "cache=auto,dax,owners=real",
    "cache=auto,writeback,dax",
];

/// Makes a directory for each mode, and returns the flags that share it as `/s/MODE`.
fn share_each(modes: &[&str]) -> String {
    for mode in modes {
        fs::create_dir(mode).unwrap();
    }
    modes.iter().map(|mode| format!(" --share {mode}:/s/{mode}:{mode}")).collect()
}

/// The flag that shares this program, and the command that runs one of its [`programs`].
fn own_program() -> (String, String) {
    let (directory, program) = this_program();
    let flag = format!("--share {}:/mnt:ro,cache=always", directory.display());
    (flag, format!("{} {}", program.display(), programs::FLAG))
}

fn pjdfstest_passes_what_it_passes_on_the_host(guest: &Guest) {
    const SETTINGS: &str = r#"
        features = { posix_fallocate = {}, rename_ctime = {}, utime_now = {}, utimensat = {} }
        settings = { naptime = 0.02, allow_remount = false, expected_failures = [] }
        dummy_auth = { entries = [["nobody", "nogroup"], ["daemon", "daemon"]] }"#;
    host("chmod 755 . ..; mkdir tools local");
    fs::copy(Path::new(PEERS).join("pjdfstest"), "tools/pjdfstest").unwrap();
    fs::write("tools/settings", SETTINGS).unwrap();
    let passed = |report: &str| -> BTreeSet<String> {
        report.lines().filter_map(|line| Some(line.strip_suffix(" ok")?.trim().into())).collect()
    };
    let expected = passed(&host(&SH.call("run_pjdfstest tools $PWD/local")));
    assert!(expected.len() > 300, "only {} passed on the host", expected.len());

    let modes = if guest.long { &MODES[..] } else { &MODES[..1] };
    let mut failures = String::new();
    for mode in modes {
        let flags = format!("--share tools:/tools:ro,cache=always {}", share_each(&[mode]));
        let report = guest.shell(&flags, &SH.call(&format!("pjdfstest_in_guest {mode}"))).ok();
        if !passed(&report).is_superset(&expected) {
            let errors: Vec<_> = report.lines().filter(|line| !line.ends_with(" ok")).collect();
            failures += &format!("{mode}:\n{}\n", errors.join("\n"));
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

fn real_work_is_done_with_and_without_root(guest: &Guest) {
    host(&SH.call("make_repository"));
    let mut daemon = Command::new("setpriv");
    daemon.args(["--reuid=1000", "--regid=1000", "--clear-groups"]).arg(in_memory(FS_DAEMON));
    let flags = "--socket-path run/socket --shared-dir run/shared --sandbox none --xattr --dax
        --uid-map 0:1000:1 --gid-map 0:1000:1";
    daemon.args(flags.split_whitespace());
    let _daemon = Daemon::start(daemon, "run/socket");
    let builder = guest.builder().share(ringlet::Share::new("origin", "/origin"));
    let builder = builder.share(ringlet::Share::new("as-root", "/as-root"));
    let vm = builder.share(ringlet::Share::vhost_user("run/socket", "user")).start().unwrap();
    sh(&vm, "mkdir /user; mount -t virtiofs -o dax user /user");
    for directory in ["/as-root", "/user"] {
        let output = sh(&vm, &SH.call(&format!("clone_build_and_insert {directory}")));
        Values::parse(&output).assert(&[
            ("program", "built"),
            ("journal", "wal"),
            ("integrity", "ok"),
            ("sum", "675"),
        ]);
    }
    vm.shutdown().unwrap();
    assert_eq!(host("find run/shared ! -uid 1000"), "");
    assert_eq!(host("sqlite3 run/shared/clone/db 'select count(*) from t'"), "50\n");
}

fn a_share_acts_as_a_local_file_system(guest: &Guest) {
    let modes = ["cache=none", "cache=always,writeback", "cache=shared,dax"];
    let (program_flag, program) = own_program();
    host(&SH.call("make_submount_and_foreign_files"));
    let maps = "uidmap=0:500:1+1:1001:9,gidmap=0:2000:1";
    let flags = format!(
        "{} {program_flag} --share outer:/outer --share mapped:/mapped:{maps}",
        share_each(&modes)
    );
    // One boot runs all checks, with an empty line after the values of each.
    let mut script = String::new();
    for mode in modes {
        script += &format!("cd /s/{mode}; {program} semantics; check_permissions; echo\n");
    }
    script += "check_submount; echo; check_id_maps";
    let output = guest.shell(&flags, &SH.call(&script)).ok();
    let mut sections = output.split("\n\n").map(Values::parse);
    for _ in modes {
        sections.next().unwrap().assert(&[
            ("outsider_creates", "no"),
            ("inherited_group", "5 7 2750"),
            ("written_by_acl", "granted"),
            ("inherited_acl", "user::rw-\nuser:6:r--\ngroup::r-x\nmask::r--\nother::rw-"),
            ("long_xattr", "999"),
            ("mode_after_user", "777\n777\n777\n777"),
            ("mode_after_root", "4777"),
        ]);
    }
    sections.next().unwrap().assert(&[("entries", "file"), ("devices", "2"), ("blocks", "256")]);
    sections.next().unwrap().assert(&[
        ("known_owner", "1:0"),
        ("unknown_owner", "65534:65534"),
        ("new_owner", "0:0"),
        ("acl", "user:1:r--"),
        ("reads_public", "yes"),
        ("reads_private", "no"),
        ("writes", "no"),
        ("changes_mode", "no"),
        ("removes", "no"),
        ("moves", "no"),
        ("creates", "no"),
    ]);
    host("umount outer/inner");
    Values::parse(&host(&SH.call("check_id_maps_on_host")))
        .assert(&[("owner", "500:2000"), ("acl", "user:1001:r--")]);
}

fn random_operations_agree_with_a_model(guest: &Guest) {
    let modes = ["cache=none", "cache=auto", "cache=always,writeback", "cache=shared", "dax=16M"];
    let flags = share_each(&modes);
    let (flag, program) = own_program();
    let script = format!("for mode in {}; do cd /s/$mode; {program} model; done", modes.join(" "));
    guest.shell(&format!("{flags} {flag}"), &script).ok();
    let expected = model::expected();
    for mode in modes {
        expected.check(&fs::File::open(Path::new(mode).join("file")).unwrap());
    }
}
