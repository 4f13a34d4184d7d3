# shellcheck shell=sh

make_tree() {
    mkdir -p "$1/sub" "$1/empty"
    echo old | tee "$1/file" > "$1/doomed"
}

change_everything() {
    echo new > created
    echo more >> file
    chmod 600 file
    mv created sub/moved
    ln -s file link
    mkdir directory
    rmdir directory empty
    # As an editor saves a file.
    echo saved > draft
    mv draft sub/moved
    rm doomed link
    mkdir end
}

# Prints the events of some files while a command runs, until the directory `end` appears. A rename's
# second event says whether it has the cookie of the first. Repeats and the order between two watches
# depend on timing, and so are left out.
watch_while() {
    # shellcheck disable=SC2016
    INOTIFY_INIT1=$(x86_or_arm 294 26) INOTIFY_ADD_WATCH=$(x86_or_arm 254 27) perl -e '$| = 1;
        my %names = (2, "modify", 4, "attrib", 8, "close_write", 0x40, "from", 0x80, "to", 0x100, "create",
            0x200, "delete", 0x400, "delete_self", 0x4000, "overflow", 0x8000, "ignored");
        open(my $inotify, "<&=", syscall($ENV{INOTIFY_INIT1}, 0)) or die $!;
        my (%paths, %lines, $last_cookie, $has_ended);
        $paths{syscall($ENV{INOTIFY_ADD_WATCH}, fileno($inotify), my $path = $_, 0x7ce)} = $_ for qw(. sub empty file doomed);
        print "watching\n";
        close(STDERR);
        while (!$has_ended && sysread($inotify, my $bytes, 4096)) {
            while (length $bytes) {
                (my ($watch, $mask, $cookie, $name), $bytes) = unpack("l L L L/Z a*", $bytes);
                $name =~ s/\0+$//;
                my $line = join(" ", $paths{$watch} // "all", $names{$mask & 0xffff}, $name);
                $line .= " (directory)" if $mask & 0x40000000;
                $line .= " (paired)" if $cookie && $cookie == $last_cookie;
                $last_cookie = $cookie;
                my $list = $lines{$paths{$watch}} //= [];
                push @$list, "$line\n" unless @$list && $list->[-1] eq "$line\n";
                $has_ended ||= $name eq "end";
            }
        }
        print @{$lines{$_}} for sort keys %lines' | {
        read -r line
        echo "$line"
        "$@"
        cat
    }
}
