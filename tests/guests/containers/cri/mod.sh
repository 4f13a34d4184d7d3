# shellcheck shell=sh
# Functions that the containers of every scenario have.

idle() {
    trap 'echo leaving; exit 9' TERM
    sleep 1d &
    echo ready
    wait
}

await_port() {
    until netstat -ltn | grep -q ":$1 "; do sleep 0.1; done
}

serve_echo() {
    nc -ll -p 80 -e /bin/busybox cat &
    await_port 80
    idle
}

# ask_echo_server ADDRESS
ask_echo_server() {
    # Debian 12's passt loses a server's FIN that comes right after its data, if the client has sent its own.
    # shellcheck disable=SC2094 # The input lasts until the answer has come.
    { echo hello; await -s /tmp/answer; } | nc "$1" 80 > /tmp/answer
    cat /tmp/answer
    rm /tmp/answer
}

# write FILE WORD
write() {
    echo "$2" > "$1"
}
