# shellcheck shell=sh

# The program under test. Its kernel is built already, and asking apt whether that is current takes
# long on an emulated host.
ringlet() {
    if [ "$*" = 'kernel build' ]; then echo "$KERNEL"; else "$PROGRAM" "$@"; fi
}

check_disk() {
    succeeds "$1_is_clean" e2fsck -fn "$1.raw"
    capture "$1_note" debugfs -R 'cat /note' "$1.raw" 2> /dev/null
}
