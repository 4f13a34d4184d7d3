# shellcheck shell=sh disable=SC2154
# The kernel's command line sets $transport.
if [ "$transport" = tcp ]; then
    ip address add 10.9.0.2/24 dev eth0
    ip link set eth0 up
fi
exec /program --guest "$transport"
