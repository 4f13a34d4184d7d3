# shellcheck shell=sh

# In the container, and on the host.

# Leaves out what differs between two kernels, or with time: indexes, peers and link-local addresses.
describe_network() {
    $IP -brief address | grep -v '^ringlet' | grep / | sed 's/@[a-z0-9]*//; s/ fe80[^ ]*//' | awk '{ $2 = ""; print }'
    for family in -4 -6; do
        $IP $family route show table all | grep -vE 'table local|fe80::/64'
        $IP $family rule
    done
    $IP neighbour show nud permanent | sort
}

# In the container.

IP=/usr/bin/ip

serve() {
    /usr/bin/socat TCP-LISTEN:7001,bind=127.0.0.1,fork PIPE &
    /usr/bin/socat TCP-LISTEN:7002,bind=10.9.0.2,fork PIPE &
    /usr/bin/socat UDP-LISTEN:7003 PIPE &
    until [ "$(netstat -ltun | grep -c :700)" = 3 ]; do sleep 0.1; done
    echo ready
    wait
}

reach_first_network() {
    ping -c 1 10.8.0.1
    ping -c 1 fd00:9::1
    if ping -c 1 10.66.0.1 2>&1; then exit 1; fi
}

reach_second_network() {
    ping -c 1 10.7.0.1
}

# On the host.

prepare_host() {
    for program in /usr/bin/ip /usr/bin/socat; do
        for file in $program $(ldd $program | grep -o '/[^ ]*'); do install -D "$file" "root$file"; done
    done
    mount -t cgroup2 none /sys/fs/cgroup
    ip link set lo up
    ip address add 10.8.0.1/32 dev lo
    ip address add 10.66.0.1/32 dev lo
}

describe_namespace() {
    IP='ip -n pod'
    describe_network
}

# The address has no route to its network, so only `onlink` reaches the gateway.
make_network() {
    ip netns add pod
    ip link add veth0 up address 02:00:00:00:00:01 type veth peer first netns pod
    ip address add 10.9.0.1/24 dev veth0
    ip address add fd00:9::1/64 dev veth0 nodad
    ip -n pod -batch - << END
link set lo up
link set first up mtu 1400
address add 10.9.0.2/24 dev first noprefixroute
address add fd00:9::2/64 dev first nodad
route add default via 10.9.0.1 dev first onlink
route add 10.50.0.0/16 dev first metric 77 mtu 1300
route add blackhole 10.66.0.0/16
route add unreachable fd00:66::/32
route add 10.51.0.0/16 dev first table 7
rule add from 10.51.0.0/16 lookup 7
neighbour add 10.9.0.1 lladdr 02:00:00:00:00:01 dev first
END
}

add_second_network() {
    ip link add veth1 up type veth peer later netns pod
    ip address add 10.7.0.1/24 dev veth1
    ip -n pod -batch - << END
address add 10.7.0.2/24 dev later
link set later up
route add 10.52.0.0/16 via 10.7.0.1
route add 10.53.0.0/16 nexthop via 10.7.0.1 nexthop via 10.7.0.3
neighbour add 10.7.0.9 lladdr 02:00:00:00:00:09 dev later
END
}

remove_settings() {
    ip link delete veth1
    ip -n pod route delete blackhole 10.66.0.0/16
    ip -n pod rule delete from 10.51.0.0/16
}
