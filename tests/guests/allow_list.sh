# shellcheck shell=sh

# On the host, in its own namespaces. The tap is there for its link-local address.
add_addresses() {
    for address in 192.0.2.1 192.0.2.10 192.0.2.40 192.0.2.66 2001:db8::10 2001:db8::66; do
        ip address add $address dev lo
    done
    ip tuntap add tap0 mode tap
    ip address add fe80::5/64 dev tap0 nodad
    ip link set tap0 up
    printf 'nameserver 192.0.2.1\nsearch corp.test\n' > resolv.conf
    mount --bind resolv.conf /etc/resolv.conf
}

# probe HOST:PORT...: reports whether each says hello.
probe() {
    for target; do
        # shellcheck disable=SC2016
        succeeds "$target" bash -c 'read -rn 5 word < "/dev/tcp/$0/$1"; [ "$word" = hello ]' \
            "${target%:*}" "${target##*:}"
    done
}

echo_one_datagram() {
    # shellcheck disable=SC2016
    perl -MSocket -e '$| = 1; socket(S, PF_INET, SOCK_DGRAM, 0); bind(S, sockaddr_in(53, INADDR_ANY)) or die;
        print "listening\n"; my $client = recv(S, my $data, 99, 0); send(S, $data, 0, $client) or die'
}

# Older versions of passt refuse a connection in a way that Linux ignores, hence the timeout.
probe_ipv6_gateway() {
    succeeds reached_hosts_loopback socat -u /dev/null 'TCP:[fd72:696e:676c::2]:80,connect-timeout=2'
}
