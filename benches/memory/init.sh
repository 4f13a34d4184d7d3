# shellcheck shell=sh disable=SC2154
# The kernel's command line sets $work.
mkdir /mnt /proc
mount -t devtmpfs none /dev
mount -t proc none /proc
exec /program --guest "$work"
