//! Where a user's images and machines are kept.

use std::env;
use std::path::PathBuf;

/// `$RINGLET_DATA_DIR`, or else `ringlet` in the user's data directory.
pub fn data_directory() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("RINGLET_DATA_DIR")
        .or_else(|| Some(variable("XDG_DATA_HOME")?.join("ringlet")))
        .or_else(|| Some(env::home_dir()?.join(".local/share/ringlet")))
}
