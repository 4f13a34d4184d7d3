# shellcheck shell=sh

# Leaves a process asleep on a timer of more than eight hours.
start_long_timer() {
    dmesg --clear
    sleep 30000 > /dev/null 2>&1 &
    clock_nanosleep=$(x86_or_arm 230 115)
    until grep -q "^$clock_nanosleep " /proc/$!/syscall; do :; done
}

# Answers each line with the clocks. After an empty line, prints the kernel's log.
report_clocks() {
    echo ready
    while read -r line && [ "$line" ]; do
        sleep 0.1
        capture uptime_on_cpu0 taskset 1 cut -d ' ' -f 1 /proc/uptime
        capture uptime_on_cpu1 taskset 2 cut -d ' ' -f 1 /proc/uptime
        capture wall_time date +%s
        echo reported
    done
    dmesg
}

# On an emulated host: boot_and_save RINGLET ARGS... It saves the VM once the file `enough` exists.
boot_and_save() {
    sleep 5
    exec 3<&0
    "$@" <&3 &
    until [ -e enough ]; do sleep 0.2; done
    "$1" ctl --api-socket /dev/shm/api pause
    "$1" ctl --api-socket /dev/shm/api snapshot saved
    "$1" ctl --api-socket /dev/shm/api shutdown-vmm
    wait
    cut -d ' ' -f 1 /proc/uptime
}

# On an emulated host: restore RINGLET
restore() {
    cut -d ' ' -f 1 /proc/uptime
    exec "$1" vm --restore source_url=saved
}
