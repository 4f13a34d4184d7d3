# shellcheck shell=sh
# shellcheck disable=SC3045 # BusyBox has `ulimit -n`.

# In the container.

idle() {
    exec sleep 999
}

status_field() {
    grep "^$1:" /proc/self/status | cut -f 2
}

report_settings_and_exhaust_memory() {
    report pid $$
    capture uid id -u
    capture groups id -G
    capture hostname hostname
    capture cwd pwd
    capture umask umask
    capture cpus nproc
    report open_files "$(ulimit -n) $(ulimit -Hn)"
    report text "$TEXT"
    report home "$HOME"
    for field in CapEff CapBnd NoNewPrivs Seccomp; do capture $field status_field $field; done
    for file in memory.max cpu.max pids.max; do capture $file cat /sys/fs/cgroup/$file; done
    capture sysctl cat /proc/sys/net/core/somaxconn
    capture masked cat /proc/version
    capture bound_file cat /etc/file
    capture read_only_proc_sys grep -c '/proc/sys proc ro' /proc/mounts
    report write_to_root "$(touch /tmp/new 2>&1)"
    cat > /data/input
    mknod /dev/log c 1 11
    succeeds read_kmsg sh -c ': < /dev/log'
    succeeds write_kmsg sh -c ': > /dev/log'
    dd if=/dev/zero of=/dev/null bs=100M count=1 &
    wait $! 2> /dev/null
}

wait_for_sigterm() {
    trap 'echo leaving; exit 9' TERM
    echo ready
    while :; do
        sleep 1 &
        wait
    done
}

report_exec_settings() {
    capture input cat
    capture uid id -u
    report variable "$A"
    report cwd "$PWD"
    capture init head -c 2 /proc/1/cmdline
    echo error >&2
    exit 4
}

announce_and_idle() {
    echo
    idle
}

use_network_and_ids() {
    capture owner stat -c '%u %g' /bin
    capture cpus nproc
    nc 192.0.2.1 7000 -e /bin/sh -c 'head -n 1 > /made'
    capture received cat /made
    await -e /tmp/seen
    cat /tmp/seen
}

# PID 1 of a container ignores Ctrl-C unless it has a handler.
converse() {
    trap 'exit 130' INT
    sh -ec "$CONVERSATION"
}

# On the host.

log_hook() {
    report "$1" "$WORD $(grep -o 'status.:.[a-z]*' | cut -c 10-)" >> hooks
}

prepare_mapped_ids_and_cgroup_v1() {
    chown -R 100000:200000 root
    mount -t tmpfs none /sys/fs/cgroup
    mkdir /sys/fs/cgroup/cpu
    mount -t cgroup -o cpu none /sys/fs/cgroup/cpu
}

# A poststart hook. The container prints the file.
describe_proxy() {
    proxy=/proc/$(cat pid)
    {
        capture uid_map xargs < "$proxy/uid_map"
        capture gid_map xargs < "$proxy/gid_map"
        report proxy_uids "$(grep Uid "$proxy/status" | cut -f 2- | xargs)"
        report cgroup "$(grep cpu: "$proxy/cgroup" | cut -d : -f 3)"
        capture shares cat /sys/fs/cgroup/cpu/*/*/*/cpu.shares
        capture cwd_owner stat -c %u "$proxy/root/work"
    } > root/tmp/draft
    mv root/tmp/draft root/tmp/seen
}

# Runs the arguments, in a network namespace that the caller has just made.
with_server() {
    ip link set lo up
    ip address add 192.0.2.1/32 dev lo
    socat TCP-LISTEN:7000 SYSTEM:'echo outside' > /dev/null 2>&1 &
    exec "$@"
}

prepare_ordinary_user() {
    chgrp 77 /dev/kvm
    chmod 660 /dev/kvm
    chmod 755 ..
    chown -R 1000:1000 .
}

use_every_program() {
    export XDG_RUNTIME_DIR="$PWD/run"
    ./ringlet-oci --kernel kernel run --detach --pid-file pid box
    cmp "/proc/$(cat pid)/root/etc/passwd" root/etc/passwd
    capture container_uid ./ringlet-oci exec box sh -c 'id -u; touch /tmp/container'
    ./ringlet-oci delete --force box

    ./ringlet run --kernel kernel --root root --share root/tmp:/s -- sh -c 'touch /s/share'

    ./ringlet-vhost-fs --socket-path fs --shared-dir root &
    ./ringlet vm --kernel kernel --initramfs initramfs --api-socket api --fs tag=root,socket=fs \
        --cmdline 'console=hvc0 loglevel=0 pci=noearly'
    kill $!
    wait
    for file in root/tmp/*; do capture "${file##*/}_owner" stat -c %u "$file"; done
}

prepare_pids_cgroup() {
    mount -t cgroup2 none /sys/fs/cgroup
    echo +pids > /sys/fs/cgroup/cgroup.subtree_control
}

# with_thread_limit LIMIT COMMAND...
with_thread_limit() {
    mkdir "/sys/fs/cgroup/$1"
    echo "$1" > "/sys/fs/cgroup/$1/pids.max"
    echo $$ > "/sys/fs/cgroup/$1/cgroup.procs"
    shift
    exec "$@"
}
