# shellcheck shell=sh

# On the host: bind_driver ADDRESS DRIVER
bind_driver() {
    device=/sys/bus/pci/devices/$1
    if [ -e "$device/driver" ]; then echo "$1" > "$device/driver/unbind"; fi
    echo "$2" > "$device/driver_override"
    echo "$1" > /sys/bus/pci/drivers_probe
}

# Writes from the second CPU, so that the second I/O queue interrupts.
write_nvme() {
    await -e /dev/nvme0n1
    head -c 2097152 /dev/urandom > data
    md5sum < data
    taskset 2 dd if=data of=/dev/nvme0n1 bs=256k oflag=direct conv=fsync 2> /dev/null
}

read_nvme() {
    await -e /dev/nvme0n1
    quiet_dd if=/dev/nvme0n1 bs=256k count=8 iflag=direct | md5sum
}

describe_nvme() {
    controller=/sys/class/nvme/nvme0
    read -r serial < $controller/serial
    report serial "$serial"
    capture vectors cat $controller/device/msi_irqs/*
    capture config_space_bytes wc -c < $controller/device/config
    report second_queue_interrupts "$(awk '/nvme0q2/ { print $2 + $3 }' /proc/interrupts)"
}
