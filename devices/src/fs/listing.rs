//! Directory listings.

use std::mem::MaybeUninit;

use ringlet_virtqueue::Writable;
use rustix::fs::{self, FileType, RawDir, SeekFrom};
use rustix::io::{Errno, Result};

use super::nodes::stat;
use super::protocol::{Dirent, EntryOut, IoIn};
use super::server::Server;

impl Server {
    /// Lists an open directory from the cookie in `request`. With `plus`, each entry is looked up.
    pub(super) fn list(&mut self, request: &IoIn, plus: bool, room: Writable) -> Result<usize> {
        let room = room.limit(request.size as usize);
        let mut rest = room;
        let outcome = self.fill(request, plus, &mut rest);
        // Entries that were counted as looked up must reach the guest, whatever failed later.
        match room.len() - rest.len() {
            0 => outcome.map(|()| 0),
            len => Ok(len),
        }
    }

    fn fill(&mut self, request: &IoIn, plus: bool, room: &mut Writable) -> Result<()> {
        let directory = self.files.get(request.fh as usize).ok_or(Errno::BADF)?;
        let filtered = self.nodes.is_filtered(directory.node)?;
        fs::seek(&directory.fd, SeekFrom::Start(request.offset))?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(&directory.fd, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name();
            let padding = name.count_bytes().next_multiple_of(8) - name.count_bytes();
            let prefix = if plus { size_of::<EntryOut>() } else { 0 };
            if prefix + size_of::<Dirent>() + name.count_bytes() + padding > room.len() {
                break;
            }
            // Node 0 means that the entry comes without attributes.
            let mut found = EntryOut::default();
            if (plus || filtered) && name != c"." && name != c".." {
                let stat = stat(&directory.fd, name);
                if filtered
                    && stat.and_then(|it| self.nodes.view(directory.node, name, &it)).is_err()
                {
                    continue;
                }
                if plus && let Ok(stat) = stat {
                    let id = self.nodes.remember(directory.node, name, &stat)?;
                    found = self.entry(id, &stat);
                }
            }
            let dirent = Dirent {
                ino: entry.ino(),
                off: entry.next_entry_cookie(),
                namelen: name.count_bytes() as u32,
                kind: match entry.file_type() {
                    FileType::Unknown => 0,
                    known => known.as_raw_mode() >> 12,
                },
            };
            if plus {
                room.put(&found);
            }
            room.put(&dirent);
            room.put(name.to_bytes());
            room.put(&[0u8; 8][..padding]);
        }
        Ok(())
    }
}
