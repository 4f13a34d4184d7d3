# shellcheck shell=sh

hold_memory() {
    fallocate -l 20M /dev/held
    echo ready
    exec sleep 999
}

report_limits() {
    for file in memory.max cpu.max pids.max; do capture $file cat /sys/fs/cgroup/$file; done
}

exhaust_memory() {
    exec dd if=/dev/zero of=/dev/null bs=100M count=1
}

report_vm_size() {
    capture cpus grep -c ^processor /proc/cpuinfo
    report mib "$(awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo)"
}
