# shellcheck shell=sh

# make_layout DIRECTORY OTHERS COUNT: makes a run's `shared` and its copy `local`, and beside them
# COUNT + 1 directories with a file each.
make_layout() (
    umask 022
    mkdir -p "$1/shared/a/a" "$1/shared/b" "$1/local" "$1/$2"
    cd "$1" || return
    echo 1 > shared/a/b
    echo 2 > shared/c
    cp -a shared/. local
    cd "$2" || return
    seq 0 "$3" | xargs mkdir
    seq -f %g/file 0 "$3" | xargs touch
)

# mount_each_file_system MODULES: mounts each kind below `disks`, with a copy of `layout`.
mount_each_file_system() {
    modprobe -d "$1" -a loop crc32c_generic ext4 xfs btrfs overlay
    truncate -s 300M ext4 xfs btrfs
    mkfs.ext4 -q -O ^has_journal ext4
    mkfs.xfs -qK xfs
    mkfs.btrfs -qK btrfs > /dev/null
    mkdir disks
    cd disks || return
    mkdir ext4 xfs btrfs tmpfs overlay overlay-on-two
    for kind in ext4 xfs btrfs; do
        mount -o loop "../$kind" "$kind"
    done
    mount -t tmpfs none tmpfs
    for directory in ext4 xfs btrfs tmpfs ext4/lower; do
        cp -a ../layout/. "$directory"
    done
    mkdir ext4/upper ext4/work ext4/upper2 ext4/work2
    mount -t overlay -o lowerdir=ext4/lower,upperdir=ext4/upper,workdir=ext4/work none overlay
    mount -t overlay -o lowerdir=../layout,upperdir=ext4/upper2,workdir=ext4/work2,xino=off \
        none overlay-on-two
}

describe_tree() {
    cd "$1" || return
    find . -printf '%p %M %l\n' -type f -printf '%s %n ' -exec cat {} ';' | sort
}
