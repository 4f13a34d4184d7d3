# shellcheck shell=sh

make_tree() (
    mkdir "$1"
    cd "$1" || exit
    mkdir -p gone/deep to-move/deep remade directory-to-file
    for name in edited script touched kept file-to-directory gone/deep/old to-move/deep/old remade/old \
        remade/same directory-to-file/old; do
        echo old > "$name"
    done
    ln -s kept link
)

# Runs in the guest, and on the host as the reference.
edit_everything() {
    echo new >> edited
    chmod 755 script
    touch touched
    rm -r gone remade directory-to-file file-to-directory
    mkdir remade file-to-directory
    echo old > remade/same
    for name in remade/new directory-to-file file-to-directory/new "$(printf 'new\nline')"; do
        echo new > "$name"
    done
    perl -e 'rename "to-move", "moved" or die $!'
    ln -sfn elsewhere link
}

describe() (
    cd "$1" || exit
    find . -printf '%p %y %m %l\n' | sort
    find . -type f -exec cksum {} + | sort
)

edit_and_apply() {
    umask 022
    make_tree share
    make_tree reference
    run --name box -d --share share:/src:overlay -w /src > /dev/null
    ringlet exec box sh -e < edit
    succeeds host_is_untouched test "$(describe share)" = "$(describe reference)"
    capture diff ringlet diff box
    report patch "$(ringlet diff --patch box | grep -A 4 -x -e '--- a/edited')"

    ringlet stop box
    ringlet apply box > /dev/null
    (cd reference && sh -e ../edit)
    succeeds is_like_reference test "$(describe share)" = "$(describe reference)"
    capture diff_afterwards ringlet diff box
}

edit_on_both_sides() {
    mkdir -p share/keys
    for name in both own theirs keys/public; do echo old > share/$name; done
    echo secret | tee share/.env > share/keys/.env
    run --name box -d --share share:/src:overlay,hide=.env,hide=.git -w /src > /dev/null
    ringlet exec box sh -c 'rm -r keys; mkdir .git; echo guest | tee both own .env > .git/hook'
    echo host | tee share/both > share/theirs
    capture guest_sees ringlet exec box cat theirs
    capture diff ringlet diff box

    succeeds applied ringlet apply box
    report files_after_refusal "$(cat share/both) $(cat share/own)"
    ringlet apply --force box > /dev/null
    report files_after_force "$(cat share/both) $(cat share/own)"
    capture secrets cat share/.env share/keys/.env
    succeeds has_hook test -e share/.git

    # The guest keeps its own version of the file, which is then stale.
    echo later > share/own
    capture diff_after_hosts_edit ringlet diff box
    ringlet apply box
    ringlet exec box sh -c 'echo more >> own'
    capture diff_after_stale_edit ringlet diff box

    # The guest never sees what the host adds to a directory that the guest has made.
    ringlet exec box sh -c 'mkdir made; touch made/first'
    ringlet apply --force box > /dev/null
    echo host | tee share/made/added > share/made/both
    ringlet apply box
    ringlet exec box sh -c 'rm made/first; echo guest > made/both'
    capture diff_in_new_directory ringlet diff box
}
