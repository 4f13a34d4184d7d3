# shellcheck shell=sh

# On the host: appends socat and its libraries to the initramfs.
add_socat() {
    mkdir -p more
    { echo /usr/bin/socat; ldd /usr/bin/socat | grep -o '/[^ ]*'; } | xargs cp --parents -t more
    (cd more && find . | busybox cpio -o -H newc >> ../initramfs 2> /dev/null)
}

# echo_on ADDRESS BLOCK_SIZE
echo_on() {
    /usr/bin/socat -b "$2" "$1" 'EXEC:/bin/busybox cat' 2> /dev/null || true
}

# Echoes over TCP and vsock until a line of input comes, and then prints any ring errors.
echo_on_both() {
    join_tap
    drivers=/sys/bus/virtio/drivers
    capture net_is_packed cut -c 35 $drivers/virtio_net/virtio*/features
    capture vsock_is_packed cut -c 35 $drivers/vmw_vsock*/virtio*/features
    echo connecting
    echo_on TCP:10.9.0.1:7000,nodelay 20000 &
    while true; do echo_on VSOCK-CONNECT:2:7000 1000; done &
    read -r _
    dmesg | grep 'virtio.*\(not a head\|out of range\)' || true
}
