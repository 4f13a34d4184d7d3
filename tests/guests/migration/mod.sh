# shellcheck shell=sh
# These functions come after those of ../snapshots/devices.sh.

# Lets the host's programs run in the guest's own root, after mount_host.
link_host() {
    for directory in lib lib64 usr; do ln -s "/host/$directory" "/$directory"; done
}

lock_and_obey() {
    mount_host
    link_host
    mount -t virtiofs files /mnt
    exec 3< /mnt/locked
    /usr/bin/flock 3
    obey
}

# Holds a write lock for most of the time.
lock_now_and_then() {
    /usr/bin/flock -u 3
    while true; do /usr/bin/flock /mnt/locked sleep 0.2; done &
}

# start_verifier PROGRAM LOCK: runs the host's test program on the second disk and the share at /mnt.
start_verifier() {
    link_host
    # The program may be in the host's /dev/shm, which mount_host has covered.
    mkdir /whole
    mount -t virtiofs host /whole
    "/whole$1" --migration-verifier "$2" /dev/vdb /mnt/pattern &
}

# A migration ends vsock connections, so this job tries again whenever its echo is cut short.
job_new_vsock() {
    cat > /vsock.sent
    until job_vsock < /vsock.sent > /vsock.echo 2> /dev/null && [ "$(wc -c < /vsock.echo)" = 65536 ]; do :; done
    cat /vsock.echo
}

online_cpus_for_ever() {
    until [ "$(cat /sys/devices/system/cpu/online)" = 0-1 ]; do
        (echo 1 > /sys/devices/system/cpu/cpu1/online) 2> /dev/null || sleep 0.2
    done
}

# keep_all_busy VERIFIER_COMMAND
keep_all_busy() {
    mount_shares
    mount_host
    online_cpus_for_ever &
    jobs="disk files dax net new_vsock"
    if grep -q 0x001b /sys/bus/virtio/devices/*/device; then
        await -e /dev/pmem1
        jobs="$jobs pmem"
    fi
    $1
    # shellcheck disable=SC2086 # This is a list.
    start_jobs $jobs
    job_names="$job_names verifier"
    [ ! -e /dev/pmem1 ] || echo private | quiet_dd of=/dev/pmem1 conv=fsync
    answer_until_told
    if [ -e /dev/pmem1 ]; then
        blockdev --flushbufs /dev/pmem1
        capture private_pmem head -n 1 /dev/pmem1
    fi
    capture cpus cat /sys/devices/system/cpu/online
    report_kernel_errors
}

# keep_busy VERIFIER_COMMAND JOB...: for a guest with two disks, two shares and a network.
keep_busy() {
    join_tap
    mkdir /dax /jobs
    mount -t virtiofs files /mnt
    mount -t virtiofs -o dax dax /dax 2> /dev/null || true
    mount_host
    echo open > /mnt/open
    exec 3< /mnt/open 4< /mnt/open 5< /mnt/open
    $1
    shift
    start_jobs "$@"
    job_names="$job_names verifier"
    answer_until_told
    report_kernel_errors
}

# Rewrites 4 MiB of memory for ever.
dirty_memory() {
    while true; do quiet_dd if=/dev/zero of=/dirty bs=1M count=4 conv=notrunc; done &
}

# On the host: makes the directory NAME with a CA, and its certificates for a client and for a server.
make_certificates() {
    mkdir "$1"
    new="openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -x509 -days 2"
    $new -subj "/CN=$1" -keyout "$1/ca-key.pem" -out "$1/ca-cert.pem" 2> /dev/null
    for side in client server; do
        $new -subj /CN=$side -CA "$1/ca-cert.pem" -CAkey "$1/ca-key.pem" -addext basicConstraints=CA:FALSE \
            -addext subjectAltName=DNS:localhost,IP:10.9.0.10,IP:10.9.0.11 \
            -keyout "$1/$side-key.pem" -out "$1/$side-cert.pem" 2> /dev/null
    done
}
