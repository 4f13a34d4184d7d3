# shellcheck shell=sh
# Arguments: PROGRAM INIT-SCRIPT FILE...
mkdir -p tree/bin tree/dev tree/files
cd tree || exit
cp /bin/busybox bin
cp "$1" program
for library in $(ldd program | grep -o '/[^ ]*'); do
    cp --parents "$library" .
done
printf '#!/bin/busybox sh\nset -e\n/bin/busybox --install -s /bin\n' > init
# Some benchmarks time the init script, so the guest isn't made to read comments.
printf '%s\n' "$2" | sed '/^#/d' >> init
chmod +x init
shift 2
for file; do
    cp "$file" files
done
find . | busybox cpio -o -H newc > ../initramfs 2> /dev/null
