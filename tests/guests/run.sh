# shellcheck shell=sh

# Prints its arguments and some variables, then copies its input to both outputs. A background
# process that keeps the outputs open must not delay the end.
echo_everything() {
    printf '[%s]' "$@" "$ODD" "$EMPTY" "$PASSED" "${KEPT-unset}" "$PWD"
    cat > /tmp/input
    cat /tmp/input
    sleep 1000 &
    cat /tmp/input > /dev/stderr
    exit 42
}

# On the host.
prepare_shares() {
    mkdir a:b frozen
    echo cold > frozen/file
    echo private > outside
    ln -s "$PWD/outside" a:b/out
}

use_shares() {
    mkdir -p d/e
    cp big d/e/copy
    mv d moved
    ln moved/e/copy hard
    ln -s hard soft
    cmp soft big

    echo one > log
    echo two >> log
    chmod 4751 log
    touch -d @86400 log
    printf 'bytes' > "$(printf 'n\377me')"
    truncate -s 3 n*me
    mkfifo fifo

    exec 3<> gone
    echo open >&3
    rm gone
    capture unlinked_file cat /dev/fd/3

    mkdir many
    (cd many && seq 300 | xargs touch)
    set -- many/*
    report entries $#
    rm -r many

    succeeds link_leads_out cat out
    mount -o remount,rw frozen
    succeeds wrote_read_only sh -c 'echo warm > frozen/file'
    capture read_only_file cat frozen/file

    (echo unflushed; touch started; exec sleep 1000) > left-open &
    await -e started
}

# On the host.
inspect_shares() {
    test -p a:b/fifo
    test ! -e a:b/many
    capture link readlink a:b/soft
    capture log cat a:b/log
    capture left_open cat a:b/left-open
    capture truncated cat a:b/n*me
}

use_default_root() {
    echo mine > /usr/ringlet-test
    rm /usr/bin/env
    mkdir /raw
    mount -t virtiofs ringlet.root /raw
    exposed=
    for path in home root tmp var etc/shadow etc/passwd etc/ssh etc/ssl/private; do
        if [ -e "/raw/$path" ]; then exposed="$exposed $path"; fi
    done
    report exposed "$exposed"
    capture in_home ls -A /root
    capture user whoami
    succeeds removed_file_is_in_share test -e /raw/usr/bin/env
    mount -o remount,rw /raw
    succeeds wrote_to_share touch /raw/usr/ringlet-test
    # A link through /etc/alternatives leads to this program.
    awk 'BEGIN { exit 0 }'
    report_virtio_devices
}

# On the host.
make_root() {
    mkdir -p root/bin
    cp /bin/busybox root/bin
    ln -s busybox root/bin/sh
    echo from root > root/name
    yes | head -c 2M > root/big
}

# On the host, after make_root.
make_other_images() {
    mkfs.erofs --quiet -E noinline_data erofs root
    mksquashfs root squashfs -quiet -no-progress
    mke2fs -q -t ext2 -b 1024 -d root ext2 8M > /dev/null
}

# use_root DEVICE
use_root() {
    test ! -e /usr
    test -e "/dev/$1"
    capture original cat /name
    echo changed > /name
    capture changed cat /name
    before=$(awk '/^Cached/ { print $2 }' /proc/meminfo)
    cat /big > /dev/null
    after=$(awk '/^Cached/ { print $2 }' /proc/meminfo)
    succeeds bypassed_page_cache test $((after - before)) -lt 1000
}

# Handles one SIGTERM, and dies of the next.
await_signals() {
    trap 'echo handled; trap - TERM; echo again' TERM
    echo ready
    while :; do sleep 0.2; done
}

# Linux allocates high memory first, so the file's pages and the rings lie above the MMIO hole.
use_high_memory() {
    cat /s/data > /s/copy
    capture cpus nproc
    report cores "$(sort -u /sys/devices/system/cpu/cpu*/topology/core_id | taskset -c 2 wc -l)"
    report ram "$(grep 'System RAM' /proc/iomem | tail -n 2 | cut -d ' ' -f 1)"
}

# run_on_cpus CPU...
run_on_cpus() {
    capture present cat /sys/devices/system/cpu/present
    for cpu; do
        echo 1 > "/sys/devices/system/cpu/cpu$cpu/online"
        capture "ran_on_$cpu" taskset -c "$cpu" cut -d ' ' -f 39 /proc/self/stat
    done
}
