# shellcheck shell=sh

# run_pjdfstest TOOLS DIRECTORY: prints a line for each case, whether or not all pass.
run_pjdfstest() {
    "$1/pjdfstest" -c "$1/settings" -s /dev -p "$2" 2>&1 || true
}

# pjdfstest_in_guest MODE
pjdfstest_in_guest() {
    echo daemon:x:1:1::/: >> /etc/passwd
    echo daemon:x:1: >> /etc/group
    # With writeback the guest's clock stamps files, and that clock loses time in an emulated boot.
    case $1 in *writeback*) date -s '2 seconds' ;; esac
    run_pjdfstest /tools "/s/$1"
}

make_repository() {
    chmod 755 . ..
    mkdir origin as-root run run/shared
    chown -R 1000:1000 run
    cd origin || return
    printf 'hello: hello.o\n' > Makefile
    printf 'int puts(const char *);\nint main(void) { return puts("built") < 0; }\n' > hello.c
    git init -q -b main
    git add .
    git -c user.name=a -c user.email=a@localhost commit -qm first
}

insert_rows() {
    seq -f 'insert into t values(%g);' "$1" | sqlite3 -cmd '.timeout 600000' db
}

# clone_build_and_insert DIRECTORY
clone_build_and_insert() {
    git clone -q --no-local /origin "$1/clone"
    cd "$1/clone" || return
    git fsck --strict --no-progress
    make -s
    capture program ./hello
    capture journal sqlite3 db 'pragma journal_mode=wal; create table t(n)'
    insert_rows 20 &
    insert_rows 30
    wait $!
    capture integrity sqlite3 db 'pragma integrity_check'
    capture sum sqlite3 db 'select sum(n) from t'
}

# as_user GROUP SCRIPT: runs a script as user 5, with a supplementary group.
as_user() {
    setpriv --reuid=5 --regid=5 --groups="$1" sh -ec "$2"
}

# Supplementary groups, ACLs, extended attributes, and the clearing of setuid bits.
check_permissions() {
    mkdir team
    chown 0:7 team
    chmod 2770 team
    succeeds outsider_creates as_user 6 'touch team/a'
    as_user 7 'umask 027; mkdir team/b'
    capture inherited_group stat -c '%u %g %a' team/b

    mkdir acl
    setfacl -m u:5:rwx,d:u:6:r,d:o::rw acl
    as_user 5 'umask 077; echo granted > acl/file'
    capture written_by_acl cat acl/file
    capture inherited_acl getfacl -cnE acl/file
    setfattr -n user.a -v "$(printf %0999d 0)" acl/file
    report long_xattr "$(getfattr --only-values -n user.a acl/file | wc -c)"

    for change in 'echo x >> s' 'truncate -s 1 s' 'fallocate -l 9 s' 'echo y 1<> s'; do
        echo old > s
        chmod 6777 s
        as_user 5 "$change"
        capture mode_after_user stat -c %a s
    done
    chmod 4777 s
    echo root >> s
    capture mode_after_root stat -c %a s
}

make_submount_and_foreign_files() {
    mkdir -p outer/inner mapped
    mount -t tmpfs -o size=1M none outer/inner
    touch outer/inner/file mapped/known mapped/unknown
    chown 1001:2000 mapped/known
    chown 3:3 mapped/unknown
    chmod 777 mapped
    mkdir -m 755 mapped/theirs
    touch mapped/theirs/public mapped/theirs/private
    chmod 600 mapped/theirs/private
}

check_submount() {
    cd /outer || return
    capture entries ls inner
    report devices "$(stat -c %d . inner | uniq | wc -l)"
    capture blocks stat -f -c %b inner
    sync -f inner/file
}

check_id_maps() {
    cd /mapped || return
    touch new
    setfacl -m u:1:r new
    for name in known unknown new; do
        capture "${name}_owner" stat -c %u:%g "$name"
    done
    report acl "$(getfacl -n new | grep :1:)"
    succeeds reads_public cat theirs/public
    succeeds reads_private cat theirs/private
    succeeds writes sh -c 'echo >> unknown'
    succeeds changes_mode chmod 666 unknown
    succeeds removes rm theirs/public
    succeeds moves mv theirs/private .
    succeeds creates mkdir theirs/new
}

check_id_maps_on_host() {
    capture owner stat -c %u:%g mapped/new
    report acl "$(getfacl -n mapped/new | grep '^user:1')"
}
