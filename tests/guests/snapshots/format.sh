# shellcheck shell=sh

# On the host: a file system with room for one snapshot but not two, and two disks of different sizes.
make_small_file_system_and_disks() {
    mkdir small
    mount -t tmpfs -o size=36M none small
    truncate -s 1M disk
    truncate -s 2M larger
}

# In the guest: answers each line with the number of lines so far, and reboots after an empty line.
count_lines() {
    echo ready
    count=0
    while read -r line; do
        count=$((count + 1))
        echo "$count"
        [ "$line" ] || reboot -f
    done
}

# On the host: changes the fixture's disk as if long after it was unpacked, and copies the result.
modify_and_copy_disk() {
    echo on | dd of=/mnt/disk conv=notrunc status=none
    touch -d '1 hour' /mnt/disk
    cp /mnt/disk late
}
