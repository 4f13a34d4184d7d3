# shellcheck shell=sh
# A guest that keeps its devices busy with checked traffic. It calls mount_shares, start_jobs and
# answer_until_told, in that order, and report_kernel_errors at its end.

# Also opens three files, which must stay readable across snapshots.
mount_shares() {
    join_tap
    mkdir /dax /jobs
    mount -t virtiofs files /mnt
    mount -t virtiofs -o dax dax /dax
    echo open > /mnt/open
    echo deleted > /mnt/gone
    exec 3< /mnt/open 4< /mnt/gone
    rm /mnt/gone
    echo mapped > /dax/kept
    exec 5< /dax/kept
    cat /dax/kept > /dev/null
}

# Each job passes 64 KiB from its input through a device to its output.
job_disk() {
    quiet_dd of=/dev/vda bs=4k oflag=direct
    quiet_dd if=/dev/vda bs=16k count=4 iflag=direct
}

job_pmem() {
    quiet_dd of=/dev/pmem0 bs=64k conv=fsync
    quiet_dd if=/dev/pmem0 bs=64k count=1 iflag=direct
}

job_files() {
    quiet_dd of=/mnt/new bs=4k conv=fsync
    mv /mnt/new /mnt/old
    cat /mnt/old
}

job_dax() {
    quiet_dd of=/dax/file bs=4k conv=notrunc
    cat /dax/file
}

job_net() {
    nc 10.9.0.1 7000
}

job_vsock() {
    hosts socat -t 600 - VSOCK-CONNECT:2:7000
}

# start_jobs NAME...: repeats each job with new data. A job that corrupts its data stops.
start_jobs() {
    job_names=$*
    for job; do
        until [ -e /enough ]; do
            head -c 65536 /dev/urandom > "/$job.in"
            # shellcheck disable=SC2094 # Both commands only read the file.
            "job_$job" < "/$job.in" | cmp - "/$job.in"
            touch "/jobs/$job"
        done &
    done
    echo ready
}

# Echoes each line of input once every job has finished another round. An empty line stops the jobs.
answer_until_told() {
    while read -r line && [ "$line" ]; do
        rm -f /jobs/*
        head -c 64 /dev/hwrng > /dev/null
        for job in $job_names; do
            until [ -e "/jobs/$job" ]; do sleep 0.2; done
        done
        echo "$line"
    done
    touch /enough
    wait
    capture open_file head -n 1 <&3
    capture deleted_file cat <&4
    capture mapped_file cat <&5
}

report_kernel_errors() {
    report kernel_errors "$(dmesg | grep -iE 'virtio.*(error|not a head|out of range)|I/O error|lockup|detected stall')"
    echo finished
}

keep_devices_busy() {
    mount_shares
    await -e /dev/pmem1
    echo private | quiet_dd of=/dev/pmem1 conv=fsync
    cat /mnt/open > /dev/null
    start_jobs disk pmem files dax net
    answer_until_told
    blockdev --flushbufs /dev/pmem1
    capture private_pmem head -n 1 /dev/pmem1
    report_kernel_errors
}

# answer_until_told also waits for the first vsock connection, which a restore must end.
keep_daemons_busy() {
    mount_shares
    mount_host
    hosts socat -u VSOCK-CONNECT:2:7000 - > /first &
    await -s /first
    start_jobs disk files dax net
    answer_until_told
    capture old_connection cat /first
    capture new_connection hosts socat -u VSOCK-CONNECT:2:7000 -
    report_kernel_errors
}

soak() {
    mount_shares
    mount_host
    await -e /dev/pmem0
    start_jobs disk pmem files dax net vsock
    answer_until_told
    report_kernel_errors
}

# On the host: leaves tap0 as a new tap would be. The ioctls are TUNSETIFF and TUNSETOFFLOAD.
turn_offloads_off() {
    perl -e 'open(my $tap, "+<", "/dev/net/tun") or die;
        ioctl($tap, 0x400454ca, my $request = pack("Z16 s x22", "tap0", 0x5102)) or die;
        ioctl($tap, 0x400454d0, 0) or die'
}

# On the host: prints 1 if tap0 has TSO, and otherwise 0. The ioctl is SIOCETHTOOL with ETHTOOL_GTSO.
tap_has_tso() {
    perl -e 'socket(my $any, 2, 2, 0) or die;
        my $value = pack("L L", 0x1e, 0);
        ioctl($any, 0x8946, my $request = pack("Z16 P x16", "tap0", $value)) or die;
        print unpack("x4 L", $value)'
}
