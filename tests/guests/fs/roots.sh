# shellcheck shell=sh

make_root() {
    mkdir -p root/bin root/opt/app/data root/others
    cp /bin/busybox root/bin
    for program in sh cat ls stat grep; do
        ln -s busybox "root/bin/$program"
    done
    seq -f root/others/%g 80 | xargs touch
}

add_old_files() {
    cd root/opt || return
    for name in replaced rewritten open deleted kind app/file; do
        echo old > "$name"
    done
    ln -s replaced link
}

# Changes files in each way that a package upgrade does.
upgrade_files() {
    cd root/opt || return
    for name in replaced open; do
        echo new-and-longer > new
        mv new "$name"
    done
    echo rewritten > rewritten
    rm deleted kind
    mkdir kind
    echo inside > kind/file
    echo added > added
    ln -sfn rewritten link
    mv app old-app
    mkdir app
    echo upgraded > app/file
}

# Reports the contents of each file, or the error, under the file's path.
read_files() {
    for path in "$@"; do
        report "$path" "$(cat "$path" 2>&1)"
    done
}

describe_mounts() {
    read_files /opt/app/data/file /s/a/b/file
    capture app ls /opt/app
}
