# shellcheck shell=sh

read_share() {
    mkdir /files
    mount -t virtiofs files /files
    cat /files/file
}
