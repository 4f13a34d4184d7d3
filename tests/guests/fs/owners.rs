//! What the guest and the host each see of owners and privileges, for root and for another user.

use std::process::Command;

use crate::support::*;

const SH: Script = Script::new(include_str!("owners.sh"));

crate::scenarios! {
    the_guest_keeps_what_it_sets_and_the_host_gets_nothing_live {
        kernels: [Ringlet], rings: [Packed], host: Private, seconds: 35,
    }
}

/// The values that `describe_tree` reports.
const TREE_VALUES: [&str; 5] = ["files", "device_number", "devices", "xattrs", "secret"];
const UNPACKED: [(&str, &str); 2] = [("git_status", "A  tracked"), ("new_owners", "5:6\n5:6")];

fn the_guest_keeps_what_it_sets_and_the_host_gets_nothing_live(guest: &Guest) {
    host(&SH.call("make_tree_and_work"));
    let original = Values::parse(&host(&SH.call("describe_tree tree")));
    let tree = TREE_VALUES.map(|name| (name, &original[name]));
    let program = in_memory(guest.program.to_str().unwrap());
    let kernel = in_memory(guest.kernel.to_str().unwrap());
    host("chmod 666 /dev/kvm; cp -a work mine; chown -R 1000:1000 mine; cp -a work real");
    let run = |uid: u32, share: &str, function: &str| {
        let mut command: Command = piped("setpriv");
        command.args([&format!("--reuid={uid}"), &format!("--regid={uid}"), "--clear-groups"]);
        command.arg(&program).args(["run", "-w", "/src", "--kernel"]).arg(&kernel);
        command.args(share.split(' ')).args(["--", "sh", "-ec", &SH.call(function)]).values()
    };
    let privileged = |directory| host(&SH.call(&format!("find_privileged {directory}")));

    let as_user = run(1000, "--share mine:/src", "unpack_and_copy");
    as_user.assert(&UNPACKED);
    as_user.assert(&tree);
    assert_eq!(privileged("mine"), "");
    assert_eq!(host("find mine ! -uid 1000 -o ! -gid 1000"), "");
    host("install -d -o 1000 -g 1000 kept");
    run(1000, "--user 1000:1000 -v ./kept:/src", "touch new; capture owners stat -c %u:%g . new")
        .assert(&[("owners", "1000:1000\n1000:1000")]);
    // A later VM sees the same owners and privileges.
    run(1000, "--share mine:/src", "describe_and_remove").assert(&tree);

    host("cp -a tree/setuid tree/capable work");
    let shares = "--share work:/src --share real:/real:owners=real";
    let as_root = run(0, shares, "unpack_and_change_programs");
    as_root.assert(&UNPACKED);
    as_root.assert(&tree);
    as_root.assert(&[("changed_mode", "6755")]);
    assert_eq!(privileged("work"), "");
    assert_eq!(host("stat -c %u:%g work/y/link"), "33:44\n");
    assert_eq!(privileged("real"), privileged("tree"));
}
