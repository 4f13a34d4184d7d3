//! A root directory that the host changes under a running guest, and between warm starts.

use ringlet::Root;
use ringlet_test_driver::daemon::eventually;

use super::programs::Repl;
use crate::support::*;

const SH: Script = Script::new(include_str!("roots.sh"));

crate::scenarios! {
    a_root_that_changes_is_never_torn_and_soon_current {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any,
    }
    a_warm_start_sees_what_a_cold_one_does { kernels: [Ringlet], rings: [Packed], host: Any }
}

fn a_root_that_changes_is_never_torn_and_soon_current(guest: &Guest) {
    host(&SH.call("make_root; add_old_files"));
    let vm = guest.builder().root(Root::Directory("root".into())).start().unwrap();
    let shell = &mut Repl::shell(&vm, SH);
    let old = ["replaced", "rewritten", "deleted", "kind", "app/file", "link"];
    let values = shell.values(&format!(
        "cd /opt; exec 3< open; read_files {} added; cat /others/*",
        old.join(" ")
    ));
    values.assert(&old.map(|path| (path, "old")));
    assert!(values["added"].contains("No such file"));

    host(&SH.call("upgrade_files"));
    let values = shell.values("read_files replaced rewritten deleted; capture held cat <&3");
    values.assert(&[("replaced", "new-and-longer"), ("rewritten", "rewritten"), ("held", "old")]);
    assert!(values["deleted"].contains("No such file"));
    shell.values("exec 3<&-");
    let new = [
        ("open", "new-and-longer"),
        ("kind/file", "inside"),
        ("app/file", "upgraded"),
        ("link", "rewritten"),
        ("added", "added"),
    ];
    let paths = new.map(|(path, _)| path).join(" ");
    eventually("all of the changes show", || {
        let values = shell.values(&format!("read_files {paths}; succeeds exists test -e deleted"));
        assert!(new.iter().all(|&(path, _)| !values[path].contains("Stale")), "{values:?}");
        new.iter().all(|&(path, contents)| &values[path] == contents) && &values["exists"] == "no"
    });
}

fn a_warm_start_sees_what_a_cold_one_does(guest: &Guest) {
    host(&SH.call("make_root; mkdir -p outer/a/b inner; echo shared > inner/file"));
    // Returns the time at which the warm snapshot was written.
    let run_and_expect = |app_entries| {
        let flags = "--warm --balloon off --root root --share inner:/opt/app/data --share outer:/s --share inner:/s/a/b";
        let mut command = guest.shell(flags, &SH.call("describe_mounts"));
        command.env("RINGLET_CACHE_DIR", "cache").values().assert(&[
            ("/opt/app/data/file", "shared"),
            ("/s/a/b/file", "shared"),
            ("app", app_entries),
        ]);
        host("stat -c %y cache/warm/*/vm.snapshot")
    };
    let saved_at = run_and_expect("data");
    assert_eq!(run_and_expect("data"), saved_at, "the second start is warm");
    host("cd root/opt; rm -r app; mkdir app; touch app/new");
    run_and_expect("data\nnew");
    host("cd outer; mv a old; mkdir -p a/b");
    run_and_expect("data\nnew");
}
