# shellcheck shell=sh

# The host's fio writes and verifies through both queues. When told, this frees the whole disk.
verify_and_discard() {
    mount_host
    capture serial cat /sys/block/vda/serial
    capture queues ls /sys/block/vda/mq
    hosts fio --name=verify --filename=/dev/vda --direct=1 --ioengine=libaio --iodepth=32 --thread \
        --numjobs=2 --cpus_allowed=0,1 --cpus_allowed_policy=split --size=4M --offset_increment=4M \
        --rw=randwrite --bsrange=4k-256k --verify=crc32c --verify_state_save=0 > /log || { cat /log; false; }
    echo verified
    read -r _
    hosts /sbin/blkdiscard -f --length 7M /dev/vda 2> /dev/null
    hosts fallocate --punch-hole --offset 7M --length 1M /dev/vda
}
