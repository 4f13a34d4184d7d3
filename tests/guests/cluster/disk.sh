# shellcheck shell=sh
# Makes the disk that both nodes start from. Its /usr has only what this machine's /usr lacks.

# make_disk REPOSITORY FETCHED_TREE HOST_KERNEL_TREE
make_disk() {
    cp -a "$2/." root
    cp -a "$3/lib/modules" root/usr/lib
    for directory in dev etc proc root run sys tmp var/lib var/log opt/cni; do mkdir -p "root/$directory"; done
    for directory in bin lib64 sbin; do ln -s "usr/$directory" root; done
    ln -s ../run root/var/run
    ln -s /usr/lib/cni root/opt/cni/bin
    add_system_settings
    add_image "$1/tests/make-image"
    add_containerd_settings "$1/docs/kubernetes"
    add_kubernetes_settings
    add_systemd_units
    mke2fs -q -t ext4 -O ^has_journal -d root node.img 4G > /dev/null
    rm -r root
}

# install_ringlet SHIM GUEST_KERNEL
install_ringlet() {
    install -D -s -t root/usr/local/bin "$1"
    install -D "$2" root/usr/local/share/ringlet/vmlinux
}

add_system_settings() {
    # iptables is a link into this directory.
    cp -a /etc/alternatives root/etc
    printf '%s\n' root:x:0:0::/root:/bin/sh messagebus:x:100:100::/:/bin/false > root/etc/passwd
    printf '%s\n' root:x:0: messagebus:x:100: > root/etc/group
    echo 127.0.0.1 localhost > root/etc/hosts
    touch root/etc/resolv.conf
}

# The one image. Its default command makes it do for a pod's pause container too.
add_image() {
    mkdir -p layer/bin layer/tmp
    cp /bin/busybox layer/bin
    for program in $(busybox --list | grep -vx busybox); do ln -s busybox "layer/bin/$program"; done
    cp containers.sh layer
    tar -C layer -cf layer.tar .
    "$1" image '{"Env": ["PATH=/bin"], "Cmd": ["sleep", "1000000"]}' layer.tar
    tar -C image -cf root/image.tar blobs index.json oci-layout
}

# The manual's files, and what a node without a registry or AppArmor's tools needs besides.
add_containerd_settings() {
    install -D -m 644 -t root/etc/systemd/system/containerd.service.d "$1/containerd-ringlet.conf"
    install -D -m 644 "$1/containerd.toml" root/etc/containerd/config.toml
    cat >> root/etc/containerd/config.toml << 'END'

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:latest"
disable_apparmor = true
END
}

add_kubernetes_settings() {
    install -D -t root/etc/kubernetes kubeconfig
    cat > root/etc/kubernetes/kubelet.yaml << 'END'
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: { anonymous: { enabled: true }, webhook: { enabled: false } }
authorization: { mode: AlwaysAllow }
# An emulated node is slow. It would miss the short deadline for starting to watch a ConfigMap.
runtimeRequestTimeout: 10m
configMapAndSecretChangeDetectionStrategy: Get
# Watching the use of memory and disks would take much of its CPU.
evictionHard: {}
localStorageCapacityIsolation: false
volumeStatsAggPeriod: -1s
nodeStatusUpdateFrequency: 30s
END
}

# systemd gets only these units, and none of those that would set up a real machine.
add_systemd_units() {
    units=root/etc/systemd/system
    mkdir "$units/service.d"
    cp /lib/systemd/system/containerd.service "$units"
    cp root/usr/lib/systemd/system/dbus.service root/usr/lib/systemd/system/dbus.socket "$units"
    printf '[Unit]\nDescription=Nothing\n' | tee "$units/sysinit.target" > "$units/basic.target"
    printf '[Unit]\nWants=dbus.service kubelet.service kube-proxy.service\n' > "$units/default.target"
    printf '[Service]\nStandardOutput=append:/var/log/node.log\nTimeoutStartSec=infinity\n' \
        > "$units/service.d/test.conf"
    echo 'PassEnvironment=GOGC GODEBUG' >> "$units/service.d/test.conf"
    cat > "$units/kubelet.service" << 'END'
[Unit]
Requires=containerd.service
After=containerd.service dbus.service
[Service]
ExecStart=/bin/sh -e /node.sh run_kubelet
END
    printf '[Service]\nExecStart=/bin/sh -e /node.sh run_kube_proxy\n' > "$units/kube-proxy.service"
}
