# shellcheck shell=sh

talk() {
    echo ready
    await -e /signs/down
    echo while down
    touch /signs/talked
    await -e /signs/up
    echo afterwards
    sleep 1d
}

quit() {
    echo ready
    await -e /signs/down
    touch /signs/quitting
    exit 4
}
