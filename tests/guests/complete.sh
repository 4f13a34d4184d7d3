# shellcheck shell=sh

# On the host.
make_bare_root() {
    mkdir -p root/bin root/etc root/data/inner
    cp /bin/busybox root/bin
    ln -s busybox root/bin/sh
    printf '10.1.2.3 database' > root/etc/hosts
    echo old > root/data/inner/file
}

inspect_root() {
    succeeds localhost ping -c 1 localhost
    succeeds host_name ping -c 1 "$(hostname)"
    capture own_entry head -n 1 /etc/hosts
    report cgroups "$(awk '$2 == "/sys/fs/cgroup" { print $3 }' /proc/mounts)"
    report message_queues "$(awk '$2 == "/dev/mqueue" { print $3 }' /proc/mounts)"
    # If rename(2) fails, mv makes a copy, which has another inode.
    inode=$(stat -c %i /data)
    mv /data /moved
    succeeds renamed_directory_is_the_same test "$(stat -c %i /moved)" = "$inode"
    capture renamed_file cat /moved/inner/file
    touch /new
    report devices "$(stat -c %d / /new /moved/inner/file /bin/busybox | sort -u | wc -l)"
}

# On the host: a seed for cloud-init.
make_seed() {
    mkdir files
    echo '#cloud-config' > files/user-data
    xorriso -as mkisofs -quiet -volid cidata -rock -o seed files 2> /dev/null
}

use_network_modules() {
    succeeds loaded_at_boot grep -E '^(bridge|tun|veth) ' /proc/modules
    # Two requests at once, each of which the host must answer.
    ip link add one type veth peer name other &
    ip link add switch type bridge
    wait $!
    ip tuntap add mode tap name tap
    ip link set one master switch
    report links "$(grep -oE '^(bridge|tun|veth)\b' /proc/modules | sort)"
    succeeds unknown_type ip link add none type no-such-type
    succeeds path_as_name "$(cat /proc/sys/kernel/modprobe)" -q -- ../../../etc/passwd
}

mount_seed() {
    mkdir /seed
    mount -t iso9660 -o ro /dev/vda /seed
    capture user_data cat /seed/user-data
}
