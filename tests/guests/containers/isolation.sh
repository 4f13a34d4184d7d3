# shellcheck shell=sh
# shellcheck disable=SC3045,SC3013 # BusyBox and dash have `ulimit -n` and `test -ef`.

make_files() {
    mkdir -p root/srv root/seeded/deep root/private root/opt/locked empty
    mkdir -p data/frozen data/hidden data/masked data/kept fixed/open open tools/below
    for name in data/.env data/socket data/fifo data/zero data/hidden/key data/masked/key \
        root/private/key root/srv/key; do
        echo secret > $name
    done
    echo seed > root/seeded/deep/file
    echo inside > root/srv/app.conf
    mkfifo fifo
    chmod 750 root/seeded
    ln -s /srv/../opt root/link
    mount -t tmpfs none tools/below
    for directory in tools tools/below; do cp /bin/busybox $directory/true; done
    ln -s true tools/link
    mount -t cgroup2 none /sys/fs/cgroup
    mount -t tmpfs none /tmp
}

# outcome NAME COMMAND...: reports how the command's output ends, which for an error is its errno's text.
outcome() {
    outcome_text=$(shift; "$@" 2>&1) || :
    outcome_text=${outcome_text##*
}
    report "$1" "${outcome_text##*: }"
}

# In the container.

probe_mounts() {
    outcome masked_files cat /data/.env /srv/key
    for directory in /private /data/hidden /data/masked; do
        outcome "masked_${directory##*/}" ls $directory
    done
    report bound_zero "$(head -c 2 /data/zero | xxd -p)"
    outcome bound_socket cat /data/socket
    succeeds fifo_target_is_visible test -f /data/fifo
    outcome write_root touch /new
    outcome write_nested_ro_volume touch /data/frozen/new
    outcome write_read_only_path touch /data/kept/new
    outcome write_ro_volume touch /fixed/new
    outcome write_writable touch /data/new /fixed/open/new /opt/made/here/new /seeded/new
    outcome run_noexec /tools/true
    outcome run_noexec_submount /tools/below/true
    outcome write_submount touch /tools/below/new
    outcome follow_symlink cat /tools/link
    ls /tools/below > /dev/null
    report submount_flags "$(grep ' /tools/below ' /proc/mounts | grep -o nosuid,nodev)"
    report propagation "$(grep ' /alone ' /proc/self/mountinfo | grep -o unbindable)"
    report root_propagation "$(awk '$5 == "/" { print $7 }' /proc/self/mountinfo)"
    report order "$(awk '$5 ~ /^.dev(.pts)?$/ { print $5 }' /proc/self/mountinfo | xargs)"
    outcome copied_up cat /seeded/deep/file
    outcome copied_up_mode stat -c %a /seeded
    outcome exceed_tmpfs fallocate -l 2000000 /seeded/big
}

open_kmsg() {
    mknod "/seeded/$$" c 1 11 && (: < "/seeded/$$")
}

# What `exec` must apply again.
probe_process() {
    succeeds open_denied_device open_kmsg
    outcome denied_syscall mkdir /data/directory
    succeeds allowed_argument kill -0 $$
    outcome denied_argument kill -USR1 $$
    outcome killing_syscall sh -c 'sh -c sync; echo $?'
    for field in CapPrm CapEff NoNewPrivs; do
        report $field "$(grep "^$field:" /proc/self/status | cut -f 2)"
    done
    outcome cwd pwd
    outcome open_files ulimit -n
    outcome pids_max cat /sys/fs/cgroup/pids.max
}

init() {
    probe_mounts
    probe_process
    report finished yes
    exec sleep 999
}

remount_and_touch() {
    mount -o "$1" "$2" || :
    touch "$2/new"
}

unmount_and() {
    umount "$2" || :
    "$@"
}

# With CAP_SYS_ADMIN, which under runc would undo the restrictions.
undo_restrictions() {
    outcome write_root remount_and_touch remount,rw /
    umount /data/frozen
    outcome write_nested_ro_volume touch /data/frozen/new
    outcome write_read_only_path remount_and_touch remount,bind,rw /data/kept
    outcome write_ro_volume remount_and_touch remount,bind,rw /fixed
    for file in /data/.env /data/socket /data/fifo /srv/key; do
        outcome "beneath_${file##*/}" unmount_and cat $file
    done
    for directory in /data/hidden /data/masked /private; do
        outcome "beneath_${directory##*/}" unmount_and ls $directory
    done
    outcome raise_limit sh -c 'echo max > /sys/fs/cgroup/pids.max'
}

# On the host.

namespaces_shared_by() {
    for kind in cgroup ipc mnt net pid uts; do
        if [ "$1/ns/$kind" -ef "$2/ns/$kind" ]; then printf '%s ' $kind; fi
    done
}

# probe_through_proc PID: what an engine finds through the PID of one of the container's processes.
probe_through_proc() {
    proc=/proc/$1
    root=$proc/root
    outcome file cat "$root/srv/app.conf"
    outcome masked_by_bind cat "$root/data/.env"
    outcome masked_directory cat "$root/private/key"
    succeeds masked_file_has_data test -s "$root/srv/key"
    succeeds host_root_is_visible test -e "$root/usr"
    succeeds host_root_is_above test -e "$root/../usr"
    echo copied > "$root/fixed/open/copy"
    outcome copied_into_volume cat open/copy
    rm open/copy
    outcome write_root touch "$root/srv/app.conf"
    outcome write_nested_ro_volume touch "$root/data/frozen/new"
    succeeds has_cwd test "$proc/cwd" -ef "$root/job/here"
    report environment "$(tr '\0' '\n' < "$proc/environ" | grep -vE '^(HOME|SHLVL|PWD)=' | xargs)"
    report command_line "$(xargs -0 < "$proc/cmdline")"
    report init_command_line "$(xargs -0 < "$root/proc/1/cmdline")"
    report shared_with_host "$(namespaces_shared_by "$proc" /proc/self)"
    report shared_with_init "$(namespaces_shared_by "$proc" "/proc/$(cat pid)")"
    report open_directories "$(for fd in "$proc"/fd/*; do test ! -d "$fd" || echo "$fd"; done)"
    outcome hostname nsenter --uts="$proc/ns/uts" hostname
    outcome cgroup cut -d : -f 3 "$proc/cgroup"
    outcome cpu_idle cat /sys/fs/cgroup/box/cpu.idle
}

# What only ringlet-oci refuses to an engine.
probe_view() {
    proc=/proc/$(cat pid)
    outcome run_guest_file nsenter --mount="$proc/ns/mnt" /bin/sh -c true
    report proc "$(cd "$proc/root/proc" && echo *)"
    outcome follow_exe cat "$proc/root/proc/1/exe"
    outcome write_guest_tmpfs touch "$proc/root/seeded/lost"
    outcome copy_guest_tmpfs cp -r "$proc/root/seeded" copy
}
