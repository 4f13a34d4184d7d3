# shellcheck shell=sh
# Functions that every script of the guest tests has. Scripts run under `sh -e`, in dash or BusyBox.

# report NAME VALUE...: prints NAME=VALUE, once for each line of the value.
report() {
    report_name=$1
    shift
    report_rest="$*
"
    while [ -n "$report_rest" ]; do
        printf '%s=%s\n' "$report_name" "${report_rest%%
*}"
        report_rest=${report_rest#*
}
    done
}

# capture NAME COMMAND...: reports the command's output, and fails if the command does.
capture() {
    capture_output=$(shift; "$@")
    report "$1" "$capture_output"
}

# succeeds NAME COMMAND...: reports yes or no, and discards what the command prints.
succeeds() {
    if (shift; "$@") > /dev/null 2>&1; then report "$1" yes; else report "$1" no; fi
}

# await EXPRESSION...: waits until `test` finds the expression true.
await() {
    until test "$@"; do sleep 0.1; done
}

# x86_or_arm WORD WORD: prints the one for this machine.
x86_or_arm() {
    if [ "$(uname -m)" = x86_64 ]; then echo "$1"; else echo "$2"; fi
}

serial_port() {
    x86_or_arm /dev/ttyS0 /dev/ttyAMA0
}

# Reports each virtio device's id and feature bits, for `Guest::assert_virtio_devices`.
report_virtio_devices() {
    for virtio_device in /sys/bus/virtio/devices/*; do
        read -r virtio_id < "$virtio_device/device"
        read -r virtio_features < "$virtio_device/features"
        report virtio "$virtio_id $virtio_features"
    done
}
