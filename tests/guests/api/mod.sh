# shellcheck shell=sh

# Makes known traffic, prints the card's MAC address, waits for the power button, and then resets
# at the next line of input. The card must be up.
make_traffic_and_await_button() {
    ping -c 1 -s 1000 10.9.0.1 > /dev/null
    ip link set eth0 down
    dd if=/dev/zero of=/dev/vda bs=8k count=3 oflag=direct 2> /dev/null
    exec 3< /dev/input/event0
    cat /sys/class/net/eth0/address
    # One input event has 24 bytes.
    head -c 24 <&3 > /dev/null
    echo pressed
    read -r _
    reboot -f
}
