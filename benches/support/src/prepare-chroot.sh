# shellcheck shell=sh
# Makes the working directory a root in which ./vmm can run.
for library in $(ldd vmm | grep -o '/[^ ]*'); do
    cp --parents "$library" .
done
for directory in dev proc sys; do
    mkdir "$directory"
    mount --bind "/$directory" "$directory"
done
