# shellcheck shell=sh
# The init of a guest that boots a BusyBox initramfs, and functions for its script.

init() {
    busybox mount -t proc proc /proc
    mount -t sysfs sys /sys
    mount -t devtmpfs dev /dev
    for module; do insmod "$module"; done
    # Without that driver, the kernel had no console to give to init.
    case $* in *virtio_mmio*) exec <> /dev/console >&0 2>&0 ;; esac
    stty -opost -echo
    sh -e /script || echo the script failed
    poweroff -f
}

# Mounts the share with the tag `host`, which must be the host's root.
mount_host() {
    mount -t virtiofs host /host
    mount -t tmpfs none /host/tmp
    for directory in dev proc sys; do mount -o bind "/$directory" "/host/$directory"; done
}

# hosts PROGRAM ARGS...: runs one of the host's programs, after mount_host.
hosts() {
    chroot /host /usr/bin/env PATH=/usr/bin "$@"
}

# Says `ready`, and then runs each line that `Session::run` sends.
obey() {
    set +e
    echo ready
    while read -r line; do
        (set -e; eval "$line") < /dev/null
        echo "status $?"
    done
}

# Brings up the NIC on the tap of `network::make_tap`.
join_tap() {
    ip address add 10.9.0.2/24 dev eth0
    ip link set eth0 up
}

# dd without its statistics.
quiet_dd() {
    dd "$@" 2> /dev/null
}
