//! A root directory that the host changes under a running guest, and between warm starts.

use ringlet::Root;
use ringlet_test_driver::daemon::eventually;

use super::programs::Puppet;
use crate::support::*;

crate::scenarios! {
    a_root_that_changes_is_never_torn_and_soon_current {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any,
    }
    a_warm_start_sees_what_a_cold_one_does { kernels: [Ringlet], rings: [Packed], host: Any }
}

const MAKE_ROOT: &str = "mkdir -p root/bin root/opt/app/data root/others; cp /bin/busybox root/bin
    for it in sh cat ls stat grep; do ln -s busybox root/bin/$it; done; cd root; touch $(seq -f others/%g 80)";

fn a_root_that_changes_is_never_torn_and_soon_current(guest: &Guest) {
    host(&format!(
        "{MAKE_ROOT}; cd opt; for it in replaced rewritten open deleted kind app/file; do echo old > $it; done
        ln -s replaced link"
    ));
    let vm = guest.builder().root(Root::Directory("root".into())).start().unwrap();
    let shell = &mut Puppet::shell(&vm);
    let read_all =
        "echo $(cat replaced rewritten deleted kind app/file link added /others/* 2> /dev/null)";
    assert_eq!(shell.ask(&format!("cd /opt; exec 3< open; {read_all}")), "old old old old old old");
    host(
        "cd root/opt; for it in replaced open; do echo new-and-longer > new; mv new $it; done
        echo rewritten > rewritten; rm deleted kind; mkdir kind; echo inside > kind/file; echo added > added
        ln -sfn rewritten link; mv app old-app; mkdir app; echo upgraded > app/file",
    );
    assert_eq!(
        shell.ask("echo $(cat replaced rewritten; cat <&3)"),
        "new-and-longer rewritten old"
    );
    assert!(shell.ask("cat deleted").contains("No such file"));
    shell.ask("exec 3<&-; echo");
    eventually("all of the changes show", || {
        let seen = shell.ask(
            "echo $(cat open kind/file app/file link added 2>&1; test -e deleted || echo gone)",
        );
        assert!(!seen.contains("Stale"), "{seen}");
        seen == "new-and-longer inside upgraded rewritten added gone"
    });
}

fn a_warm_start_sees_what_a_cold_one_does(guest: &Guest) {
    host(&format!("({MAKE_ROOT}); mkdir -p outer/a/b inner; echo shared > inner/file"));
    let run = || {
        let flags = "--warm --balloon off --root root --share inner:/opt/app/data --share outer:/s --share inner:/s/a/b";
        let script = "echo $(cat /opt/app/data/file /s/a/b/file; ls /opt/app)";
        let output = guest.shell(flags, script).env("RINGLET_CACHE_DIR", "cache").ok();
        (host("stat -c %y cache/warm/*/vm.snapshot"), output.trim().to_owned())
    };
    let first = run();
    assert_eq!(first.1, "shared shared data");
    assert_eq!(run(), first, "the second start is warm");
    host("cd root/opt; rm -r app; mkdir app; touch app/new");
    assert_eq!(run().1, "shared shared data new");
    host("cd outer; mv a old; mkdir -p a/b");
    assert_eq!(run().1, "shared shared data new");
}
