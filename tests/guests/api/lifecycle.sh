# shellcheck shell=sh
# Commands for a guest whose devices come and go.

# report_driven_device ADDRESS: waits until a driver has the virtio device at this PCI address.
report_driven_device() {
    until ls "/sys/bus/pci/devices/$1"/virtio*/driver > /dev/null 2>&1; do sleep 0.1; done
    capture virtio_id cat "/sys/bus/pci/devices/$1"/virtio*/device
}

# Copies a file of the share to the start of the disk and of the pmem device.
copy_from_share() {
    await -e /dev/vda -a -e /dev/pmem0
    mount -t virtiofs stuff /mnt
    for device in vda pmem0; do
        dd if=/mnt/file "of=/dev/$device" conv=fsync 2> /dev/null
    done
    umount /mnt
}

report_first_lines() {
    await -e /dev/pmem0
    capture disk head -n 1 /dev/vda
    capture pmem head -n 1 /dev/pmem0
}

# Leaves one mark on the disk, and one in the initramfs, which is in RAM.
leave_marks() {
    await -e /dev/vda
    echo kept > /dev/vda
    sync
    touch /mark
}

first_line_on_disk() {
    dd if=/dev/vda count=1 iflag=direct 2> /dev/null | head -n 1
}

report_marks() {
    succeeds in_ram test -e /mark
    capture on_disk first_line_on_disk
}

power_off_at_button() {
    exec 3< /dev/input/event0
    echo waiting
    # One input event has 24 bytes.
    head -c 24 <&3 > /dev/null
    poweroff -f
}

# write_blocks FIRST COUNT: writes blocks of 4 KiB to the disk, with one request each.
write_blocks() {
    dd if=/dev/zero of=/dev/vda bs=4k "seek=$1" "count=$2" oflag=direct 2> /dev/null
}

read_forever() {
    while :; do dd if=/dev/vda of=/dev/null bs=4k iflag=direct 2> /dev/null; done
}
