//! The values of `ringlet run --share`, `--volume` and `--tmpfs`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Component, Path, PathBuf};

use super::deserializer::{Syntax, from_flag};
use crate::config::{Share, Source, Tmpfs};
use crate::error::{Error, Result, invalid};

/// What Docker's volumes take, and what holds here anyway: a guest needs no SELinux label, a share is
/// consistent, and no mount propagates.
const IMPLIED: [&str; 7] = ["z", "Z", "cached", "consistent", "delegated", "private", "rprivate"];

fn to_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn split_options(text: &[u8]) -> (&Path, &[u8]) {
    let mut parts = text.splitn(2, |&byte| byte == b':');
    (to_path(parts.next().unwrap_or_default()), parts.next().unwrap_or_default())
}

/// GUEST is absolute, so the last `:/` separates the two paths, and HOST may contain colons.
fn split_paths(text: &[u8]) -> Option<(&Path, &Path, &[u8])> {
    let separator = text.windows(2).rposition(|pair| pair == b":/")?;
    let (guest, options) = split_options(&text[separator + 1..]);
    Some((to_path(&text[..separator]), guest, options))
}

fn share(host: &Path, guest: &Path, options: &[u8]) -> Result<Share> {
    if host.as_os_str().is_empty() {
        invalid!("write HOST:GUEST, with an absolute path for GUEST");
    }
    let options = String::from_utf8_lossy(options);
    let mut hidden = Vec::new();
    let mut others = Vec::new();
    let mut is_overlay = false;
    for option in options.split(',').filter(|option| !IMPLIED.contains(option)) {
        match option {
            "ro" => others.push("ro=on"),
            "rw" => others.push("ro=off"),
            // podman spells it as a letter.
            "overlay" | "overlay=on" | "O" => is_overlay = true,
            "dax" => others.push("dax=on"),
            "writeback" => others.push("writeback=on"),
            // Unlike the other keys, this one may be repeated.
            _ => match option.strip_prefix("hide=").filter(|pattern| !pattern.starts_with('[')) {
                Some(pattern) => hidden.push(pattern.into()),
                None => others.push(option),
            },
        }
    }
    let mut share: Share = from_flag(&others.join(","), Syntax::Mount, Default::default())?;
    share.hidden.append(&mut hidden);
    share.is_overlay = is_overlay;
    share.path = Some(Source::from_path(host));
    share.mount_point = Some(Source::from_path(guest));
    Ok(share)
}

/// The absolute form of `path`. Symlinks stay, unless a `..` needs them resolved.
fn own_path(path: &Path) -> Result<PathBuf> {
    let has_parent = path.components().any(|part| part == Component::ParentDir);
    let absolute = if has_parent { path.canonicalize() } else { path::absolute(path) };
    absolute.map_err(Error::unusable("a shared directory", path))
}

/// `HOST[:GUEST][:OPTIONS]`.
pub(super) fn parse_mount(text: OsString) -> Result<Share> {
    if let Some((host, guest, options)) = split_paths(text.as_bytes()) {
        return share(host, guest, options);
    }
    let (path, options) = match Path::new(&text) {
        whole if whole.exists() => (whole, &[][..]),
        _ => split_options(text.as_bytes()),
    };
    let is_one_word = !options.is_empty() && !options.iter().any(|byte| b",=".contains(byte));
    match share(path, path, options) {
        Ok(mut share) => {
            share.mount_point = Some(Source::from_path(own_path(path)?));
            Ok(share)
        }
        Err(error) if is_one_word => invalid!("GUEST must be an absolute path, and {error}"),
        Err(error) => Err(error),
    }
}

/// Like [`parse_mount`], without the forms that mean something else to Docker.
pub(super) fn parse_volume(text: OsString) -> Result<Share> {
    let Some((host, guest, options)) = split_paths(text.as_bytes()) else {
        invalid!(
            "write HOST:GUEST, with an absolute path for GUEST; for an empty directory use --tmpfs, \
             and for the same path on both sides --share"
        );
    };
    let name = host.as_os_str().as_bytes();
    if !name.is_empty() && !name.starts_with(b".") && !name.contains(&b'/') {
        invalid!("Ringlet has no named volumes; for a directory, write ./{}", host.display());
    }
    share(host, guest, options)
}

/// `GUEST[:OPTIONS]`, with Docker's defaults.
pub(super) fn parse_tmpfs(text: &str) -> Result<Tmpfs> {
    let (path, options) = text.split_once(':').unwrap_or((text, ""));
    Ok(Tmpfs::new(path.into(), format!("noexec,nosuid,nodev,{options}")))
}
