//! The default root: the host's programs and libraries, and nothing private.

use std::path::Path;

use ringlet_devices::fs::View;

const PROGRAMS: &[&str] = &["bin", "lib", "lib32", "lib64", "libx32", "sbin", "usr"];

/// The files in `/etc` that programs need in order to work, and that reveal nothing about this host.
const CONFIGURATION: &[&str] = &[
    "alternatives",
    "bash.bashrc",
    "debian_version",
    "fonts",
    "inputrc",
    "ld.so.cache",
    "ld.so.conf",
    "ld.so.conf.d",
    "locale.alias",
    "localtime",
    "magic",
    "manpath.config",
    "mime.types",
    "mtab",
    "os-release",
    "pki/ca-trust",
    "pki/tls/certs",
    "protocols",
    "services",
    "shells",
    "ssl/certs",
    "terminfo",
    "timezone",
];

/// Runtimes whose files in `/usr` are links into a directory of `/etc` that begins like this.
const RUNTIMES: &[&str] = &["java", "perl", "python3"];

/// Directories below `PROGRAMS` in which administrators keep private files.
const PRIVATE: &[&str] =
    &["usr/etc", "usr/home", "usr/local/etc", "usr/local/var", "lib/credstore"];

/// The view also hides whatever is not readable by every user.
pub fn view() -> View {
    let mut view = View::default();
    for path in PROGRAMS {
        view.show(path.as_ref());
    }
    for name in CONFIGURATION {
        view.show(&Path::new("/etc").join(name));
    }
    for entry in std::fs::read_dir("/etc").into_iter().flatten().flatten() {
        let name = entry.file_name();
        if RUNTIMES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
            view.show(&entry.path());
        }
    }
    for path in PRIVATE {
        view.hide(path.as_ref());
    }
    // System accounts have homes such as /bin and /usr/sbin, which must stay visible.
    let is_personal = |home: &Path| home.components().count() > 3;
    if let Some(home) = std::env::home_dir()
        .and_then(|home| home.canonicalize().ok())
        .filter(|home| is_personal(home))
    {
        view.hide(&home);
    }
    view
}

/// Replacements for the files that would reveal the host's users and networks.
pub fn files() -> Vec<(String, String)> {
    [
        (
            "/etc/passwd",
            "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
        ),
        ("/etc/group", "root:x:0:\ntty:x:5:\nnogroup:x:65534:\n"),
        ("/etc/hostname", "ringlet\n"),
        ("/etc/hosts", "127.0.0.1 localhost ringlet\n::1 localhost\n"),
    ]
    .map(|(path, text)| (path.into(), text.into()))
    .into()
}
