# shellcheck shell=sh disable=SC2154
# The kernel's command line sets $type, $options and $work.
mkdir /s /proc
mount -t proc none /proc
mount -t "$type" -o "$options" share /s
cd /s || exit
exec /program --guest "$work"
