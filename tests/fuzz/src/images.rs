//! The detection of an image's format, with arbitrary bytes at both ends of the image.

use std::fs;

use arbitrary::{Result, Unstructured};
use ringlet_devices::image::{Format, Image, ImageOptions};

pub fn format(input: &mut Unstructured) -> Result<()> {
    let bytes = crate::rest(input)?;
    let directory = crate::scratch();
    let path = directory.path().join("image");
    fs::write(&path, bytes).unwrap();
    let is_raw = Format::recognize(&bytes[..bytes.len().min(4096)], bytes).is_none();
    assert_eq!(Image::open(&path, ImageOptions::default()).is_ok(), is_raw);
    Ok(())
}
