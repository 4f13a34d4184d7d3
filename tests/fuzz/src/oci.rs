//! A container's `config.json`, with its seccomp profile, resources and mount options.

use arbitrary::{Result, Unstructured};

pub fn configuration(input: &mut Unstructured) -> Result<()> {
    // The seccomp compiler checks its own jumps, with a debug assertion.
    let _ = ringlet::containers::check_config(crate::rest(input)?);
    Ok(())
}
