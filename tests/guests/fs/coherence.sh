# shellcheck shell=sh

count_interrupts() {
    grep "$1-requests" /proc/interrupts | awk '{ print $2 }'
}

count_ticks() {
    awk '{ print int($1 * 250) }' /proc/uptime
}

walk_paths() {
    perl -e 'stat("/s/a/b/c") && stat("/s/link/b") && !stat("/s/a/missing") or die for 1..2000'
}

# Reports how many requests 6,000 path walks take once the caches are warm, and how many ticks.
measure_walks() {
    tag=$(grep -lx ringlet.0 /sys/fs/virtiofs/*/tag)
    device=$(basename "$(readlink "${tag%/tag}/device")")
    walk_paths
    interrupts=$(count_interrupts "$device")
    ticks=$(count_ticks)
    walk_paths
    report requests $(($(count_interrupts "$device") - interrupts))
    report ticks $(($(count_ticks) - ticks))
}

# A value is empty if its file is missing.
describe_tree() {
    cd /s/a || return
    report entries "$(echo *)"
    report mode_size_links "$(stat -c '%a %s %h' b/c 2> /dev/null)"
    report missing "$(cat missing 2> /dev/null)"
}

# Maps the version table's BAR, and tries to overwrite the root's versions with random bytes.
write_to_version_table() {
    for bar in /sys/bus/pci/devices/*/resource4; do
        # shellcheck disable=SC2016
        capture table env MMAP="$(x86_or_arm 9 222)" READ="$(x86_or_arm 0 63)" perl -e '
            open(F, "+<", $ARGV[0]) or die;
            $at = syscall($ENV{MMAP}, 0, 4096, 3, 1, fileno(F), 0);
            $at > 0 or die;
            $at += 16;
            $peek = sub { unpack("Q", unpack("P8", pack("Q", $at))) };
            $before = &$peek();
            open(Z, "<", "/dev/urandom");
            syscall($ENV{READ}, fileno(Z), $at, 8) == 8 or die;
            print $before > 0 && &$peek() == $before ? "unchanged" : "changed"' "$bar"
    done
}
