# shellcheck shell=sh

prepare() {
    echo on disk > /disk/note
    echo in memory > /memory/note
    capture hostname hostname
}

serve() {
    echo starting >&2
    echo from the server > /dev/shm/note
    echo served > /dev/termination-log
    # syslogd binds its socket where this link leads, and keeps its log in System V shared memory.
    ln -s /disk/socket /dev/log
    syslogd -n -C &
    httpd -f -p 127.0.0.1:8080 -h /memory &
    await -S /disk/socket
    await_port 8080
    serve_echo
}

look_around() {
    capture hostname hostname
    capture network_sysctl cat /proc/sys/net/ipv4/tcp_keepalive_time
    capture ipc_sysctl cat /proc/sys/kernel/shm_rmid_forced
    capture from_init cat /disk/note /memory/note
    capture shm cat /dev/shm/note
    capture page wget -q -O - 127.0.0.1:8080/note
    capture token cat /var/run/secrets/kubernetes.io/serviceaccount/token
    capture hosts cat /etc/hosts
    capture name_server grep nameserver /etc/resolv.conf
    report variable "$KUBERNETES_SERVICE_HOST"
    capture init xargs -0 echo < /proc/1/cmdline
    succeeds sees_httpd sh -c 'ps | grep "[h]ttpd -f"'
    for namespace in ipc net pid; do
        capture $namespace readlink /proc/self/ns/$namespace
    done
}

log_through_socket() {
    ln -s /disk/socket /dev/log
    logger "$1"
}

fail() {
    echo output
    echo error >&2
    exit 4
}
