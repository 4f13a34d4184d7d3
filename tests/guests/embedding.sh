# shellcheck shell=sh

# On the host.
make_images_and_shares() {
    echo first > first
    echo second > second
    truncate -s 2M first second pmem
    mkdir a b
    echo b > b/file
}

use_plugged_devices() {
    await -e /dev/vdb -a -e /dev/pmem0
    until mount -t virtiofs b /tmp 2> /dev/null; do sleep 0.1; done
    capture disk_contents head -n 1 /dev/vdb
    capture disk_path readlink -f /sys/block/vdb
    dd if=/tmp/file of=/dev/pmem0 conv=fsync status=none
}

# Forks nothing before it has listed the processes.
describe_container() {
    report pid $$
    report processes /proc/[0-9]*
    report files /*
    capture hostname hostname
}
