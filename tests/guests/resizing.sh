# shellcheck shell=sh

report_size() {
    capture cpus cat /sys/devices/system/cpu/online
    report kib "$(awk '/MemTotal/ { print $2 }' /proc/meminfo)"
}

# Each line has a CPU's package and core, and the CPUs in that core.
report_topology() {
    for cpu in /sys/devices/system/cpu/cpu[0-9]; do
        report cpu "$(cd "$cpu/topology" && cat physical_package_id core_id thread_siblings_list | xargs)"
    done
}

# Passes data through the daemon's share both ways. Linux takes a program's memory from the movable zone
# first, which is what was added.
fill_added_memory() {
    mkdir /mnt
    mount -t tmpfs none /mnt
    dd if=/share/file of=/mnt/copy bs=1M iflag=direct status=none
    dd if=/mnt/copy of=/share/copy bs=1M oflag=direct status=none
    report movable_pages "$(awk '/zone +Movable/ { found = 1 } found && /nr_zone_inactive_anon|nr_zone_active_anon/ { sum += $2 } END { print sum }' /proc/zoneinfo)"
}

# online_cpus LIST: does udev's job, until exactly these CPUs are online.
online_cpus() {
    until [ "$(cat /sys/devices/system/cpu/online)" = "$1" ]; do
        for file in /sys/devices/system/cpu/cpu[1-9]/online; do (echo 1 > "$file") 2> /dev/null || :; done
        sleep 0.1
    done
}

# await_memory OPERATOR MIB: waits until the size of RAM passes this test.
await_memory() {
    until test "$(awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo)" "$1" "$2"; do sleep 0.1; done
}

# await_sectors COUNT
await_sectors() {
    until [ "$(cat /sys/block/vda/size)" = "$1" ]; do sleep 0.1; done
}
