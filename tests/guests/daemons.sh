# shellcheck shell=sh

# Copies a file from the share to the disk and back, and then echoes on a vsock connection.
use_storage_and_vsock() {
    mount_host
    mount -t virtiofs stuff /mnt
    capture serial cat /sys/block/vda/serial
    taskset 1 dd if=/mnt/data of=/dev/vda bs=64k oflag=direct conv=fsync 2> /dev/null
    taskset 2 dd if=/dev/vda of=/mnt/copy bs=256k count=4 iflag=direct 2> /dev/null
    echo stored
    hosts socat VSOCK-CONNECT:2:7000 EXEC:/bin/cat
}

use_all_four() {
    report_virtio_devices
    echo booted
    use_storage_and_vsock
    join_tap
    capture mac cat /sys/class/net/eth0/address
    capture disk_queues ls /sys/block/vda/mq
    capture net_queues ls /sys/class/net/eth0/queues
    echo connecting
    hosts socat -t 600 TCP:10.9.0.1:7000 EXEC:/bin/cat
}

# Shows a command's output only if it fails.
quietly() {
    "$@" > /log || { cat /log; false; }
}

# Keeps the disk busy, and then the network, each until the host makes a file in the share.
apply_load() {
    until [ -e /mnt/enough-disk ]; do
        quietly hosts fio --name=verify --filename=/dev/vda --size=4M --direct=1 --ioengine=libaio \
            --iodepth=32 --rw=randwrite --fsync=50 --verify=crc32c --verify_fatal=1 \
            --verify_state_save=0 --randrepeat=0 --thread
    done
    echo verified
    until [ -e /mnt/enough-network ]; do quietly hosts iperf3 -c 10.9.0.1 -n 4M; done
    quietly hosts iperf3 -c 10.9.0.1 -n 4M --reverse
    echo transferred
    dmesg | grep -i 'error\|not a head' || true
}

# Reboots, unless a file in the share shows that this has happened already.
reboot_once() {
    mount -t virtiofs stuff /mnt
    if [ ! -e /mnt/booted ]; then
        touch /mnt/booted
        reboot -f
    fi
    umount /mnt
}

# Each tag is a daemon with other flags, on the same directory.
compare_file_daemons() {
    mount_host
    shares=/host/mnt
    mount -t tmpfs none $shares
    for tag in never always writeback; do
        mkdir $shares/$tag
        mount -t virtiofs $tag $shares/$tag
    done
    exec 3< $shares/never/file
    capture always cat $shares/always/file
    capture never cat $shares/never/file
    # The file stays open until the host answers, since closing it would flush the write.
    hosts perl -e 'open(F, ">>/mnt/writeback/log"); syswrite(F, 4); syswrite(STDOUT, "ready\n"); <STDIN>'

    capture always cat $shares/always/file
    capture never cat <&3
    report read_only_error "$(cd $shares && touch always/new 2>&1)"
    hosts setfattr -n user.a -v b /mnt/never/file
    capture xattr hosts getfattr --absolute-names --only-values -n user.a /mnt/never/file
    report xattr_error "$(hosts setfattr -n user.a -v c /mnt/writeback/file 2>&1)"
    echo finished
}
