# shellcheck shell=sh

# On the host.
make_bare_root() {
    mkdir -p root/bin root/etc/containers root/etc/docker root/var/lib/docker/kept root/data/inner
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
    capture empty_store stat -f -c %T /var/lib/containers/storage
    capture used_store ls /var/lib/docker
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
    report links "$(basename -a /sys/class/net/* | grep -vx lo)"
    report modules "$(grep -oE '^(bridge|veth)\b' /proc/modules | sort)"
    succeeds unknown_type ip link add none type no-such-type
    succeeds path_as_name "$(cat /proc/sys/kernel/modprobe)" -q -- ../../../etc/passwd
}

mount_seed() {
    mkdir /seed
    mount -t iso9660 -o ro /dev/vda /seed
    capture user_data cat /seed/user-data
}

# On the host: the other format of a seed.
make_fat_seed() {
    mkfs.vfat -C -n CIDATA fat-seed 1024 > /dev/null
}

mount_fat_seed() {
    mkdir /fat
    mount LABEL=CIDATA /fat
    echo 'instance-id: one' > /fat/meta-data
    umount /fat
    mount -o ro LABEL=CIDATA /fat
    capture fat_meta_data cat /fat/meta-data
}

# The C library prints its version, which takes a dynamic loader, TLS and the vDSO.
run_32_bit_program() {
    libraries=$(x86_or_arm /usr/lib32 /usr/arm-linux-gnueabihf/lib)
    loader=$(echo "$libraries"/ld-linux*.so.?)
    report old_program "$("$loader" "$libraries/libc.so.6" | grep -o 'GNU C Library')"
}

# The kernel never asks for this module by itself.
use_modprobe() {
    modprobe br_netfilter
    capture bridge_filter cat /proc/sys/net/bridge/bridge-nf-call-iptables
    succeeds unloads modprobe -r br_netfilter
}

# The file is larger than the guest's memory.
use_swap() {
    mkswap /dev/vdc > /dev/null
    swapon /dev/vdc
    mkdir /large
    mount -t tmpfs -o size=200M none /large
    yes 0123456789abcdef | head -c 100M > /large/file
    succeeds swapped_out grep -q '^pswpout [1-9]' /proc/vmstat
    yes 0123456789abcdef | head -c 100M | succeeds swapped_in cmp - /large/file
}

use_podman() {
    mkdir -p image/bin
    cp /bin/busybox image/bin
    tar -C image -cf image.tar .
    podman import --quiet image.tar tiny > /dev/null
    podman run --detach --name server --publish 8080:80 --memory 64m tiny /bin/busybox sh -c \
        'ip -o -4 address show eth0 > /address; cat /sys/fs/cgroup/memory.max > /limit; echo served > /page; httpd -f -h /' \
        > /dev/null
    until busybox wget -q http://127.0.0.1:8080/page 2> /dev/null; do sleep 0.2; done
    capture published cat page
    report address "$(busybox wget -qO- http://10.88.0.2/address | awk '{ print $4 }')"
    capture memory_limit busybox wget -qO- http://10.88.0.2/limit
}

inspect_hardening() {
    report spectre_v1 "$(cut -d : -f 1 /sys/devices/system/cpu/vulnerabilities/spectre_v1)"
    dmesg | succeeds clears_memory grep 'heap alloc:on'
    report text "$(grep -m 1 ' _stext$' /proc/kallsyms | cut -d ' ' -f 1)"
}

# The init of an initramfs. The root has the host's /usr, and what systemd creates for itself.
start_systemd() {
    /bin/busybox mount -t proc proc /proc
    mkdir /next
    mount -t tmpfs -o mode=755 none /next
    cd /next || exit
    mkdir -p dev etc/systemd/system proc run sys tmp usr var
    mount -t virtiofs -o ro usr usr
    ln -s usr/bin usr/lib usr/lib64 usr/sbin .
    # Without this file, systemd would ask the questions of a first boot.
    touch etc/machine-id
    cp /inspect .
    cp /inspect.service etc/systemd/system
    exec switch_root . /lib/systemd/systemd
}

inspect_systemd() {
    capture target systemctl is-active multi-user.target
    capture failed systemctl --failed --plain --no-legend
    # Other programs' warnings depend on the host, and on what it has installed.
    capture warnings journalctl --identifier systemd --identifier systemd-journald --quiet --priority warning --output cat
    capture memory_limit cat /sys/fs/cgroup/system.slice/inspect.service/memory.max
    succeeds denied_address busybox ping -c 1 -W 1 127.0.0.1
}
