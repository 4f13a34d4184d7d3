# shellcheck shell=sh

report_machine() {
    for file in product_serial product_uuid chassis_asset_tag; do capture $file cat /sys/class/dmi/id/$file; done
    report serial "$(cat /sys/block/vda/serial)"
    capture segments cat /sys/block/vda/queue/max_segments
    report address_bits "$(awk '/address sizes/ { print $4 }' /proc/cpuinfo)"
    ip address add 10.9.0.2/24 dev eth0
    ip link set eth0 up
    succeeds ping ping -c 1 10.9.0.1
    report host_mac "$(awk '/10.9.0.1/ { print $4 }' /proc/net/arp)"
}

# Feeds the watchdog for longer than its timeout, and then stops.
starve_watchdog() {
    watchdog -F -T 3 -t 500ms /dev/watchdog &
    sleep 5
    echo fed
    kill -KILL $!
    sleep 999
}

# await_size "ROWS COLUMNS"
await_size() {
    until [ "$(stty size < /dev/hvc0)" = "$1" ]; do sleep 0.1; done
}

# Reports how many hundredths of a second a command takes.
report_time() {
    read -r start _ < /proc/uptime
    (shift; "$@") > /dev/null 2>&1
    read -r end _ < /proc/uptime
    report "$1" $((${end%.*}${end#*.} - ${start%.*}${start#*.}))
}

read_both_disks() {
    dd if=/dev/vda of=/dev/null bs=64k iflag=direct &
    dd if=/dev/vdb of=/dev/null bs=64k iflag=direct
    wait $!
}

report_limited_times() {
    report_time group read_both_disks
    report_time daemon dd if=/dev/vdc of=/dev/null bs=4k count=22 iflag=direct
    dd if=/dev/vdd of=/dev/null bs=4k count=50 iflag=direct status=none
    ip address add 10.8.0.2/24 dev eth0
    ip address add 10.9.0.2/24 dev eth1
    for card in eth0 eth1; do ip link set $card up; done
    report_time network ping -A -c 22 10.8.0.1
    report_time network_daemon ping -A -c 22 10.9.0.1
}
