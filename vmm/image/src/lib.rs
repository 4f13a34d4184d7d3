//! Pulls container images, and stores each as an EROFS file system.
//!
//! An image is untrusted. Its layers are merged in memory and written into one file, so no path, link,
//! owner or device in a layer means anything to the host.

mod digest;
mod error;
mod image;
mod limits;
mod manifest;
mod progress;
mod reference;
mod registry;
mod rootfs;
mod source;
mod store;
mod tar;

pub use error::{Error, Result};
pub use image::{Defaults, Image};
pub use progress::Progress;
pub use reference::Reference;
pub use store::Store;

#[doc(hidden)]
pub use rootfs::Builder as RootfsBuilder;
