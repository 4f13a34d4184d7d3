# shellcheck shell=sh
# Packs the smallest init that can print a line.
printf '#!/busybox sh\necho ready; read -r line\n' > init
chmod +x init
cp /bin/busybox .
printf 'busybox\ninit\n' | busybox cpio -o -H newc > initramfs 2> /dev/null
