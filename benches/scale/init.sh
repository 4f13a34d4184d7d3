# shellcheck shell=dash
# Runs each line of the serial port's input as a command.
stty -echo; ulimit -n 20000; mount -t devtmpfs none /dev; echo ready
while read -r line; do eval "$line"; echo 'done'; done
