# shellcheck shell=sh
# Guests that an earlier release saves, and this one restores.

# Writes $1 to every storage device and share.
write_everywhere() {
    for device in vda vdb vdc pmem0; do
        echo "$1" | dd of="/dev/$device" conv=fsync 2> /dev/null
    done
    for share in plain dax daemon; do
        echo "$1" | dd of="/mnt/$share/file" conv=notrunc 2> /dev/null
    done
}

# Reports what each device holds or does, bypassing the guest's page cache.
report_devices() {
    for device in vda vdb vdc pmem0; do
        report "$device" "$(dd if="/dev/$device" bs=4k count=1 iflag=direct 2> /dev/null | head -n 1)"
    done
    echo 3 > /proc/sys/vm/drop_caches
    for share in plain dax daemon; do
        capture "$share" cat "/mnt/$share/file"
    done
    succeeds ping ping -c 1 -W 60 10.9.0.1
    report random "$(head -c 16 /dev/hwrng | wc -c)"
    capture cpus nproc
    report vsock "$(echo echoed | /usr/bin/socat -t 60 - VSOCK-CONNECT:2:7000)"
}

# The init of a guest with every kind of device. It waits for a line of input before the second half.
use_devices_across_snapshot() {
    ip address add 10.9.0.2/24 dev eth0
    ip link set eth0 up
    mkdir /mnt/plain /mnt/dax /mnt/daemon
    mount -t virtiofs plain /mnt/plain
    mount -t virtiofs -o dax dax /mnt/dax
    mount -t virtiofs -o dax daemon /mnt/daemon
    echo deleted > /mnt/plain/deleted
    exec 3< /mnt/plain/deleted
    rm /mnt/plain/deleted
    echo booted
    # The host hot-adds this disk.
    await -e /dev/vdc
    await -e /dev/pmem0
    write_everywhere before
    report_devices
    echo end

    read -r _
    report_devices
    capture deleted cat <&3
    write_everywhere after
    report errors "$(dmesg | grep -ciE 'virtio.*(error|not a head|out of range)|I/O error|lockup|detected stall' || true)"
    echo end
    read -r _
}

# On the host: appends socat and its libraries to the initramfs.
add_socat_to_initramfs() {
    mkdir more
    for file in /usr/bin/socat $(ldd /usr/bin/socat | grep -o '/[^ ]*'); do
        cp --parents "$file" more
    done
    (cd more && find . | busybox cpio -o -H newc 2> /dev/null) >> initramfs
}

# In a restored guest with the earlier release's agent.
use_share_and_root() {
    capture shared cat /s/file
    echo guest > /s/reply
    echo private > /tmp/file
    capture root cat /tmp/file
    succeeds reseeded sh -c "dmesg | grep 'machine fork'"
}
