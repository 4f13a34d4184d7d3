//! Directory listings.

use std::mem::MaybeUninit;

use ringlet_virtqueue::Writable;
use rustix::fs::{self, Access, FileType, RawDir, SeekFrom};
use rustix::io::Result;

use super::names::find;
use super::nodes::HostFile;
use super::protocol::{Dirent, EntryOut, IoIn};
use super::server::Server;

impl Server {
    /// Lists an open directory from the cookie in `request`. With `plus`, each entry is looked up.
    pub(super) fn list(&self, request: &IoIn, plus: bool, out: Writable) -> Result<usize> {
        let out = out.limit(request.size as usize);
        let mut rest = out;
        let result = self.write_entries(request, plus, &mut rest);
        // Entries whose lookup count was raised must reach the guest, even if a later entry failed.
        match out.len() - rest.len() {
            0 => result.map(|()| 0),
            len => Ok(len),
        }
    }

    fn write_entries(&self, request: &IoIn, plus: bool, out: &mut Writable) -> Result<()> {
        let directory = self.file(request.fh)?;
        let filtered = self.nodes.lock().is_filtered(directory.node)?;
        let validity = self.validity(directory.node);
        let may_search = self.check_access(directory.node, Access::EXEC_OK).is_ok();
        let may_have_devices = self.may_have_devices(&directory.fd);
        fs::seek(&directory.fd, SeekFrom::Start(request.offset))?;
        // Entries that don't fit in the reply must be read again. With attributes few fit, so read
        // fewer.
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(&directory.fd, &mut buffer[..if plus { 1024 } else { 4096 }]);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name();
            if name != c"." && name != c".." && !self.options.filter.shows(name) {
                continue;
            }
            let padding = name.count_bytes().next_multiple_of(8) - name.count_bytes();
            let prefix = if plus { size_of::<EntryOut>() } else { 0 };
            if prefix + size_of::<Dirent>() + name.count_bytes() + padding > out.len() {
                break;
            }
            // Node 0 means that the entry comes without attributes.
            let mut lookup = EntryOut::default();
            if (plus || filtered) && name != c"." && name != c".." {
                let file = find(&directory.fd, directory.node, name);
                let is_shown = |file: &HostFile| {
                    self.nodes.lock().view(directory.node, name, &file.stat).is_ok()
                };
                if filtered && !file.as_ref().is_ok_and(is_shown) {
                    continue;
                }
                if plus
                    && may_search
                    && let Ok(file) = file
                {
                    lookup = self.entry(&file, name, validity)?;
                }
            }
            let dirent = Dirent {
                ino: entry.ino(),
                off: entry.next_entry_cookie(),
                namelen: name.count_bytes() as u32,
                kind: match entry.file_type() {
                    FileType::Unknown => 0,
                    FileType::RegularFile if may_have_devices => 0,
                    known => known.as_raw_mode() >> 12,
                },
            };
            if plus {
                out.put(&lookup);
            }
            out.put(&dirent);
            out.put(name.to_bytes());
            out.put(&[0u8; 8][..padding]);
        }
        Ok(())
    }
}
