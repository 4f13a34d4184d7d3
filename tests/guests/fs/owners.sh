# shellcheck shell=sh

# Makes `tree`, with owners and privileges of each kind, and `work`, with its tarball and a repository.
make_tree_and_work() {
    umask 022
    chmod 755 . ..
    mkdir -p work tree/closed
    cd tree || return
    echo secret > closed/file
    cp /bin/true setuid
    cp /bin/true capable
    ln -s setuid link
    mknod null c 1 3
    mkfifo pipe
    chown -hR 33:44 .
    chmod 6755 setuid
    chmod 0 closed/file
    chmod 555 closed
    setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 capable
    setfattr -n user.overlay.opaque -v y closed
    tar --xattrs --xattrs-include='*' -cf ../work/tree.tar .
    cd ../work || return
    git init -q
    echo 1 > tracked
    git add tracked
}

describe_tree() (
    cd "$1" || return
    report files "$(find . -printf '%p %M %U %G %y\n' | sort)"
    capture device_number stat -c %t:%T null
    capture devices find . -type c
    report xattrs "$(getfattr -hRd -m 'security.cap|user' . | sort)"
    capture secret cat closed/file
)

extract_into() {
    tar --xattrs --xattrs-include='*' -C "$1" -xf tree.tar
}

# Ends with a copy of the tree in `y`, some of whose files have been to another directory and back.
unpack_and_copy() {
    capture git_status git status --short tracked
    mkdir x
    extract_into x
    cp -a x y
    mkdir -m 777 open
    setpriv --reuid=5 --regid=6 --clear-groups sh -ec 'echo a > open/file; ln -s a open/link'
    capture new_owners stat -c %u:%g open/file open/link
    mv y/link y/null open
    mv open/link open/null y
    describe_tree y
}

# The guest's root may change and remove files that have no permissions.
describe_and_remove() {
    describe_tree y
    echo more >> y/closed/file
    rm -r x y
}

unpack_and_change_programs() {
    unpack_and_copy
    extract_into /real
    echo >> setuid
    echo >> capable
    capture changed_mode stat -c %a setuid
}

# Prints each file that has a privilege on the host.
find_privileged() {
    cd "$1" || return
    {
        find . -type f -perm /6000 -o -type c
        getfattr -hR -m '^security.capability|^user.overlay' .
    } | sort
}
