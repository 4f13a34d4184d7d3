//! What the guest and the host each see of owners and privileges, for root and for another user.

use std::process::Command;

use crate::support::*;

crate::scenarios! {
    the_guest_keeps_what_it_sets_and_the_host_gets_nothing_live {
        kernels: [Ringlet], rings: [Packed], host: Private,
    }
}

/// Makes `work`, which has a repository and a tarball with owners and privileges of each kind.
const PREPARE: &str = "umask 022; chmod 755 . ..; mkdir -p work tree/closed; cd tree
    echo secret > closed/file; cp /bin/true setuid; cp /bin/true capable; ln -s setuid link
    mknod null c 1 3; mkfifo pipe; chown -hR 33:44 .; chmod 6755 setuid; chmod 0 closed/file; chmod 555 closed
    setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 capable
    setfattr -n user.overlay.opaque -v y closed; tar --xattrs --xattrs-include='*' -cf ../work/tree.tar .
    cd ../work; git init -q; echo 1 > tracked; git add tracked";

pub const DESCRIBE: &str =
    "find . -printf '%p %M %U %G %y\\n' | sort; stat -c %t:%T null; find -type c
    getfattr -hRd -m 'security.cap|user' . | sort; cat closed/file";

fn unpack() -> String {
    format!(
        "git status --short tracked; mkdir x; tar --xattrs --xattrs-include='*' -C x -xf tree.tar; cp -a x y
        mkdir -m 777 open; setpriv --reuid=5 --regid=6 --clear-groups sh -ec 'echo a > open/file; ln -s a open/link'
        stat -c %u:%g open/*; mv y/link y/null open; mv open/link open/null y; cd y; {DESCRIBE}"
    )
}

/// Prints each file that has a privilege on the host.
const FIND_LIVE: &str = "find . -type f -perm /6000 -o -type c
    getfattr -hR -m '^security.capability|^user.overlay' .";

fn the_guest_keeps_what_it_sets_and_the_host_gets_nothing_live(guest: &Guest) {
    host(PREPARE);
    let tree = host(&format!("cd tree; {DESCRIBE}"));
    let expected = format!("A  tracked\n5:6\n5:6\n{tree}");
    let (program, kernel) = (guest.program.to_str().unwrap(), guest.kernel.to_str().unwrap());
    let (program, kernel) = (in_memory(program), in_memory(kernel));
    host("chmod 666 /dev/kvm; cp -a work mine; chown -R 1000:1000 mine; cp -a work real");
    let run = |uid: u32, share: &str, script: &str| {
        let mut command: Command = piped("setpriv");
        command.args([&format!("--reuid={uid}"), &format!("--regid={uid}"), "--clear-groups"]);
        command.arg(&program).args(["run", "-w", "/src", "--kernel"]).arg(&kernel);
        command.args(share.split(' ')).args(["--", "sh", "-ec", script]).ok()
    };

    assert_eq!(run(1000, "--share mine:/src", &unpack()), expected);
    assert_eq!(host(&format!("cd mine; {FIND_LIVE}; find . ! -uid 1000 -o ! -gid 1000")), "");
    // Another VM finds it all again, and its root may remove what has no permissions.
    let again = format!("cd y; {DESCRIBE}; echo more >> closed/file; cd ..; rm -r x y");
    assert_eq!(run(1000, "--share mine:/src", &again), tree);

    host("cp -a tree/setuid tree/capable work");
    let script = format!(
        "({}); (cd /real; tar --xattrs --xattrs-include='*' -xf tree.tar)
        echo >> setuid; echo >> capable; stat -c %a setuid",
        unpack()
    );
    let shares = "--share work:/src --share real:/real:owners=real";
    assert_eq!(run(0, shares, &script), format!("{expected}6755\n"));
    assert_eq!(host(&format!("cd work; {FIND_LIVE}; stat -c %u:%g y/link")), "33:44\n");
    let live = |directory| host(&format!("cd {directory}; ({FIND_LIVE}) | sort"));
    assert_eq!(live("real"), live("tree"));
}
