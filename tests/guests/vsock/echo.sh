# shellcheck shell=sh

# Echoes on a connection to the host, and on each connection from the host. It logs "listening".
echo_both_ways() {
    socat -t 600 -b 100000 VSOCK-CONNECT:2:7000 EXEC:/bin/cat &
    socat -t 600 -b 100000 -d -d VSOCK-LISTEN:52,fork EXEC:/bin/cat 2>&1
}
