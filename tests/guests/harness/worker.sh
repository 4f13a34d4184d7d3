# shellcheck shell=sh
# Speeds up an emulated host, whose files come slowly and uncached from the real machine.

# Overlays keep the dentries and the page cache of programs and libraries, which 9p drops at each
# close. They are writable, so a test still sees a write that should never have reached the host.
cache_system_directories() {
    for module; do insmod "$module"; done
    for directory in usr etc; do
        mkdir "$directory" "$directory.work"
        mount -t overlay -o "lowerdir=/$directory,upperdir=$directory,workdir=$directory.work" none "/$directory"
    done
}
