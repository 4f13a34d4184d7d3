# shellcheck shell=sh

# report_identity PROCESS
report_identity() {
    awk '/^(Uid|Gid|Groups|CapEff|CapBnd|NoNewPrivs|Seccomp):/ { $1 = $1; sub(/: ?/, "="); print }' \
        "/proc/$1/status"
}

try_privileges() {
    # Any user may write to /tmp, unless the root is read-only.
    succeeds write_to_root touch /tmp/new
    succeeds mount mount -t tmpfs none /tmp
    succeeds set_sysctl write /proc/sys/net/ipv4/tcp_keepalive_time 77
    succeeds add_address ip address replace 10.7.0.1/32 dev lo
    succeeds open_kernel_log head -c 0 /dev/kmsg
    succeeds read_masked_file grep . /proc/interrupts
    # Any user may turn address randomization off, but the default seccomp profile denies that.
    succeeds fix_addresses linux64 -R true
}

report_everything() {
    report_identity self
    try_privileges
}
