# shellcheck shell=sh
# Makes an emulated host a Kubernetes node, except for the kubelet.

# copy_programs ROOT PROGRAM...: installs the programs in ROOT/bin, and their libraries.
copy_programs() {
    root=$1
    shift
    mkdir -p "$root/bin"
    cp "$@" "$root/bin"
    # ldd fails for a static program.
    for library in $(ldd "$@" 2> /dev/null | grep -o '/[^ ]* (' | cut -d ' ' -f 1 | sort -u); do
        cp --parents "$library" "$root"
    done
}

# load_modules DIRECTORY: also lets the kernel load others from there, as on any host.
load_modules() {
    printf '#!/bin/sh\nexec /sbin/modprobe -d "%s" "$@"\n' "$1" > modprobe
    chmod +x modprobe
    echo "$PWD/modprobe" > /proc/sys/kernel/modprobe
    ./modprobe --all bridge ext4 loop overlay veth
}

# make_root ROOT PROGRAM...: fills a new tmpfs with all that a node needs.
make_root() {
    mount --make-rprivate /
    mount -t tmpfs -o mode=755 none "$1"
    copy_programs "$@"
    cd "$1" || exit
    for applet in $(bin/busybox --list); do
        [ -e "bin/$applet" ] || bin/busybox ln -s busybox "bin/$applet"
    done
    mkdir -p dev etc/cni/net.d etc/containerd old opt/cni/bin proc root run sys tmp var/lib/kubelet var/log
    ln -s ../run var/run
    mv bin/bridge bin/host-local bin/loopback opt/cni/bin
    for directory in dev proc sys; do mount --rbind "/$directory" "$directory"; done
    mount -t cgroup2 none sys/fs/cgroup
    mount -t tmpfs -o mode=755 none run

    # The kubelet's volumes are on a disk, unless a pod asks for memory.
    truncate -s 256M disk
    mke2fs -q -t ext4 -O ^has_journal disk
    mount -o loop disk var/lib/kubelet
}

# make_images DIRECTORY IMAGE PAUSE_IMAGE: makes images.tar as `docker save` would, with the files of
# the directory in both images.
make_images() {
    mkdir -p "$1/etc" "$1/tmp"
    chmod 1777 "$1/tmp"
    ln -s busybox "$1/bin/sh"
    tar -C "$1" -cf layer.tar .
    format='{"os": "linux", "architecture": "'$(dpkg --print-architecture)'", "config": {"Env": ["PATH=/bin"]%s},
        "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}'
    digest=$(sha256sum layer.tar | cut -c 1-64)
    # Like the real pause program, this reaps orphans and ends at SIGTERM.
    pause=', "User": "65535:65535", "Entrypoint": ["sh", "-c", "trap exit TERM; sleep 1d & wait", "pause"]'
    # shellcheck disable=SC2059
    {
        printf "$format" "" "$digest" > image.json
        printf "$format" "$pause" "$digest" > pause.json
    }
    printf '[{"Config": "image.json", "RepoTags": ["%s"], "Layers": ["layer.tar"]},
        {"Config": "pause.json", "RepoTags": ["%s"], "Layers": ["layer.tar"]}]' "$2" "$3" > manifest.json
    tar -cf images.tar layer.tar image.json pause.json manifest.json
}

configure_node() {
    umount -l /old
    mount --make-rshared /
    ip link set lo up
    echo '127.0.0.1 localhost' > /etc/hosts
    echo 'nameserver 10.96.0.10' > /etc/resolv.conf
    printf '%s\n' root:x:0:0::/root:/bin/sh nobody:x:65534:65534::/:/bin/false > /etc/passwd
    echo '{"cniVersion": "0.4.0", "name": "pods", "plugins": [{
        "type": "bridge", "bridge": "cni0", "isGateway": true,
        "ipam": {"type": "host-local", "subnet": "10.88.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
    }]}' > /etc/cni/net.d/pods.conflist
    for cgroup in /sys/fs/cgroup /sys/fs/cgroup/kubepods /sys/fs/cgroup/kubepods/burstable; do
        mkdir -p $cgroup
        echo +cpu +cpuset +hugetlb +memory +pids > $cgroup/cgroup.subtree_control
    done
}

# Lists all but processes. Directories that every pod shares may stay, and have no id in their paths.
list_leftovers() {
    # The kubelet removes a pod's own cgroup, and the runtime must have emptied it.
    rmdir /sys/fs/cgroup/kubepods/burstable/pod* 2> /dev/null || :
    find /sys/fs/cgroup -mindepth 1 -type d ! -name kubepods ! -name burstable
    find /run '(' ! -type d -o -regex '.*[0-9a-f]\{32\}.*' ')' ! -name 'containerd.sock*'
    grep -E ' /(run|tmp|var/lib/containerd|var/lib/kubelet)/' /proc/mounts | grep -v ' /run/netns ' || :
    ip -o link | grep -vE '^[0-9]+: (lo|cni0):' || :
}
