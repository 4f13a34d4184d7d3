# shellcheck shell=sh

note_start_and_serve() {
    echo start | tee -a /starts >> /data/starts
    serve_echo
}

# The orphan has its own session and holds none of the container's streams.
leave_orphan() {
    (setsid sleep 7777 > /dev/null 2>&1 &)
    idle
}

look_at_processes() {
    capture init xargs -0 echo < /proc/1/cmdline
    capture all ps
}

debug() {
    look_at_processes
    capture targets_note cat /proc/1/root/tmp/note
    succeeds has_own_note test -e /tmp/note
}
