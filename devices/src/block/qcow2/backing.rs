//! Opens an image's backing file.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::Qcow2;
use super::header::Header;
use crate::block::format::Format;
use crate::block::raw::Raw;
use crate::image::{Image, ImageOptions};

/// Also ends a chain that loops.
const MAX_DEPTH: usize = 64;

fn refusal(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

/// `depth` counts the images above this `header`'s. Without a `directory`, no file is opened.
pub fn open(
    header: &Header,
    directory: Option<&Path>,
    depth: usize,
) -> io::Result<Option<Box<dyn Format>>> {
    let Some(name) = &header.backing_name else { return Ok(None) };
    let Some(directory) = directory else {
        return Err(refusal(format!(
            "it has the backing file {name:?}; if the guest may read that, give backing_files=on \
             (--backing-files to the daemon)"
        )));
    };
    if depth == MAX_DEPTH {
        return Err(refusal(format!("it has more than {MAX_DEPTH} backing files, or they loop")));
    }
    let is_qcow2 = match header.backing_format.as_deref() {
        Some(b"raw") => false,
        Some(b"qcow2") => true,
        _ => {
            return Err(refusal(format!(
                "it doesn't say that its backing file {name:?} is raw or qcow2; record that with \
                 `qemu-img rebase -u -F FORMAT -b FILE IMAGE`"
            )));
        }
    };
    let path = directory.join(name);
    let options = ImageOptions { read_only: true, raw: true, ..Default::default() };
    let image = Image::open(&path, options)
        .map_err(|error| refusal(format!("can't use its backing file {path:?}: {error}")))?;
    let file = Raw(Arc::new(image));
    if !is_qcow2 {
        return Ok(Some(Box::new(file)));
    }
    Ok(Some(Box::new(Qcow2::open_below(file, path.parent(), depth + 1)?)))
}
