# shellcheck shell=sh

write_more_than_memory() {
    echo first > /tmp/file
    dd if=/dev/zero bs=1M count=170 status=none >> /tmp/file
    echo last >> /tmp/file
    report ends "$(head -n 1 /tmp/file) $(tail -c 5 /tmp/file)"
    report size_gib "$(df -BG --output=size / | tail -n 1 | tr -dc 0-9)"
    echo written
    read -r _
}
