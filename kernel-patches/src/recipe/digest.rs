// Names a kernel after its config and patches. The build script includes this file too.

use sha2::{Digest, Sha256};

/// The first 64 bits of the hash.
pub fn hex(hash: Sha256) -> String {
    hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A hash of what goes into a kernel, apart from its source.
pub fn digest<'a>(config: &str, patches: impl Iterator<Item = &'a str>) -> String {
    let mut hash = Sha256::new();
    for line in settings(config) {
        hash.update(line);
    }
    for patch in patches {
        hash.update(patch);
    }
    hex(hash)
}

/// A config's lines, without its comments.
pub fn settings(config: &str) -> impl Iterator<Item = &str> {
    config.lines().filter(|line| line.trim_start_matches("# ").starts_with("CONFIG_"))
}
