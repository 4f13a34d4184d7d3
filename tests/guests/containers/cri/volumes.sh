# shellcheck shell=sh

write_around_sub_paths() {
    for volume in /disk /memory; do
        echo hidden > $volume/outside
        echo down > $volume/sub/inside
    done
}

use_sub_paths() {
    capture disk ls /disk
    capture memory ls /memory
    capture contents cat /disk/inside /memory/inside
    capture key cat /etc/key
    echo up | tee /disk/reply > /memory/reply
}

use_host_paths() {
    capture contents cat /data/given /view/given /etc/file
    succeeds write_to_view write /view/made no
    succeeds write_to_file write /etc/file no
    write /data/made made
}

read_volumes() {
    capture names cat /volumes/*/name
}

# Prints the key now, and whenever inotify says that something was renamed to `..data`.
watch_key() {
    # shellcheck disable=SC2016
    CALLS=$(x86_or_arm '294 254' '26 27') perl -e '$| = 1;
        my ($inotify_init1, $inotify_add_watch, $moved_to) = (split(" ", $ENV{CALLS}), 0x80);
        sub show { open(my $key, "<", "/config/key") or die $!; print <$key> }
        open(my $inotify, "<&=", syscall($inotify_init1, 0)) or die $!;
        syscall($inotify_add_watch, fileno($inotify), my $path = "/config", $moved_to) > 0 or die $!;
        show();
        while (sysread($inotify, my $events, 4096)) { show() if $events =~ /\.\.data\0/ }'
}

use_block_volume() {
    succeeds is_block_device test -b /dev/xvda
    capture bytes blockdev --getsize64 /dev/xvda
    capture first_line head -n 1 /dev/xvda
    echo written | dd of=/dev/xvda bs=4096 seek=1 conv=notrunc,fsync status=none
}

read_block_volumes() {
    capture names head -q -n 1 /dev/volume*
}
