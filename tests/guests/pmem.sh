# shellcheck shell=sh
# Linux registers pmem devices in the background, so each function first waits for its device.

cached_kib() {
    awk '/^Cached/ { print $2 }' /proc/meminfo
}

# map_files TYPE...: each device in turn has a file system of the next type.
map_files() {
    mount_host
    mkdir /host/tmp/m
    index=0
    for type; do
        await -e /dev/pmem$index
        mount -t "$type" -o dax /dev/pmem$index /host/tmp/m
        before=$(cached_kib)
        quiet_dd if=/dev/zero of=/host/tmp/m/big bs=1M count=8
        cat /host/tmp/m/big > /dev/null
        succeeds "${type}_bypassed_page_cache" test $(($(cached_kib) - before)) -lt 1000
        # The first mapping asks for MAP_SYNC, which a device that needs flushes can't have.
        report "${type}_mmap_errors" "$(hosts /sbin/xfs_io -c 'mmap -S 0 4k' -c 'mmap 0 4k' \
            -c 'mwrite -S 0x5a 0 4k' /tmp/m/big 2>&1)"
        umount /host/tmp/m
        index=$((index + 1))
    done
    report_virtio_devices
    echo finished
}

# Syncs 20 files in a directory that the host names, and then writes until it is killed.
sync_files() {
    await -e /dev/pmem0
    mount -t ext4 -o dax /dev/pmem0 /mnt
    echo ready
    read -r round
    mkdir "/mnt/$round"
    cd "/mnt/$round" || exit
    for file in $(seq 20); do
        seq "$round" "$file" 999 | quiet_dd of="$file" conv=fsync
        echo "synced $file"
    done
    while :; do
        seq 999 > scratch
        mv scratch last
        sync
    done
}

# On the host: checks the image, and runs the debugfs commands in the file `requests`. It works on
# a copy, so that the next guest replays the journal itself.
read_image() {
    cp image copy
    e2fsck -p -E journal_only copy > /dev/null 2>&1
    e2fsck -fn copy > log 2>&1 || cat log
    debugfs -f - copy < requests 2>&1 | grep -v ^debugfs
}

sync_three_times() {
    await -e /dev/pmem0
    for attempt in first second third; do
        echo $attempt | succeeds $attempt dd of=/dev/pmem0 conv=fsync
    done
    echo finished
}

# write_and_read_back IMAGE_BYTES
write_and_read_back() {
    await -e /dev/pmem0
    succeeds image_is_blank cmp -n "$1" /dev/pmem0 /dev/zero
    capture size blockdev --getsize64 /dev/pmem0
    report nonzero_padding "$(tail -c 1000000 /dev/pmem0 | tr -d '\0' | wc -c)"
    for block in 0 1000; do echo new | quiet_dd of=/dev/pmem0 bs=4k seek=$block conv=fsync; done
    blockdev --flushbufs /dev/pmem0
    capture first_line head -n 1 /dev/pmem0
    echo finished

    read -r _
    blockdev --flushbufs /dev/pmem0
    cat /dev/pmem0 > /dev/null
}
