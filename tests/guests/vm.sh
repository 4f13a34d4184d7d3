# shellcheck shell=sh

use_every_device() {
    report_virtio_devices
    echo booted

    read -r line
    report heard "$line"
    echo over serial > "$(serial_port)"
    capture vda_read_only cat /sys/block/vda/ro
    capture vda_sectors cat /sys/block/vda/size
    capture vdb_read_only cat /sys/block/vdb/ro
    capture vdb_cache cat /sys/block/vdb/queue/write_cache
    quiet_dd if=/dev/vda of=/dev/vdb bs=256k seek=1 conv=fsync

    mount -t virtiofs stuff /mnt
    cat /dev/vda > /mnt/copy
    head -c 8 /dev/hwrng > /mnt/random
    umount /mnt
    mount -t virtiofs stuff /mnt
    capture shared_files ls -1 /mnt
    capture cpus nproc
    echo flooding

    seq 20000 | cat
}

host_socat() {
    hosts socat -t 600 -b 100000 "$@"
}

# Echoes on a connection to the host, and then on each connection from the host.
echo_over_vsock() {
    mount_host
    succeeds reached_closed_port host_socat VSOCK-CONNECT:2:7001 - < /dev/null
    echo connecting
    host_socat VSOCK-CONNECT:2:7000 EXEC:/bin/cat
    host_socat -d -d VSOCK-LISTEN:52,fork EXEC:/bin/cat 2>&1 | (grep -m 1 listening; cat > /dev/null) &
    read -r _
}

# Resets the machine, unless a mark on the disk shows that this has happened already.
reboot_once() {
    if [ "$(head -c 1 /dev/vda)" != x ]; then
        echo first
        printf x | quiet_dd of=/dev/vda conv=fsync
        reboot -f
    fi
}

report_input_event() {
    exec 3< /dev/input/event0
    echo second
    # The event's last 8 bytes are its type, its code and the two halves of its value.
    head -c 24 <&3 | od -An -j 16 -d | {
        read -r type code low high
        report type "$type"
        report code "$code"
        report value $((high << 16 | low))
    }
    echo reported
}
