# shellcheck shell=sh
# Runs on a node, which is an emulated host. Node N has the address 10.10.0.N and the pods 10.244.N.0/24.

# boot HOST_KERNEL_TREE CGROUP_DRIVER NUMBER: moves to the node's own disk, so that nothing can
# change the real machine's files.
boot() {
    modprobe -d "$1" -a virtio_blk crc32c_generic ext4 overlay
    shift
    root=/dev/shm/root
    mkdir $root
    mount -t ext4 /dev/vda $root
    # With no upper layer, this is read-only.
    mount -t overlay -o lowerdir=$root/usr:/usr none $root/usr
    mount -t proc none $root/proc
    mount -t sysfs none $root/sys
    mount -t cgroup2 none $root/sys/fs/cgroup
    mount -t devtmpfs none $root/dev
    mount -t devpts -o ptmxmode=666 none $root/dev/pts
    mount -t tmpfs none $root/dev/shm
    mount -t tmpfs -o mode=755 none $root/run

    # The kernel runs this in the old root whenever it needs a module.
    printf '#!/bin/sh\nexec /usr/sbin/chroot %s /sbin/modprobe "$@"\n' $root > /dev/shm/modprobe
    chmod +x /dev/shm/modprobe
    echo /dev/shm/modprobe > /proc/sys/kernel/modprobe

    cd $root || exit
    exec env -i PATH=/usr/local/bin:/usr/bin:/usr/sbin unshare --mount \
        sh -ec 'pivot_root . tmp; umount --lazy /tmp; exec sh -e /node.sh run_node "$@"' sh "$@"
}

# run_node CGROUP_DRIVER NUMBER: logs to standard error, and runs each line of input as a command.
run_node() {
    spare_the_cpu
    busybox hostname "$1"
    tr -d - < /proc/sys/kernel/random/uuid > /etc/machine-id
    join_network "$2"
    printf 'cgroupDriver: %s\n' "$1" >> /etc/kubernetes/kubelet.yaml
    touch /var/log/node.log
    tail -f /var/log/node.log >&2 &
    dmesg --follow --level emerg,alert,crit,err,warn >&2 &
    "start_with_$1" >> /var/log/node.log 2>&1 &
    while read -r command; do
        eval "$command"
        echo end of output
    done
}

# Go's short sleeps, its garbage collector and its signals are costly on an emulated CPU.
spare_the_cpu() {
    echo 4000000 > /proc/$$/timerslack_ns
    export GOGC=800 GODEBUG=asyncpreemptoff=1
}

join_network() {
    modprobe -a virtio_net br_netfilter nf_conntrack
    echo 1 > /proc/sys/net/ipv4/ip_forward
    ip link set lo up
    ip link set eth0 up
    ip address add "10.10.0.$1/24" dev eth0
    ip route add default via 10.10.0.254
    other=$((3 - $1))
    ip route add "10.244.$other.0/24" via "10.10.0.$other"
    mkdir -p /etc/cni/net.d
    cat > /etc/cni/net.d/pods.conflist << END
{
  "cniVersion": "1.0.0",
  "name": "pods",
  "plugins": [{
    "type": "bridge", "isDefaultGateway": true, "hairpinMode": true,
    "ipam": { "type": "host-local", "subnet": "10.244.$1.0/24" }
  }]
}
END
}

start_with_cgroupfs() {
    mount --make-rshared /
    sed -i 's/SystemdCgroup = true/SystemdCgroup = false/' /etc/containerd/config.toml
    env "$(sed -n 's/^Environment=//p' /etc/systemd/system/containerd.service.d/*)" containerd &
    run_kube_proxy &
    await -S /run/containerd/containerd.sock
    run_kubelet
}

# systemd must be PID 1, so it gets a PID namespace.
start_with_systemd() {
    for directory in system system-generators; do mount -t tmpfs none /usr/lib/systemd/$directory; done
    exec unshare --pid --fork --mount-proc \
        sh -ec 'mount --make-rshared /; container=other exec /lib/systemd/systemd --log-target=kmsg'
}

run_kubelet() {
    ctr --namespace k8s.io --connect-timeout 10m image import --base-name localhost/busybox /image.tar
    # Gathering statistics at the default rate would take much of an emulated CPU.
    exec kubelet --config /etc/kubernetes/kubelet.yaml --kubeconfig /etc/kubernetes/kubeconfig \
        --housekeeping-interval 10m
}

run_kube_proxy() {
    exec kube-proxy --kubeconfig /etc/kubernetes/kubeconfig --cluster-cidr 10.244.0.0/16
}

# The commands that the test sends.

# The pods' addresses to which kube-proxy forwards the Service `web`.
list_endpoints() {
    iptables-save -t nat | sed -n 's|.*"default/web".* --to-destination \(.*\):.*|\1|p'
}

# report_cgroup PATH
report_cgroup() {
    capture populated sed -n 's/^populated //p' "/sys/fs/cgroup/$1/cgroup.events"
    capture memory_limit cat "/sys/fs/cgroup/$1/memory.max"
}

# All that the node still has of any pod.
list_leftovers() {
    # containerd 1.6 sometimes leaves runc's shim behind, so that one doesn't count.
    pgrep -a -r D,R,S,T 'containerd-shim|ringlet|httpd' | grep -v shim-runc || :
    find /sys/fs/cgroup -type d -name '*pod????????[-_]*' 2> /dev/null || :
    grep -E 'kubelet/pods|/run/containerd|netns/' "/proc/$(pgrep -x kubelet)/mounts" || :
    ip -brief link show type veth
}
