//! Recognizes compression by its first bytes, as engines do, since media types are often wrong.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;

use crate::error::fail;

enum Compression {
    None,
    Gzip,
    Zstd,
}

fn recognize(start: &[u8]) -> io::Result<Compression> {
    Ok(match start {
        [0x1f, 0x8b, 8, ..] => Compression::Gzip,
        // A frame with data, or a skippable one.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] | [b'B', b'Z', b'h', _, 0x31, 0x41, 0x59, ..] => {
            fail!("it is compressed with xz or bzip2; use gzip or zstd")
        }
        _ => Compression::None,
    })
}

pub fn is_compressed(start: &[u8]) -> io::Result<bool> {
    Ok(!matches!(recognize(start)?, Compression::None))
}

pub fn decompress<'a>(reader: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut reader = BufReader::with_capacity(1 << 17, reader);
    Ok(match recognize(reader.fill_buf()?)? {
        Compression::None => Box::new(reader),
        Compression::Gzip => Box::new(MultiGzDecoder::new(reader)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(reader)?),
    })
}
