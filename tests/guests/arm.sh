# shellcheck shell=sh

# compress IMAGE: makes a gzipped copy, one with the header of EFI's unpacker, and one that is cut short.
compress() {
    gzip -1 < "$1" > gzipped
    head -c 1000000 gzipped > truncated
    for method in gzip zstd; do
        {
            # The compressed image is at offset 64.
            printf 'MZ\0\0zimg\100\0\0\0'; head -c 12 /dev/zero; printf %s $method; head -c 36 /dev/zero
            $method -1 < "$1"
        } > zboot-$method
    done
}

# Each line has a CPU's package, and the CPUs in its core.
report_topology() {
    for cpu in /sys/devices/system/cpu/cpu[0-9]; do
        report cpu "$(cd "$cpu/topology" && cat physical_package_id thread_siblings_list | xargs)"
    done
}

draw_later() {
    trap '' HUP PIPE
    # shellcheck disable=SC2016 # Perl expands these.
    setsid perl -e 'open(RANDOM, "<", "/dev/urandom"); syswrite(STDOUT, "\n"); sleep 3; sysread(RANDOM, $bytes, 16);
        open(DRAWN, ">", "/tmp/drawn"); print DRAWN unpack("H*", $bytes)' &
    wait
}
