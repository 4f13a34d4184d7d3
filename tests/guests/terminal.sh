# shellcheck shell=sh

# The guest's side of `check_conversation`.
converse() {
    test -t 0
    test -t 1
    test -t 2
    echo "$TERM $(stty size)" > /dev/tty
    read -r line
    trap 'stty size; exec cat' WINCH
    echo "got $line" >&2
    while :; do sleep 0.1; done
}
