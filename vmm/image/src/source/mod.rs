//! Where an image's config and layers come from.

mod compression;
mod files;
mod local;

pub use compression::decompress;
pub use files::Slice;
pub use local::LocalImage;
