# shellcheck shell=sh

# The writer of `protection` leaves its own two values in /tmp/drawn.
report_randomness() {
    capture new_process_random od -An -N16 -tx8 /dev/urandom
    await -s /tmp/drawn
    cat /tmp/drawn
    # This fails if the VMs share their memory.
    mkdir /tmp/only-here
}

# Waits until a command that spanned the snapshot has lost its input, and Linux has reseeded.
await_clone_effects() {
    await -e /tmp/cut
    until dmesg | grep -q 'machine fork'; do sleep 0.1; done
}
