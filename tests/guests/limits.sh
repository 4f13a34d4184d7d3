# shellcheck shell=sh

# On the host.
make_small_file_system() {
    mkdir small
    mount -t tmpfs -o size=2M none small
    mkdir small/share
    truncate -s 8M small/disk
}

# Writes data to the disk and the share, and then more than the host has room for.
fill_host_file_system() {
    mount -t virtiofs share /mnt
    head -c 524288 /dev/urandom > data
    capture checksum md5sum < data
    for target in /dev/vda /mnt/kept; do quiet_dd if=data of=$target bs=64k conv=fsync; done
    capture share_error overfill of=/mnt/more
    capture disk_error overfill of=/dev/vda oflag=direct
    echo full

    read -r _
    rm /mnt/more
    quiet_dd if=data of=/dev/vda bs=64k seek=8 oflag=direct conv=fsync
}

# Succeeds if dd fails, and prints its message.
overfill() {
    ! dd if=/dev/urandom "$@" bs=64k seek=8 count=64 conv=fsync 2>&1
}

# Holds files of the share open until that fails. Only bash can pick fds by itself.
open_many_files() {
    echo kept > /s/kept
    bash -c 'for name in $(seq 300); do exec {fd}< /s/$name || break; done'
    cat /s/kept
}

# On the host.
make_cgroups() {
    mount -t cgroup2 none /sys/fs/cgroup
    echo +memory +pids > /sys/fs/cgroup/cgroup.subtree_control
    mkdir -p /sys/fs/cgroup/small/inner /sys/fs/cgroup/few
    echo 160M > /sys/fs/cgroup/small/memory.max
}

flush_and_use_memory() {
    echo flushed | quiet_dd of=/dev/vda conv=fsync
    mount -t tmpfs none /mnt
    head -c 200000000 /dev/zero > /mnt/file
}
