# shellcheck shell=sh

free_memory_when_told() {
    echo used
    read -r _
    rm /dev/shm/file
    read -r _
    report_virtio_devices
    echo end
}
