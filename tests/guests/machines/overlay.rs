//! Shares with an overlay, `ringlet diff` and `ringlet apply`.

use super::{Cleanup, on_host};
use crate::support::*;

crate::scenarios! {
    applying_gives_what_a_local_directory_would_have {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, seconds: 20,
    }
    applying_loses_no_change_of_the_hosts_and_writes_no_hidden_name {
        kernels: [Ringlet], rings: [Packed], host: Any, seconds: 15,
    }
}

const SH: Script = Script::new(include_str!("overlay.sh"));

fn applying_gives_what_a_local_directory_would_have(guest: &Guest) {
    let _cleanup = Cleanup;
    std::fs::write("edit", SH.call("edit_everything")).unwrap();
    let expected = [
        "M share/directory-to-file",
        "D share/directory-to-file/old",
        "M share/edited",
        "M share/file-to-directory/",
        "A share/file-to-directory/new",
        "D share/gone/",
        "D share/gone/deep/",
        "D share/gone/deep/old",
        "M share/link -> elsewhere",
        "A share/moved/",
        "A share/moved/deep/",
        "A share/moved/deep/old",
        "A \"share/new\\nline\"",
        "A share/remade/new",
        "D share/remade/old",
        "M share/script (mode 644 to 755)",
        "D share/to-move/",
        "D share/to-move/deep/",
        "D share/to-move/deep/old",
    ];
    on_host(guest, &SH.call("edit_and_apply")).values().assert(&[
        ("host_is_untouched", "yes"),
        ("diff", &expected.join("\n")),
        ("patch", "--- a/edited\n+++ b/edited\n@@ -1 +1,2 @@\n old\n+new"),
        ("is_like_reference", "yes"),
        ("diff_afterwards", ""),
    ]);
}

fn applying_loses_no_change_of_the_hosts_and_writes_no_hidden_name(guest: &Guest) {
    let _cleanup = Cleanup;
    on_host(guest, &SH.call("edit_on_both_sides")).values().assert(&[
        ("guest_sees", "host"),
        ("diff", "M share/both (also changed on the host)\nD share/keys/public\nM share/own"),
        ("applied", "no"),
        ("files_after_refusal", "host old"),
        ("files_after_force", "guest guest"),
        ("secrets", "secret\nsecret"),
        ("has_hook", "no"),
        ("diff_after_hosts_edit", ""),
        ("diff_after_stale_edit", "M share/own (also changed on the host)"),
        (
            "diff_in_new_directory",
            "M share/made/both (also changed on the host)\nD share/made/first",
        ),
    ]);
}
