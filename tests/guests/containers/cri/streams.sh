# shellcheck shell=sh

answer() {
    echo "got $1"
    echo "noted $1" >&2
}

answer_once() {
    read -r line
    answer "$line"
    exit 4
}

answer_until_end() {
    echo ready
    while read -r line; do answer "$line"; done
    exit 3
}

use_terminal() {
    trap 'exit 5' INT
    echo ready
    read -r line
    echo "got $line"
    until [ "$(stty size 2> /dev/null)" = "50 132" ]; do sleep 0.2; done
    sleep 1d &
    echo resized
    wait
}
