# shellcheck shell=sh

# In the container.

use_streams() {
    tee /v/made
    cat /v/given >&2
    exit 3
}

use_streams_if_restricted() {
    test "$(cat /srv/old /v/.env)" = image
    touch /srv/new
    if touch /new || mkdir /srv/directory; then exit 1; fi 2> /dev/null
    use_streams
}

serve() {
    trap 'echo leaving; exit 9' TERM
    listen_and_wait
}

listen_and_wait() {
    nc -ll -p 80 -e /bin/busybox cat &
    until netstat -ltn | grep -q :80; do sleep 0.1; done
    echo ready
    wait
}

ask() {
    report answer "$(echo hello | nc "$1" 80)"
}

ask_server() {
    ask server
}

await_and_ask_server() {
    until ping -c 1 server > /dev/null 2>&1; do sleep 0.5; done
    ask_server
}

ask_neighbour() {
    ask 127.0.0.1
}

look_up_outside() {
    nslookup -type=a outside.test
}

serve_in_pod() {
    trap 'sleep 3; echo saved > /v/last-words; echo leaving; exit 9' TERM
    echo shared > /dev/shm/note
    listen_and_wait
}

probe_pod() {
    ask_neighbour
    capture hostname hostname
    capture shm cat /dev/shm/note
    succeeds sees_server pidof nc
}

announce_and_idle() {
    trap exit TERM
    sleep 999 &
    echo ready
    wait
}

use_memory() {
    dd if=/dev/zero of=/dev/shm/data bs=1M count=20 status=none
    announce_and_idle
}

report_limits() {
    for file in memory.max cpu.max; do capture $file cat /sys/fs/cgroup/$file; done
    report shm "$(df -k /dev/shm | awk 'NR == 2 { print $2 }')"
}

exhaust_memory() {
    exec dd if=/dev/zero of=/dev/null bs=100M count=1
}

use_terminal() {
    # The terminal has a name in the container.
    test "$(readlink /proc/self/fd/0)" -ef /dev/stdin
    echo ready
    read -r line
    # Docker sets the size only after the process has started.
    for _ in $(seq 100); do
        if stty size 2> /dev/null | grep -q '^[1-9]'; then break; fi
        sleep 0.2
    done
    echo "got $line $(stty size)"
    exit 5
}

# overlayfs copies a directory up at its first change. That must not unmount a volume below it, whether
# or not the image has the mount point, nor lose the working directory. The sleep outlasts the guest's
# dentry cache.
cause_copy_ups() {
    touch new /srv/other /mnt/other
    sleep 3
    echo one > /srv/data/late
    echo two >> /mnt/data/late
    capture cwd /bin/busybox pwd -P
}

# Any user may turn address randomization off, but the engines' default seccomp profiles deny that.
probe_seccomp() {
    succeeds allowed_personality linux64 true
    succeeds denied_personality linux64 -R true
}

probe_as_user() {
    capture input cat
    capture copied_in cat /srv/app.conf
    capture hostname hostname
    capture uid id -u
    probe_seccomp
    echo made | tee /scratch/made > /tmp/made
    exit 4
}

probe_network() {
    capture input cat
    probe_seccomp
    succeeds reach_through_gateway ping -c 1 10.8.0.1
    exit 4
}

# On the host.

# prepare_host DEFAULT_KERNEL: puts all that engines write on a tmpfs, and installs Ringlet as
# the manual says.
prepare_host() {
    mkdir -p root/srv root/app root/mnt/data volume upper work
    echo given > volume/given
    echo secret > volume/.env
    echo image > root/srv/old
    printf '#!/bin/sh\ntrap exit TERM\nsleep 9999 &\nwait\n' > root/pause
    chmod +x root/pause
    tar -C root -cf layer.tar .

    # Hide the default kernel, so that only the manual's settings lead to a kernel.
    mount --bind -o ro modprobe "$1"

    for directory in /tmp /var/lib /var/tmp /var/cache /opt /srv /usr/local; do
        mount -t tmpfs none $directory
    done
    mount -t overlay -o lowerdir=/etc,upperdir=upper,workdir=work none /etc
    mount -t cgroup2 none /sys/fs/cgroup
    ip link set lo up
    echo host > /srv/app.conf
    install -D ringlet-oci /usr/local/bin/ringlet-oci
    install -D kernel /usr/local/share/ringlet/vmlinux
}

# What podman would otherwise leave to systemd.
configure_podman_without_systemd() {
    mkdir /etc/containers/containers.conf.d
    printf '%s\n' '[engine]' "cgroup_manager = 'cgroupfs'" "events_logger = 'file'" \
        '[containers]' "log_driver = 'k8s-file'" > /etc/containers/containers.conf.d/test.conf
}

prepare_rootless_user() {
    echo "tester:x:1000:1000::/var/lib/tester:/bin/sh" > /etc/passwd
    echo "root:x:0:0::/root:/bin/sh" >> /etc/passwd
    echo tester:100000:65536 | tee /etc/subuid > /etc/subgid
    install -m 4755 newuidmap newgidmap /usr/local/bin
    install slirp4netns /usr/local/bin
    install -d -o 1000 -g 1000 /var/lib/tester /run/user/1000
    ./modprobe tun
    chmod 666 /dev/fuse /dev/kvm /dev/net/tun
    chmod 755 ..
    chown 1000:1000 . volume
    mount --make-rshared /
}

# Does what the system's systemd would do for a user who logs in, and leaves cgroups to the user's.
run_user_systemd() {
    sed -i s/cgroupfs/systemd/ /etc/containers/containers.conf.d/test.conf
    mkdir -p /run/systemd/system
    cgroup=/sys/fs/cgroup
    for level in user.slice user-1000.slice user@1000.service; do
        echo +cpu +memory +pids > $cgroup/cgroup.subtree_control
        cgroup=$cgroup/$level
        mkdir $cgroup
    done
    # The test's own commands stand for those in a desktop's terminal.
    mkdir $cgroup/terminal
    chown -R 1000:1000 $cgroup
    echo $PPID > $cgroup/terminal/cgroup.procs
    echo $$ > $cgroup/cgroup.procs
    exec setpriv --reuid=1000 --regid=1000 --clear-groups env -i HOME=/var/lib/tester \
        XDG_RUNTIME_DIR=/run/user/1000 /lib/systemd/systemd --user --unit dbus.socket
}

# Makes image.tar, as `docker save` would.
make_image_archive() {
    digest=sha256:$(sha256sum layer.tar | cut -c 1-64)
    printf '{"os": "linux", "architecture": "%s", "rootfs": {"type": "layers", "diff_ids": ["%s"]}}' "$(x86_or_arm amd64 arm64)" \
        "$digest" > image.json
    echo '[{"Config": "image.json", "RepoTags": ["localhost/image:1"], "Layers": ["layer.tar"]}]' > manifest.json
    tar -cf image.tar layer.tar image.json manifest.json
}

# ctr publishes no ports, but can use a network namespace that is ready.
make_pod_network() {
    ip netns add pod
    ip link add veth0 up type veth peer eth0 netns pod
    ip address add 10.9.0.1/24 dev veth0
    ip address add 10.8.0.1/32 dev lo
    ip -n pod address add 10.9.0.2/24 dev eth0
    for link in lo eth0; do ip -n pod link set $link up; done
    ip -n pod route add default via 10.9.0.1
}

list_leftovers() {
    find /run /sys/fs/cgroup -name stage -o -name '@pod-*' -o -name 'libpod-*' \
        -o -type d '(' -path '*/cgroup/default/*' -o -path '*/cgroup/docker/*' ')' 2> /dev/null || :
    for name in ringlet- conmon containerd-shim; do pgrep -l -r D,R,S,T $name || :; done
    grep -E 'merged|rootfs|netns/' /proc/mounts || :
    ip -brief link | grep -E 'veth|ringlet' || :
}
