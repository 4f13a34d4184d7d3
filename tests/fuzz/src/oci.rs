//! The parts of a container's `config.json` that have a language of their own.

use arbitrary::{Result, Unstructured};
use ringlet::Container;

use crate::mount_options::Options;
use crate::resources::Resources;
use crate::seccomp::Profile;

pub fn configuration(input: &mut Unstructured) -> Result<()> {
    let text = crate::rest(input)?;
    if let Ok(profile) = serde_json::from_slice::<Profile>(text)
        && let Ok(Some((program, _))) = profile.compile()
    {
        for (index, &[code, _, if_true, if_false, a, b, c, d]) in program.iter().enumerate() {
            let skipped = match u32::from(code) {
                libc::BPF_RET => continue,
                libc::BPF_JMP => u32::from_le_bytes([a, b, c, d]) as usize,
                _ => if_true.max(if_false).into(),
            };
            assert!(index + 1 + skipped < program.len(), "instruction {index} leads out");
        }
    }
    if let Ok(resources) = serde_json::from_slice::<Resources>(text) {
        drop((resources.limit(Container::new("", "")), resources.for_host()));
    }
    let words = Vec::from_iter(String::from_utf8_lossy(text).split(',').map(String::from));
    for is_bind in [false, true] {
        drop(Options::parse(&words, is_bind));
    }
    Ok(())
}
