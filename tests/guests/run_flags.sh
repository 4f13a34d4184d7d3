# shellcheck shell=sh

prepare_shares() {
    umask 0
    mkdir -p project/app project/.git private
    echo secret | tee project/.env project/app/.env project/.git/config > private/key
    touch project/app/main
    ln -s .env project/to-env
    echo host > private/log
    echo first > private/conf
    ln -s conf private/link
}

# use_shares LOG
use_shares() {
    if [ -t 1 ]; then report is_terminal yes; fi
    report hostname "$(uname -n) $(cat /etc/hostname)"
    report tmpfs_kib $(($(stat -f -c '%b * %S / 1024' /scratch)))
    cp /bin/true /scratch
    cp /bin/true /bin2
    succeeds runs_in_scratch /scratch/true
    succeeds runs_in_bin2 /bin2/true

    cd /src || return
    report listed "$(find . -mindepth 1 | sort | xargs)"
    mv app moved
    succeeds reads_hidden sh -c 'cat .env || cat moved/.env || cat to-env || cat .git/config || ln .env copy'
    succeeds creates_hidden sh -c 'mkdir .git || touch .env || mv moved/main moved/.env'

    echo guest >> "$1"
    capture beside_log ls -A "${1%/*}"
    succeeds changes_conf sh -c 'echo guest > /etc/app.conf'
    seq 100000 > /scratch/numbers
    succeeds socket_echoes sh -c 'socat -t 100 - UNIX:/run/agent.sock < /scratch/numbers | cmp - /scratch/numbers'
    for _ in 1 2; do
        capture conf cat /etc/app.conf
        echo waiting
        read -r _
    done
    capture conf cat /etc/app.conf
    echo 'done'
}
