# shellcheck shell=sh
mkdir /sys
mount -t sysfs none /sys
ip address add 10.9.0.2/24 dev eth0
ip link set eth0 up
exec /program --guest
