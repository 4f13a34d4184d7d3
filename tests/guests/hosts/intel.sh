# shellcheck shell=sh

# On the Intel host.

# passt confines itself with pivot_root, which fails in an initramfs.
leave_initramfs() {
    mkdir /new
    mount -t tmpfs -o mode=755 none /new
    for path in /*; do
        if [ "$path" != /new ] && [ "$path" != /init ]; then cp -a "$path" /new; fi
    done
    exec switch_root /new /main
}

run_self_test() {
    mount -t devtmpfs none /dev
    mount -t proc none /proc
    mount -t sysfs none /sys
    ip link set lo up
    for module in /modules/*; do insmod "$module"; done
    export HOME=/root PATH=/bin
    printf '%-20s %s\n' EPT "$(cat /sys/module/kvm_intel/parameters/ept)"
    ringlet doctor --self-test --kernel /vmlinux
    printf '%-20s ' PMU
    ringlet run --kernel /vmlinux --memory 96M -- sh -c 'grep -q arch_perfmon /proc/cpuinfo && echo shown || echo hidden'
    # Setting the terminal waits until its output has gone out.
    stty sane
    poweroff -f
}

# On this machine.

# make_iso HOST_KERNEL RINGLET GUEST_KERNEL
make_iso() {
    mkdir -p iso/isolinux
    (cd tree && mkdir bin dev etc proc root sys tmp && chmod 1777 tmp)
    cp /bin/busybox "$(command -v passt)" tree/bin
    for name in $(busybox --list | grep -vx busybox); do ln -s busybox "tree/bin/$name"; done
    strip -o tree/bin/ringlet "$2"
    strip -o tree/vmlinux "$3"
    ldd tree/bin/ringlet tree/bin/passt | grep -o ' /[^ ]*\|	/[^ ]*' | sort -u | xargs cp -L --parents -t tree
    echo nobody:x:65534:65534::/:/bin/false > tree/etc/passwd
    (cd tree && find . | busybox cpio -o -H newc 2> /dev/null) > iso/initramfs

    cp "$1" iso/kernel
    cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 iso/isolinux
    echo 'default /kernel initrd=/initramfs console=ttyS0,115200 loglevel=1 panic=-1 mitigations=off init_on_alloc=0' \
        > iso/isolinux/isolinux.cfg
    xorriso -as mkisofs -quiet -o host.iso -b isolinux/isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table iso 2> /dev/null
}

# With Bochs's later CPU models, Linux turns XSAVE off.
run_bochs() {
    cat > bochsrc << 'END'
cpu: model=corei7_haswell_4770, count=1, ips=200000000, ignore_bad_msrs=1, reset_on_triple_fault=0
memory: guest=1024, host=1024
ata0-master: type=cdrom, path=host.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=serial
display_library: term
sound: driver=dummy
log: bochs.log
panic: action=fatal
END
    # Debian's Bochs starts in its debugger, needs a terminal, and takes a power-off for a failure.
    echo continue > commands
    TERM=vt100 script -qc 'bochs -q -f bochsrc -rc commands' /dev/null > /dev/null 2>&1 || true
}
