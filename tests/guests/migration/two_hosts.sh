# shellcheck shell=sh

# run_host HOST_KERNEL_TREE NUMBER RINGLET FLAGS...: on an emulated host, whose address ends in 1 and its number. Its API is
# at port 80.
run_host() {
    modprobe -d "$1" -a bridge virtio_net
    shift
    mount -t 9p -o trans=virtio,cache=mmap,msize=262144 shared /mnt
    ip link add bridge0 type bridge
    ip tuntap add tap0 mode tap
    for port in eth0 tap0; do ip link set $port up master bridge0; done
    ip address add "10.9.0.1$1/24" dev bridge0
    ip link set bridge0 up address "02:00:00:00:01:0$1"
    run=$(mktemp -d -p /dev/shm)
    strip -o "$run/ringlet" "$2"
    shift 2
    socat TCP-LISTEN:80,fork,reuseaddr "UNIX-CONNECT:$run/api,retry=600,interval=0.1" &
    cd /mnt || exit
    if [ $# -gt 0 ]; then
        "$run/ringlet" vm --api-socket "$run/api" "$@" --cmdline 'console=hvc0 loglevel=0 pci=noearly'
    fi
    while echo waiting; do "$run/ringlet" vm --api-socket "$run/api"; done
}
