// Names a kernel after its config and patches. The build script includes this file too.

use sha2::{Digest, Sha256};

/// The first 64 bits of the hash.
pub fn hex(hash: Sha256) -> String {
    hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A hash of what goes into a kernel, apart from its source.
pub fn digest<'a>(
    config: &str,
    architecture: &str,
    patches: impl Iterator<Item = &'a str>,
) -> String {
    let mut hash = Sha256::new();
    for line in settings(config, architecture) {
        hash.update(line);
    }
    for patch in patches {
        hash.update(patch);
    }
    hex(hash)
}

/// The lines of a config or a series for one architecture. A line such as `[aarch64]` or `[all]` says
/// which the following ones are for.
pub fn lines_for<'a>(text: &'a str, architecture: &str) -> impl Iterator<Item = &'a str> {
    let mut applies = true;
    text.lines().filter(move |line| {
        let section = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        if let Some(section) = section {
            applies = section == "all" || section == architecture;
        }
        applies && section.is_none()
    })
}

/// A config's lines, without its comments.
pub fn settings<'a>(config: &'a str, architecture: &str) -> impl Iterator<Item = &'a str> {
    lines_for(config, architecture)
        .filter(|line| line.trim_start_matches("# ").starts_with("CONFIG_"))
}
