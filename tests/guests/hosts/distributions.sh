# shellcheck shell=sh

# collect_kernel IMAGE MODULE_DIRECTORY MODULE...: copies a kernel, with its modules compressed by xz.
collect_kernel() {
    release=$(basename "$2")
    mkdir modules
    cp "$1" vmlinuz
    cp "$2"/modules.builtin* "$2/modules.order" modules
    shift 2
    cp "$@" modules
    chmod 666 /dev/kvm
    mkdir -p /lib/modules
}

# Gives the host an empty /boot and /lib/modules, and the user an empty cache.
start_afresh() {
    mount -t tmpfs -o mode=755 none /boot
    mount -t tmpfs -o mode=755 none /lib/modules
    rm -rf cache bin
    install -d -o 1000 cache bin
}

# install_modules ROOT none|xz|zstd
install_modules() {
    mkdir -p "$1/lib/modules"
    cp -R modules "$1/lib/modules/$release"
    if [ "$2" != xz ]; then unxz "$1/lib/modules/$release"/*.xz; fi
    if [ "$2" = zstd ]; then zstd -q -1 --rm "$1/lib/modules/$release"/*.ko; fi
    depmod -b "$1" "$release"
}

become_debian() {
    start_afresh
    install_modules / none
    install -m 644 vmlinuz "/boot/vmlinuz-$release"
}

# On an EFI system partition, /boot is only for root.
become_fedora() {
    start_afresh
    install_modules / "${1:-xz}"
    install -m 755 vmlinuz "/lib/modules/$release/vmlinuz"
    cp vmlinuz "/boot/vmlinuz-$release"
    chmod 700 /boot
}

become_rhel() { become_fedora; }

become_arch() { become_fedora zstd; }

# Only root can read the installed image. apt has it and the modules in two packages.
become_ubuntu() {
    start_afresh
    install_modules / zstd
    install -m 600 vmlinuz "/boot/vmlinuz-$release"
    install -D -m 600 vmlinuz "linux-image-$release/boot/vmlinuz-$release"
    install_modules "linux-modules-$release" zstd
    rm "linux-modules-$release/lib/modules/$release"/modules.dep*
    for package in "linux-image-$release" "linux-modules-$release"; do
        mkdir "$package/DEBIAN"
        printf '%s\n' "Package: $package" 'Version: 1' 'Architecture: all' 'Maintainer: none' 'Description: none' \
            > "$package/DEBIAN/control"
        dpkg-deb -Znone --build "$package" > /dev/null
    done
    cat > bin/apt-cache << END
#!/bin/sh
case \$2 in
linux-image-virtual) echo '  Depends: linux-image-$release' ;;
linux-image-$release) printf '  Depends: %s\n' kmod linux-modules-$release ;;
*) exit 100 ;;
esac
END
    cat > bin/apt-get << END
#!/bin/sh
if [ "\$2" = --print-uris ]; then echo "uri \$3.deb 1"; else cp "$PWD/\$2.deb" .; fi
END
    chmod +x bin/*
    report ubuntu_doctor "$(as_user doctor | sed -n "s/^Guest kernel *\(.*\)$release\([^;]*\).*/\1RELEASE\2/p")"
}

as_user() {
    setpriv --reuid=1000 --regid=1000 --clear-groups \
        env -i PATH="$PWD/bin:/usr/bin" RINGLET_CACHE_DIR="$PWD/cache" ./ringlet "$@"
}

found_kernel() {
    as_user kernel path --distribution 2> /dev/null | sed "s|$release|RELEASE|; s|$PWD/cache|CACHE|"
}

try_each() {
    for distribution; do
        "become_$distribution"
        report "$distribution" "$(found_kernel) $(as_user run -- uname -s)"
    done
}

run_on_image() {
    mkdir -p root/bin
    cp /bin/busybox root/bin
    mke2fs -q -t ext4 -b 4096 -d root image 16M > /dev/null
    capture kernel found_kernel
    capture root_device as_user run --root image -- busybox ls /sys/block
}

# A package with links like Maven's, a CA bundle like Arch's, and links to what must stay private.
install_linked_files() {
    for directory in /etc /usr/share; do
        mkdir -p ".$directory/upper" ".$directory/work"
        mount -t overlay -o "lowerdir=$directory,upperdir=.$directory/upper,workdir=.$directory/work" none $directory
    done
    mkdir -p /usr/share/tool/bin /etc/tool/logging /etc/ca-certificates/extracted /etc/unrelated
    echo 'main is tool' > /etc/tool/launcher.conf
    echo level=info > /etc/tool/logging/simple.properties
    echo 'as on Arch' > /etc/ca-certificates/extracted/bundle.pem
    echo secret | tee /etc/tool/settings.xml /etc/tool/key /etc/npmrc /etc/unrelated/file > outside
    chmod 640 /etc/tool/key
    ln -s ../../ca-certificates/extracted/bundle.pem /etc/ssl/certs/arch.crt
    ln -s /etc/tool/launcher.conf /usr/share/tool/bin
    ln -s /etc/tool /usr/share/tool/conf
    ln -s /etc /etc/npmrc /etc/shadow "$PWD/outside" /usr/share/tool
}

inspect_linked_files() {
    cd /usr/share/tool || exit
    capture launcher_config cat bin/launcher.conf
    capture logging_config cat conf/logging/simple.properties
    capture ca_bundle cat /etc/ssl/certs/arch.crt
    visible=
    for path in conf/settings.xml conf/key etc/unrelated/file npmrc shadow outside; do
        if [ -e $path ]; then visible="$visible $path"; fi
    done
    report visible_secrets "$visible"
    succeeds trusts_a_public_ca openssl verify /etc/ssl/certs/ISRG_Root_X1.pem
    capture su su -s /bin/sh -c whoami nobody
}

# run_in_bare_root PACKAGE PREFIX: the root has BusyBox, and no C library, home directory or network.
run_in_bare_root() {
    mkdir -p "$1/bin" "$1/dev" "$1/proc"
    cp /bin/busybox "$1/bin"
    mount --rbind /dev "$1/dev"
    mount -t proc none "$1/proc"
    capture "$1_release" unshare --net env -i /usr/sbin/chroot --userspec=1000:1000 "$1" \
        "$2/bin/ringlet" run -- busybox uname -r
    succeeds "$1_has_config_and_licence" \
        ls "$1$2"/lib/ringlet/*/config "$1$2/share/doc/ringlet/kernel-patches/LICENSE-GPL-2.0"
}

# try_packages DIST
try_packages() {
    chmod 666 /dev/kvm
    mkdir -p tarball/opt/any/name
    tar -xzf "$1"/ringlet-*-x86_64-linux.tar.gz --strip-components=1 -C tarball/opt/any/name
    run_in_bare_root tarball /opt/any/name
    dpkg-deb --extract "$1"/ringlet_*_amd64.deb deb
    run_in_bare_root deb /usr
    report dynamic_programs "$(readelf --program-headers deb/usr/bin/* | grep interpreter || true)"
    succeeds has_kernel_source ls "$1"/linux-source-*.deb
}
