# shellcheck shell=sh

# Copies its input to its output and to a file. The status 7 shows that the host has SVM and KVM.
pass_streams() {
    tee made
    cat given >&2
    echo "$PASSED" >&2
    test -c /dev/kvm && grep -qw svm /proc/cpuinfo && exit 7
}

# Uses what QEMU's 9p lacks: hard links, FIFOs, sockets and locks.
use_share() {
    echo one > a
    ln a b
    rm a
    capture hard_link cat b
    mkfifo pipe
    echo two > pipe &
    capture fifo cat pipe
    perl -MIO::Socket::UNIX -e '$listener = IO::Socket::UNIX->new(Local => "socket", Listen => 1) or die;
        IO::Socket::UNIX->new(Peer => "socket") or die; print "socket=connected\n"'
    succeeds took_hosts_lock flock -n lock true
    chmod 4755 b
    capture mode stat -c %a b
    exec 3< b
    flock 3
    echo ready
    read -r _
    cat b
}

# Sets `sent` and `received` to the byte counts of the serial console.
count_console_bytes() {
    counts=$(sed -n 's/^0:.* tx:\([0-9]*\) rx:\([0-9]*\).*/\1 \2/p' /proc/tty/driver/serial)
    sent=${counts% *}
    received=${counts#* }
}

watch_silent_console() {
    count_console_bytes
    sent_before=$sent
    received_before=$received
    for _ in $(seq 100); do
        sleep 0.5
        count_console_bytes
        [ $((received - received_before)) -lt 3 ] || break
    done
    report received $((received - received_before))
    report sent $((sent - sent_before))
}
