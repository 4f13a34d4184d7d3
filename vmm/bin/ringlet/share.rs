//! The options of a shared directory, which `ringlet run` and `ringlet vm` have in common.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use ringlet::{Cache, Owners, Share};
use ringlet_devices::fs::IdRange;
use ringlet_sys::units::seconds;

use crate::options::{List, size, switch};

pub const KEYS: [&str; 7] = ["dax", "cache", "timeout", "writeback", "owners", "uidmap", "gidmap"];

fn cache(text: &str) -> Result<Cache, String> {
    match text.to_ascii_lowercase().as_str() {
        "none" | "never" => Ok(Cache::Never),
        "auto" => Ok(Cache::Auto),
        "always" => Ok(Cache::Always),
        "shared" => Ok(Cache::Shared),
        _ => Err(format!("`{text}` is not a mode; the modes are none, auto, always and shared")),
    }
}

fn owners(text: &str) -> Result<Owners, String> {
    match text.to_ascii_lowercase().as_str() {
        "virtual" => Ok(Owners::Virtual),
        "real" => Ok(Owners::Real),
        _ => Err(format!("`{text}` is neither virtual nor real")),
    }
}

enum Dax {
    Switch(bool),
    Window(u64),
}

fn dax(text: &str) -> Result<Dax, String> {
    (switch(text).map(Dax::Switch).or_else(|_| size(text).map(Dax::Window)))
        .map_err(|_| format!("`{text}` is neither on, off nor a size like 4G"))
}

fn ranges(text: &str) -> Result<Vec<IdRange>, String> {
    Ok(text.split('+').map(str::parse).collect::<Result<_, _>>()?)
}

/// Applies those of [`KEYS`] that are given.
pub fn apply(list: &List, mut share: Share) -> Result<Share, String> {
    share = list.apply(share, "cache", cache, Share::cache)?;
    share = list.apply(share, "timeout", seconds, Share::cache_timeout)?;
    share = list.apply(share, "writeback", switch, Share::writeback)?;
    share = list.apply(share, "owners", owners, Share::owners)?;
    share = list.apply(share, "dax", dax, |share, dax| match dax {
        Dax::Switch(is_on) => share.dax(is_on),
        Dax::Window(size) => share.dax_window(size),
    })?;
    for (key, add) in
        [("uidmap", Share::map_users as fn(_, _, _, _) -> _), ("gidmap", Share::map_groups)]
    {
        for IdRange { guest, host, count } in list.get(key, ranges)?.unwrap_or_default() {
            share = add(share, guest, host, count);
        }
    }
    Ok(share)
}

/// `HOST:GUEST[:OPTIONS]`. The guest's path is absolute, so the last `:/` divides the two, and the
/// host's may have colons.
pub fn mounted(text: OsString) -> Result<Share, String> {
    let text = text.as_bytes();
    let divider = text.windows(2).rposition(|pair| pair == b":/").filter(|&at| at > 0);
    let (host, rest) =
        text.split_at(divider.ok_or("write HOST:GUEST, with an absolute path for GUEST")?);
    let mut parts = rest[1..].splitn(2, |&byte| byte == b':');
    let share =
        Share::new(OsStr::from_bytes(host), OsStr::from_bytes(parts.next().unwrap_or_default()));
    let options = String::from_utf8_lossy(parts.next().unwrap_or_default());
    let spelled_out = options.split(',').map(|option| match option {
        "ro" => "ro=on",
        "rw" => "ro=off",
        "dax" => "dax=on",
        "writeback" => "writeback=on",
        other => other,
    });
    let list =
        List::parse(&spelled_out.collect::<Vec<_>>().join(","), &[&["ro"][..], &KEYS].concat())?;
    apply(&list, list.apply(share, "ro", switch, Share::read_only)?)
}
