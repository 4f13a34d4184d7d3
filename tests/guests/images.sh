# shellcheck shell=sh

pack() {
    tar --posix --xattrs --xattrs-include='*' --numeric-owner --sort=name -C "$1" -cf "$1.tar" .
}

add_busybox() {
    mkdir -p "$1/bin"
    cp /bin/busybox "$1/bin"
    ln -s busybox "$1/bin/sh"
}

# Three layers with each kind of file, attribute and change.
make_layers() {
    add_busybox 1
    mkdir -p 1/data/many 1/data/opaque/below 1/data/gone/below 1/data/merged 1/data/to-file 2/data 3/data/implied
    (
        cd 1/data || exit
        for number in $(seq 100); do echo "$number" > "many/a rather long name, which is the $number"; done
        for name in opaque/old gone/below/old merged/old replaced to-directory removed '!first' linked; do
            echo "old $name" > "$name"
        done
        seq 5000 > large
        head -c 4096 large > one-block
        : > empty
        echo bytes > "$(printf 'odd\n\377 name')"
        ln linked merged/link
        ln -s /nowhere dangling
        ln -s "$(printf 'long/%.0s' $(seq 810))" long-link
        ln -s merged link-to-directory
        mknod char c 300 70000
        mknod block b 8 1
        mkfifo fifo
        install -o 3000000 -g 70000 -m 6750 large setuid
        chown -h 5:6 dangling
        touch -d @1234567890.123456789 empty
        # This capability set has a newline in it.
        setfattr -n security.capability -v 0x010000020a000000000000000000000000000000 large
        setfattr -n user.binary -v 0x000a00 one-block
        setfattr -n user.large -v "$(seq -s ' ' 1200)" merged/old
        setfattr -n trusted.note -v kept fifo
        setfattr -n user.lower -v 1 merged
        setfacl -m u:7:r-x replaced one-block
        mkdir with-default-acl
        setfacl -d -m g:9:rwx with-default-acl
    )
    (
        cd 2/data || exit
        mkdir opaque merged to-directory link-to-directory
        touch .wh.gone .wh.removed opaque/.wh..wh..opq
        for name in opaque/new merged/new replaced to-file to-directory/new link-to-directory/new; do
            echo "new $name" > "$name"
        done
        chown 11:12 merged
        chmod 1730 merged
        setfattr -n user.upper -v 2 merged
    )
    echo deep > 3/data/implied/file
    pack 1
    pack 2
    # This layer leaves out the file's directory.
    tar -C 3 -cf 3.tar --no-recursion data data/implied/file
}

# describe DIR USR: everything about the files in DIR. USR is the host's /usr, for getfattr.
describe() {
    cd "$1" || return
    # overlayfs makes up the link count and the size of a directory, and podman the time of an implied one.
    {
        busybox find . ! -type d -exec busybox stat -c '%N %f %u:%g %h %s %t:%T %y' {} +
        busybox find . -type d ! -name implied -exec busybox stat -c '%n %f %u:%g %y' {} +
        busybox stat -c '%n %f %u:%g' implied
        busybox find . -type f -exec busybox md5sum {} +
        busybox find . -inum "$(busybox stat -c %i linked)"
        libraries=$2/lib/$(busybox uname -m)-linux-gnu
        loader=$(echo "$libraries"/ld-linux-*.so.?)
        "$loader" --library-path "$libraries" "$2/bin/getfattr" -RPhd -m - -e hex . |
            busybox awk '/^#/ { file = $0; next } /./ { print file, $0 }'
    } | busybox sort | busybox cat -v
}

# Also has podman save the image, in saved.tar.
describe_with_podman() {
    mount -t tmpfs none /var/lib
    mount -t tmpfs none /run
    export TMPDIR="$PWD"
    podman() { command podman --log-level error "$@"; }
    image=$(podman pull -q oci:layout)
    podman save -q -o saved.tar "$image"
    test "$(podman info --format '{{.Store.GraphDriverName}}')" = overlay
    describe "$(podman image mount "$image")/data" /usr
}

make_application() {
    add_busybox app
    ln -s busybox app/bin/whoami
    mkdir app/etc app/opt
    install show app/opt
    printf 'root:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:/bin/sh\n' > app/etc/passwd
    printf 'video:x:44:other,app\nusers:x:100:\napps:x:101:apps\n' > app/etc/group
    pack app
}

show() {
    report arguments "$@"
    capture id busybox id
    report directory "$PWD"
    # BusyBox's shell has a HOSTNAME of its own, which it doesn't export.
    report variables "$A $B $C $HOME$(busybox env | busybox sed -n 's/^HOSTNAME=/ /p')"
    succeeds is_mapped test -b /dev/pmem0
}
