# shellcheck shell=sh

make_root() {
    mkdir -p root/bin root/etc root/tmp
    chmod 1777 root/tmp
    cp /bin/busybox root/bin
    ln -s busybox root/bin/sh
    echo 'user:x:1000:1000::/home/user:/bin/sh' > root/etc/passwd
}

# enable_modules DIRECTORY
enable_modules() {
    printf '#!/bin/sh\nexec /sbin/modprobe -d /run/modules "$@"\n' > modprobe
    chmod +x modprobe
    echo "$PWD/modprobe" > /proc/sys/kernel/modprobe
    mount -t tmpfs none /run
    mkdir /run/modules
    mount --bind -o ro "$1" /run/modules
}
