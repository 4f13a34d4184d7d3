# shellcheck shell=sh

make_root() {
    mkdir -p root/bin root/etc root/tmp
    chmod 1777 root/tmp
    cp /bin/busybox root/bin
    ln -s busybox root/bin/sh
    echo 'user:x:1000:1000::/home/user:/bin/sh' > root/etc/passwd
}
