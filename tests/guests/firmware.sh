# shellcheck shell=sh

# Makes a key for ssh, and a cloud-init seed that lets it in.
make_seed() {
    ssh-keygen -q -t ed25519 -N '' -f key
    echo 'local-hostname: seeded' > meta-data
    echo 'instance-id: first' >> meta-data
    cat > user-data << END
#cloud-config
ssh_genkeytypes: [ed25519]
disable_root: false
ssh_authorized_keys: ["$(cat key.pub)"]
END
    cat > network-config << 'END'
version: 1
config:
  - {type: physical, name: eth0, mac_address: "02:00:00:00:00:02", subnets: [{type: static, address: 10.9.0.2/24}]}
END
    mkfs.vfat -n CIDATA -C seed 1024 > /dev/null
    mcopy -i seed meta-data user-data network-config ::
}

report_system() {
    capture hostname hostname
    capture init cat /proc/1/comm
    succeeds efi test -d /sys/firmware/efi
    capture vendor cat /sys/class/dmi/id/sys_vendor
    capture rtc cat /sys/class/rtc/rtc0/since_epoch
    capture boot cat /proc/sys/kernel/random/boot_id
}
