//! The default root: the host's programs and libraries, and nothing private.

use std::path::Path;

use ringlet_devices::fs::View;

const PROGRAMS: &[&str] = &["bin", "lib", "lib32", "lib64", "libx32", "sbin", "usr"];

/// What programs read from `/etc` in order to work at all, and what says nothing of this host.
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

/// Places below the programs where administrators keep things of their own.
const PRIVATE: &[&str] =
    &["usr/etc", "usr/home", "usr/local/etc", "usr/local/var", "lib/credstore"];

/// The view also hides whatever is not readable by every user.
pub fn view() -> View {
    let mut view = View::default();
    PROGRAMS.iter().for_each(|path| view.show(path.as_ref()));
    CONFIGURATION.iter().for_each(|name| view.show(&Path::new("/etc").join(name)));
    for entry in std::fs::read_dir("/etc").into_iter().flatten().flatten() {
        if RUNTIMES.iter().any(|it| entry.file_name().as_encoded_bytes().starts_with(it.as_bytes()))
        {
            view.show(&entry.path());
        }
    }
    PRIVATE.iter().for_each(|path| view.hide(path.as_ref()));
    // System accounts have homes such as /bin and /usr/sbin, which are nobody's own.
    let is_personal = |home: &Path| home.components().count() > 3;
    if let Some(home) =
        std::env::home_dir().and_then(|it| it.canonicalize().ok()).filter(|it| is_personal(it))
    {
        view.hide(&home);
    }
    view
}

/// Stand-ins for files whose originals would tell of the host's users and networks.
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
