# shellcheck shell=sh

# dd keeps its buffer while it waits for a reader.
hold_memory() {
    mkfifo /tmp/pipe
    dd if=/dev/zero bs=24M count=1 status=none 1<> /tmp/pipe &
    echo $! > /tmp/holder
    sleep 1d &
    echo ready
    wait
}

free_memory() {
    kill "$(cat /tmp/holder)"
}

# The kernel kills the loop at its limit.
use_two_seconds_of_cpu() {
    { sh -c 'ulimit -t 2; while :; do :; done' || :; } 2> /dev/null
}

report_limits() {
    for file in memory.max cpu.max; do capture $file cat /sys/fs/cgroup/$file; done
}

exhaust_memory_when_told() {
    echo ready
    await -e /tmp/go
    dd if=/dev/zero of=/dev/null bs=120M count=1
}

use_more_than_the_first_pod_limit() {
    dd if=/dev/zero of=/dev/null bs=400M count=1 status=none
}
