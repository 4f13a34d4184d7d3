# shellcheck shell=sh

# Echoes on a TCP connection, and then sends and receives bulk traffic.
exchange_traffic() {
    mount_host
    join_tap
    nic=/sys/class/net/eth0
    capture mtu cat $nic/mtu
    capture queues ls $nic/queues
    capture features cut -c 1-16 $nic/device/features
    echo connecting
    ping -c 1 -s 20000 10.9.0.1 > /dev/null
    hosts socat -t 600 TCP:10.9.0.1:7000 EXEC:/bin/cat

    hosts iperf3 -c 10.9.0.1 -n 8M --parallel 4 > /dev/null
    echo sent
    read -r _
    hosts iperf3 -c 10.9.0.1 -n 8M --parallel 4 --reverse > /dev/null
    report mean_frame $(($(cat $nic/statistics/rx_bytes) / $(cat $nic/statistics/rx_packets)))
    echo received
}

# On the host: runs a command with an fd of tap0 in place of the word DESCRIPTOR. The ioctl is
# TUNSETIFF, for a tap with virtio headers and no packet information.
with_tap_open() {
    exec perl -e '$^F = 99; open(my $tap, "+<", "/dev/net/tun") or die;
        ioctl($tap, 0x400454ca, my $request = pack("Z16 s x22", "tap0", 0x5002)) or die;
        s/DESCRIPTOR/fileno($tap)/e for @ARGV; exec @ARGV' "$@"
}

# On the host, in its own namespaces: 192.0.2.1 plays a remote server and the name server.
fake_outside_world() {
    ip address add 192.0.2.1/32 dev lo
    echo nameserver 192.0.2.1 > resolv.conf
    mount --bind resolv.conf /etc/resolv.conf
}

use_user_network() {
    read -r _ server < /etc/resolv.conf
    capture dns_reply bash -c "exec 3<> /dev/udp/$server/53; echo question >&3; head -c 7 <&3"
    succeeds reached_hosts_loopback socat -u /dev/null TCP:10.0.2.2:7001,connect-timeout=2
    echo connecting
    socat -t 600 TCP:192.0.2.1:7000 EXEC:cat
    socat -d -d -t 600 TCP-LISTEN:80 EXEC:cat 2>&1 | (grep -m 1 listening; cat > /dev/null)
}
