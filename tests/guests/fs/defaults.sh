# shellcheck shell=sh
# The single quotes hold perl, whose variables look like the shell's.
# shellcheck disable=SC2016

make_tree() {
    cd shared || return
    mkdir -p top/deep/cwd d/sub alias far/away others
    touch d/f log
    chattr +a log
    cd others || return
    seq 100 | xargs mkdir
    seq -f %g/file 100 | xargs touch
}

# Uses more files than a server keeps file descriptors for.
use_other_files() {
    cat /s/others/*/file
}

# Prints "ok" or the error. Unlike `mv`, this doesn't call `stat` on the paths first.
raw_rename() {
    perl -e 'print rename($ARGV[0], $ARGV[1]) ? "ok" : $!' "$1" "$2"
}

# Prints the link count and the size of a deleted file that is open only with O_PATH.
stat_unlinked_path() {
    echo 123 > gone
    perl -e '
        sysopen(F, "gone", 010000000) or die;
        unlink("gone");
        system("cat /s/others/*/file");
        print join(" ", (stat(F))[3, 7])'
}

# Holds a POSIX read lock on a file until a line of input comes.
hold_read_lock() {
    perl -e '
        $| = 1;
        open(F, "<", $ARGV[0]);
        fcntl(F, 6, $whole = "\0" x 32) or die;
        print "locked\n";
        <STDIN>;
        print "done\n"' "$1"
}

# Writes a program through a shared mapping, as a linker does, and runs it.
link_through_mapping() {
    cd /s || return
    MMAP=$(x86_or_arm 9 222) READ=$(x86_or_arm 0 63) MSYNC=$(x86_or_arm 26 227) perl -e '
        open(F, "+>", "linked");
        $len = -s "/bin/true";
        truncate(F, $len);
        $at = syscall($ENV{MMAP}, 0, $len, 3, 1, fileno(F), 0);
        open(T, "<", "/bin/true");
        syscall($ENV{READ}, fileno(T), $at, $len) == $len or die;
        syscall($ENV{MSYNC}, $at, $len, 4) == 0 or die'
    chmod +x linked
    ./linked
}
