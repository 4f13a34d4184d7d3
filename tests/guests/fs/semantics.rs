//! In a guest: the system calls that neither pjdfstest nor a shell's tools make.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};

use rustix::fs::{
    AtFlags, CWD, FallocateFlags, RenameFlags, SeekFrom, copy_file_range, fallocate, linkat,
    renameat_with, seek,
};
use rustix::io::Errno;

use super::programs::{Mapping, create};

pub fn main() {
    renames();
    files_without_names();
    ranges();
    let name = OsStr::from_bytes(b"\xff\n");
    fs::write(name, "").unwrap();
    assert!(fs::read_dir(".").unwrap().any(|entry| entry.unwrap().file_name() == name));
}

fn renames() {
    let rename = |from, to, flags| renameat_with(CWD, from, CWD, to, flags);
    for name in ["a", "b"] {
        fs::write(name, name).unwrap();
    }
    assert_eq!(rename("a", "b", RenameFlags::NOREPLACE), Err(Errno::EXIST));
    rename("a", "b", RenameFlags::EXCHANGE).unwrap();
    rename("a", "c", RenameFlags::WHITEOUT).unwrap();
    assert_eq!(["b", "c"].map(|name| fs::read(name).unwrap()), [b"a", b"b"]);
    assert!(fs::metadata("a").unwrap().file_type().is_char_device());
}

fn files_without_names() {
    let mut options = File::options();
    let mut file = options
        .read(true)
        .write(true)
        .custom_flags(libc::O_TMPFILE | libc::O_SYNC)
        .open(".")
        .unwrap();
    file.write_all(b"temporary").unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    linkat(CWD, &path, CWD, "named", AtFlags::SYMLINK_FOLLOW).unwrap();
    assert_eq!(
        (fs::read("named").unwrap(), file.metadata().unwrap().nlink()),
        (b"temporary".into(), 1)
    );
    fs::remove_file("named").unwrap();
    file.set_len(4).unwrap();
    assert_eq!((fs::read(path).unwrap(), file.metadata().unwrap().nlink()), (b"temp".into(), 0));
}

fn ranges() {
    const MIB: u64 = 1 << 20;
    let file = create("sparse");
    let copy = create("copy");
    file.write_all_at(b"data", 4 * MIB).unwrap();
    file.sync_all().unwrap();
    assert_eq!(
        (seek(&file, SeekFrom::Data(0)), seek(&file, SeekFrom::Hole(0))),
        (Ok(4 * MIB), Ok(0))
    );
    fallocate(&file, FallocateFlags::empty(), 4 * MIB, MIB).unwrap();
    let metadata = file.metadata().unwrap();
    assert!(metadata.len() == 5 * MIB && metadata.blocks() >= MIB / 512);
    assert_eq!(copy_file_range(&file, Some(&mut (4 * MIB)), &copy, Some(&mut 1), 4), Ok(4));
    // With DAX, the bytes of this write lie in the window, in a page that the file has grown into.
    file.write_all_at(b"more", 5 * MIB).unwrap();
    Mapping::new(&file).copy_to(5 * MIB, 4, &copy, 5).unwrap();
    assert_eq!(fs::read("copy").unwrap(), b"\0datamore");
}
