//! Random bytes from the host's kernel.

use std::io;

use rustix::rand::{GetRandomFlags, getrandom};

pub fn bytes<const N: usize>() -> io::Result<[u8; N]> {
    const { assert!(N <= 256, "Linux may cut a longer request short") };
    let mut bytes = [0; N];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(bytes)
}
