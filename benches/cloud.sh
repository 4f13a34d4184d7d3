# shellcheck shell=sh
mkdir /sys
mount -t sysfs none /sys
mount -t devtmpfs none /dev
[ -e /dev/vda ] || exec /program --guest-resize
ip address add 10.9.0.2/24 dev eth0
ip link set eth0 up
exec /program --guest-limits
