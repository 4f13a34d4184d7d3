//! What an image may have. `docs/images.md` lists these for users.

/// The size of a manifest, an index or a config.
pub const MAX_JSON_BYTES: u64 = 8 << 20;
/// How deep indexes may nest.
pub const MAX_INDEX_DEPTH: usize = 4;
pub const MAX_LAYERS: usize = 256;
/// The size of all layers together, both before and after decompression.
pub const MAX_BYTES: u64 = 256 << 30;
/// The entries of all layers together, with the directories that they imply.
pub const MAX_FILES: usize = 4_000_000;
/// The names, link targets and extended attributes of all layers, which are kept in memory.
pub const MAX_METADATA_BYTES: usize = 512 << 20;
pub const MAX_PATH_LEN: usize = 4095;
pub const MAX_NAME_LEN: usize = 255;
