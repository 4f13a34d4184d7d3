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

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use ringlet_test_driver::daemon::Daemon;

use crate::support::*;

crate::scenarios! {
    pjdfstest_passes_what_it_passes_on_the_host {
        kernels: [Ringlet], rings: [Packed], host: Private, long: Long,
    }
    real_work_is_done_with_and_without_root { kernels: [Ringlet], rings: [Packed], host: Private }
    a_share_acts_as_a_local_file_system {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Private,
    }
    random_operations_agree_with_a_model { kernels: [Ringlet], rings: [Packed], host: Any }
}

/// The options of shares, and whether every run of the tests tries them.
const MODES: [(&str, bool); 10] = [
    ("cache=none", false),
    ("cache=auto", false),
    ("cache=always", false),
    ("cache=shared", true),
    ("cache=always,writeback", false),
    ("cache=none,dax", false),
    ("cache=shared,dax", false),
    ("cache=always,dax", false),
    ("cache=auto,dax,owners=real", true),
    ("cache=auto,writeback,dax", false),
];

/// Makes a directory for each mode, and returns the flags that share it as `/s/MODE`.
fn share_each(modes: &[&str]) -> String {
    modes.iter().for_each(|mode| fs::create_dir(mode).unwrap());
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
    let run = |tools: &str, other: &str, path: &str| {
        format!("{tools}/pjdfstest -c {tools}/settings -s {other} -p {path} 2>&1 || true")
    };
    let passed = |report: &str| -> BTreeSet<String> {
        report.lines().filter_map(|line| Some(line.strip_suffix(" ok")?.trim().into())).collect()
    };
    let expected = passed(&host(&run("tools", "/dev", "$PWD/local")));
    assert!(expected.len() > 300, "only {} passed on the host", expected.len());

    let wants_all = guest.long;
    let modes = MODES.iter().filter(|(_, always)| *always || wants_all).map(|it| it.0);
    let failures = modes.filter_map(|mode| {
        // With writeback the guest's clock stamps files, and it loses time in an emulated boot.
        let catch_up = if mode.contains("writeback") { "date -s '2 seconds';" } else { "" };
        let script = format!(
            "echo daemon:x:1:1::/: >> /etc/passwd; echo daemon:x:1: >> /etc/group; {catch_up} {}",
            run("/tools", "/dev", &format!("/s/{mode}"))
        );
        let flags = format!("--share tools:/tools:ro,cache=always {}", share_each(&[mode]));
        let report = guest.shell(&flags, &script).ok();
        let complaints = report.lines().filter(|line| !line.ends_with(" ok")).collect::<Vec<_>>();
        (!passed(&report).is_superset(&expected))
            .then(|| format!("{mode}:\n{}\n", complaints.join("\n")))
    });
    let failures: String = failures.collect();
    assert!(failures.is_empty(), "{failures}");
}

const REAL_WORK: &str = "git clone -q --no-local /origin clone; cd clone; git fsck --strict --no-progress
    make -s; ./hello
    sqlite3 db 'pragma journal_mode=wal; create table t(n)'
    add() { for n in $(seq $1); do echo \"insert into t values($n);\"; done | sqlite3 -cmd '.timeout 600000' db; }
    add 20 & add 30; wait $!; sqlite3 db 'pragma integrity_check; select sum(n) from t'";

fn real_work_is_done_with_and_without_root(guest: &Guest) {
    host(
        r#"chmod 755 . ..; mkdir origin as-root run run/shared; chown -R 1000:1000 run; cd origin
        printf 'hello: hello.o\n' > Makefile
        printf 'int puts(const char *);\nint main(void) { return puts("built") < 0; }\n' > hello.c
        git init -q -b main; git add .; git -c user.name=a -c user.email=a@localhost commit -qm first"#,
    );
    let mut daemon = Command::new("setpriv");
    daemon.args(["--reuid=1000", "--regid=1000", "--clear-groups"]).arg(in_memory(FS_DAEMON));
    let flags = "--socket-path run/socket --shared-dir run/shared --sandbox none --xattr --dax
        --uid-map 0:1000:1 --gid-map 0:1000:1";
    daemon.args(flags.split_whitespace());
    let _daemon = Daemon::start(daemon, "run/socket");
    let builder = guest.builder().share(ringlet::Share::new("origin", "/origin"));
    let builder = builder.share(ringlet::Share::new("as-root", "/as-root"));
    let vm = builder.share(ringlet::Share::vhost_user("run/socket", "user")).start().unwrap();
    for start in ["cd /as-root", "mkdir /user; mount -t virtiofs -o dax user /user; cd /user"] {
        assert_eq!(sh(&vm, &format!("{start}; {REAL_WORK}")), "built\nwal\nok\n675\n");
    }
    vm.shutdown().unwrap();
    let check = "find run/shared ! -uid 1000; sqlite3 run/shared/clone/db 'select count(*) from t'";
    assert_eq!(host(check), "50\n");
}

/// Supplementary groups, ACLs, extended attributes, and the clearing of setuid bits.
const PERMISSIONS: &str = r#"as() { setpriv --reuid=5 --regid=5 --groups=$1 sh -ec "$2" 2> /dev/null || echo refused; }
    mkdir team; chown 0:7 team; chmod 2770 team; as 6 'touch team/a'; as 7 'umask 027; mkdir team/b'
    stat -c '%u %g %a' team/b
    mkdir acl; setfacl -m u:5:rwx,d:u:6:r,d:o::rw acl; as 5 'umask 077; echo granted > acl/file'
    echo $(cat acl/file; getfacl -cnE acl/file)
    setfattr -n user.a -v "$(printf %0999d 0)" acl/file; getfattr --only-values -n user.a acl/file | wc -c
    for change in 'echo x >> s' 'truncate -s 1 s' 'fallocate -l 9 s' 'echo y 1<> s'; do
        echo old > s; chmod 6777 s; as 5 "$change"; stat -c %a s
    done | uniq; chmod 4777 s; echo root >> s; stat -c %a s"#;

fn a_share_acts_as_a_local_file_system(guest: &Guest) {
    let modes = ["cache=none", "cache=always,writeback", "cache=shared,dax"];
    let (flags, (flag, program)) = (share_each(&modes), own_program());
    host(
        "mkdir -p outer/inner mapped; mount -t tmpfs -o size=1M none outer/inner; touch outer/inner/file
        touch mapped/known mapped/unknown; chown 1001:2000 mapped/known; chown 3:3 mapped/unknown; chmod 777 mapped
        cd mapped; mkdir -m 755 theirs; touch theirs/public theirs/private; chmod 600 theirs/private",
    );
    let script = format!(
        "for it in {}; do cd /s/$it; {program} semantics; {PERMISSIONS}; done
        cd /outer; ls inner; stat -c %d . inner | uniq | wc -l; stat -f -c %b inner; sync -f inner/file
        cd /mapped; touch new; setfacl -m u:1:r new; stat -c %u:%g known unknown new; getfacl -n new | grep :1:
        for it in 'cat theirs/public' 'cat theirs/private' 'echo >> unknown' 'chmod 666 unknown' 'rm theirs/public' \
            'mv theirs/private .' 'mkdir theirs/new'; do sh -c \"$it\" 2> /dev/null && printf y || printf n; done",
        modes.join(" ")
    );
    let maps = "uidmap=0:500:1+1:1001:9,gidmap=0:2000:1";
    let flags = format!("{flags} {flag} --share outer:/outer --share mapped:/mapped:{maps}");
    let each = "refused\n5 7 2750\ngranted user::rw- user:6:r-- group::r-x mask::r-- other::rw-\n999\n777\n4777\n";
    let rest = "file\n2\n256\n1:0\n65534:65534\n0:0\nuser:1:r--\nynnnnnn";
    assert_eq!(guest.shell(&flags, &script).ok(), each.repeat(modes.len()) + rest);
    let on_host =
        "umount outer/inner; cd mapped; stat -c %u:%g new; getfacl -n new | grep '^user:1'";
    assert_eq!(host(on_host), "500:2000\nuser:1001:r--\n");
}

fn random_operations_agree_with_a_model(guest: &Guest) {
    let modes = ["cache=none", "cache=auto", "cache=always,writeback", "cache=shared", "dax=16M"];
    let (flags, (flag, program)) = (share_each(&modes), own_program());
    let script = format!("for it in {}; do cd /s/$it; {program} model; done", modes.join(" "));
    guest.shell(&format!("{flags} {flag}"), &script).ok();
    let expected = model::outcome();
    for mode in modes {
        expected.check(&fs::File::open(Path::new(mode).join("file")).unwrap());
    }
}
