# shellcheck shell=sh disable=SC2016

# Each machine's name and state.
states() {
    ringlet ps | sed -nE 's/^([a-z]+) +([a-z]+( \([0-9]+\))?) .*/\1 \2/p'
}

# status NAME COMMAND...
status() {
    if (shift; "$@") 2> /dev/null; then report "$1" 0; else report "$1" $?; fi
}

# await_log MACHINE LINE
await_log() {
    until ringlet logs "$1" 2> /dev/null | grep -qx "$2"; do sleep 0.2; done
}

# Some files that the guest has copied up, after others that take the node ids which those once had.
describe_root() {
    ringlet exec dev sh -c 'cksum /usr/share/base-files/* /usr/share/common-licenses/*'
}

live_through_a_life() {
    main='trap "echo stopping; exit 3" TERM; echo >> /boots; echo complaint >&2
        echo boot $(wc -l < /boots); sleep 1000 & wait'
    # The substitution ends only if the machine keeps none of the caller's pipes.
    report name "$(run --name dev --detach -e A=one -w /usr -- sh -c "$main" 2>&1 3>&1)"
    await_log dev 'boot 1'
    ringlet exec dev -- sh -c 'mkdir /srv; echo note > /srv/note; touch /usr/share/common-licenses/*'
    describe_root > before
    report exec "$(echo input | ringlet exec -w /srv dev sh -c 'echo $(cat) $PWD $A')"
    status exec_status ringlet exec dev sh -c 'exit 7'
    status missing_status ringlet exec dev missing
    status timeout_status ringlet exec --timeout 0.1 dev sleep 1000
    capture running states

    ringlet stop --timeout 100 dev
    capture stopped states
    ringlet start dev
    await_log dev 'boot 2'
    capture kept ringlet exec dev sh -c 'echo $(cat /srv/note) $(wc -l < /boots)'
    succeeds root_is_same test "$(describe_root)" = "$(cat before)"
    capture hosts_lines ringlet exec dev grep -c ringlet /etc/hosts
    report stdout "$(ringlet logs dev 2> errors)"
    capture stderr cat errors
    ringlet logs --follow dev > followed 2> /dev/null &
    ringlet stop --timeout 100 dev
    wait
    capture followed tail -n 1 followed
}

describe_tree() (
    cd "$1" || exit
    find . ! -type l -printf '%p %y %m %T@\n' -o -printf '%p %l\n' | sort
    find . -type f -exec cksum {} + | sort
)

copy_both_ways() {
    mkdir -p tree/sub tree/empty
    cp large tree/sub
    echo odd > "tree/$(printf 'a: b\n\377')"
    install -m 700 /dev/null tree/file
    ln -s /nowhere tree/link
    touch -d @1234567890.5 tree/sub/large tree/empty
    run --name box -d > /dev/null

    ringlet cp tree box:/tmp
    ringlet cp box:/tmp/tree back
    succeeds round_trip_is_same test "$(describe_tree tree)" = "$(describe_tree back)"
    ringlet cp tree/file box:tmp/renamed
    ringlet exec box sh -c 'cd /tmp/tree; rm -r empty link a*'
    ringlet cp box:/tmp/tree/. flat
    ringlet cp flat/. box:/tmp
    capture in_guest ringlet exec box ls /tmp

    # What the guest has must not reach outside the destination, or gain a privilege.
    echo untouched > outside
    mkdir -p target/evil elsewhere
    ln -s "$PWD/outside" target/evil/private
    ringlet exec box sh -c 'mkdir /evil; cd /evil; mkfifo fifo
        install -m 4755 /dev/null setuid; install -m 600 /etc/hostname private'
    report warning "$(ringlet cp box:/evil target 2>&1)"
    report modes "$(stat -c %a target/evil/setuid) $(stat -c %a target/evil/private)"
    ln -s "$PWD/elsewhere" target/evil/directory
    ringlet exec box sh -c 'mkdir /evil/directory; touch /evil/directory/file'
    ringlet cp box:/evil target 2> /dev/null || true
    succeeds wrote_through_link test -e elsewhere/file
    capture outside cat outside

    ringlet stop box
    echo late > late
    ringlet cp late box:/
    ringlet start box
    capture while_stopped ringlet exec box cat /late
}

# tell MACHINE LINE: has the command of fork_a_machine count, and waits until it has printed LINE.
tell() {
    ringlet exec "$1" sh -c 'echo > /dev/shm/fifo'
    await_log "$1" "$2"
}

fork_a_machine() {
    main='mkfifo /dev/shm/fifo; while read -r _; do echo $((count += 1)); done <> /dev/shm/fifo'
    run --name original -d --memory 256M -- sh -c "$main" > /dev/null
    ringlet exec original sh -c 'echo in memory > /dev/shm/note; echo on disk > /note
        sync; echo 1 > /proc/sys/vm/drop_caches; until [ -p /dev/shm/fifo ]; do sleep 0.1; done'
    tell original 1
    ringlet fork original copy
    tell original 2
    tell copy 2
    tell copy 3
    for name in original copy; do
        capture "${name}_log" ringlet logs $name
        ringlet exec $name sh -c "echo $name >> /note; head -c 16 /dev/urandom" > $name.random
        capture "${name}_files" ringlet exec $name cat /dev/shm/note /note
    done
    succeeds drew_the_same_bytes cmp original.random copy.random

    ringlet rm --force original
    ringlet stop copy
    ringlet fork copy later
    ringlet start copy
    capture after_restart ringlet exec copy cat /note
    capture states states
}

used_mib() {
    df -BM --output=used data | tr -dc 0-9
}

# crash_the_host MODULES
crash_the_host() {
    modprobe -d "$1" -a loop crc32c_generic xfs
    truncate -s 400M device
    mkfs.xfs -qK device
    mkdir data
    mount -o loop device data

    run --name stopped -- sh -c 'echo written > /file'
    run --name running -d --memory 128M > /dev/null
    ringlet exec running sh -c 'dd if=/dev/zero of=/large bs=1M count=40 oflag=direct status=none
        echo flushed > /file; sync /file; echo unflushed > /other'
    before=$(used_mib)
    ringlet fork running copy
    cp --sparse=always device crashed
    ringlet stop copy
    sync -f data
    report fork_mib $(($(used_mib) - before))
    ringlet rm --force running

    umount -l data
    mount -o loop,nouuid crashed data
    capture states states
    for name in stopped running copy; do
        ringlet cp $name:/file $name.file
        capture "${name}_file" cat $name.file
    done
    e2fsck -p -E journal_only data/machines/running/disk > /dev/null
    succeeds is_clean e2fsck -fn data/machines/running/disk
}

use_from_outside() {
    capture name run --name far --detach
    ringlet exec far tee /large < large > echoed
    succeeds stream_is_same cmp large echoed
    ringlet stop far
    capture state states
    ringlet cp far:/large copied
    succeeds copy_is_same cmp large copied
}

make_layer() {
    mkdir -p layer/bin
    cp /bin/busybox layer/bin/sh
    echo 'trap "exit 5" USR1; echo ready; sleep 1000 & wait' > layer/main
    tar -C layer -cf layer.tar .
}
