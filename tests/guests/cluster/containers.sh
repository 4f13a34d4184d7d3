# shellcheck shell=sh
# Runs in the pods' containers.

# serve ADDRESS DIRECTORY
serve() {
    trap 'exit 0' TERM
    httpd -f -p "$1" -h "$2" &
    echo "serving $2"
    wait
}

# The init container. The page tells which pod has answered a request.
write_page() {
    echo "$(hostname) $VERSION" > /site/index.html
    echo "wrote the page"
}

# report_network OTHER_POD SERVICE: the addresses are IP addresses, since the cluster has no DNS.
report_network() {
    capture own_server wget -qO- http://127.0.0.1:8080
    capture other_pod wget -qO- "http://$1:8080"
    # The Service picks a pod at random. This many requests miss one of two pods once in 500 million runs.
    for _ in $(seq 30); do wget -qO- "http://$2" >> /tmp/pages; done
    capture service sort -u /tmp/pages
}

use_streams() {
    cat
    echo problem >&2
    exit 3
}

report_volumes() {
    capture from_init_container cat /site/index.html
    capture setting cat /settings/color
    capture setting_by_sub_path cat /etc/color
    capture memory_type stat -f -c %T /memory
    capture namespace cat /var/run/secrets/kubernetes.io/serviceaccount/namespace
    succeeds settings_are_writable touch /settings/new
}

write_note() {
    echo from the server > /memory/note
}

# The ephemeral container.
debug() {
    capture hostname hostname
    capture private_page wget -qO- http://127.0.0.1:9090/note
}
