# shellcheck shell=sh
mount -t devtmpfs none /dev
if [ -e /dev/vda ]; then
    exec /program --guest-disk
fi
ip address add 10.9.0.2/24 dev eth0
ip link set eth0 up
exec /program --guest-network
