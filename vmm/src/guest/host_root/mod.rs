//! The default root: the host's programs and libraries, and nothing private.

mod links;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ringlet_devices::fs::View;

const PROGRAMS: &[&str] = &["bin", "lib", "lib32", "lib64", "libx32", "sbin", "usr"];

/// The files in `/etc` that programs need in order to work, and that reveal nothing about this host.
const CONFIGURATION: &[&str] = &[
    "alternatives",
    "bash.bashrc",
    "containers/policy.json",
    "containers/registries.conf.d/shortnames.conf",
    "crypto-policies",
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
    "pki/java",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "pki/tls/openssl.cnf",
    "protocols",
    "services",
    "shells",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    "terminfo",
    "timezone",
];

/// Runtimes whose files in `/usr` are links into a directory of `/etc` that begins like this.
const RUNTIMES: &[&str] = &["java", "perl", "python3"];

/// Directories below `PROGRAMS` in which administrators keep private files.
const PRIVATE: &[&str] =
    &["usr/etc", "usr/home", "usr/local/etc", "usr/local/var", "lib/credstore"];

/// Names in `/etc` that no link makes visible. Distributions make most files with secrets unreadable for
/// other users, but these must be readable for everybody, and may hold passwords or identify the host.
const PRIVATE_NAMES: &[&str] = &[
    "auth.conf",
    "auth.conf.d",
    "condarc",
    "environment",
    "gemrc",
    "gitconfig",
    "gradle.properties",
    "group",
    "hostname",
    "hosts",
    "machine-id",
    "netrc",
    "npmrc",
    "passwd",
    "pip.conf",
    "private",
    "Renviron.site",
    "resolv.conf",
    "settings-security.xml",
    "settings.xml",
    "ssh",
    "wgetrc",
    "yarnrc",
];

/// The view also hides whatever is not readable by every user.
pub fn view() -> View {
    let mut view = View::default();
    for path in PROGRAMS {
        view.show(path.as_ref());
    }
    let entries = std::fs::read_dir("/etc").into_iter().flatten().flatten();
    let etc = BTreeSet::from_iter(entries.map(|entry| entry.file_name()));
    let runtimes = etc.iter().filter(|name| {
        RUNTIMES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    });
    let names = CONFIGURATION.iter().map(Path::new).chain(runtimes.map(Path::new));
    let shown: Vec<PathBuf> = names.map(|name| Path::new("etc").join(name)).collect();
    for path in &shown {
        view.show(path);
    }
    let tree = links::Tree { root: "/".as_ref(), etc: &etc, shown: &shown };
    for path in tree.linked_paths(ringlet_kernel::cache_directory().ok().as_deref()) {
        if !path.iter().any(|name| PRIVATE_NAMES.iter().any(|private| name == *private)) {
            view.show_except(&path, PRIVATE_NAMES);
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

/// Replacements for the files that would reveal the host's users.
pub fn files() -> Vec<(String, String)> {
    [
        (
            "/etc/passwd",
            "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
        ),
        ("/etc/group", "root:x:0:\ntty:x:5:\nnogroup:x:65534:\n"),
        // The host's PAM rules would need its accounts. With these, root may become any user.
        (
            "/etc/pam.d/other",
            "auth required pam_rootok.so\naccount required pam_permit.so\n\
             session required pam_permit.so\n",
        ),
    ]
    .map(|(path, text)| (path.into(), text.into()))
    .into()
}
