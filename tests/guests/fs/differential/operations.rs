//! The operations of the differential test. Guests and the host run the same code.

use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{self, AtFlags, Dir, FlockOperation, Mode, OFlags, XattrFlags};

/// The directory beside the one under test, with more files than a server keeps open.
pub const OTHERS: &str = "others";
pub const OTHER_COUNT: usize = 70;

/// A guest or the host, with the files that it keeps open between its turns.
pub struct Party {
    root: File,
    file: Option<File>,
    /// This and `path` are `O_PATH`, like a working directory, so the server sees no `OPEN` for
    /// them.
    directory: Option<File>,
    path: Option<File>,
}

fn open(directory: &File, path: &str, flags: OFlags) -> io::Result<File> {
    Ok(fs::openat(directory, path, flags, Mode::from_raw_mode(0o644))?.into())
}

fn describe(metadata: &Metadata) -> String {
    let size_and_links = metadata.is_file().then(|| (metadata.len(), metadata.nlink()));
    format!("{:o} {size_and_links:?}", metadata.mode())
}

fn read_all(mut file: File) -> io::Result<String> {
    let mut text = String::new();
    file.read_to_string(&mut text).map(|_| text)
}

fn list(directory: &File, path: &str) -> io::Result<Vec<String>> {
    let directory: OwnedFd = open(directory, path, OFlags::DIRECTORY)?.into();
    let mut names = Vec::new();
    for entry in Dir::new(directory)? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    Ok(names)
}

fn held(file: &Option<File>) -> io::Result<&File> {
    file.as_ref().ok_or(io::ErrorKind::NotConnected.into())
}

impl Party {
    pub fn new(root: impl AsRef<Path>) -> Self {
        Self { root: File::open(root).unwrap(), file: None, directory: None, path: None }
    }

    /// Performs `line`, which is a verb, two paths and a text, and returns the result as text.
    pub fn perform(&mut self, line: &str) -> String {
        let [verb, path, other, text] = Vec::from_iter(line.split(' '))[..] else {
            panic!("{line}")
        };
        let result = match verb {
            "hold" | "hold-directory" | "hold-path" => {
                self.hold(verb, path).map(|()| String::new())
            }
            _ => self
                .observe(verb, path)
                .unwrap_or_else(|| self.change(verb, path, other, text).map(|()| String::new())),
        };
        format!("{:?}", result.map_err(|error| error.to_string()))
    }

    fn hold(&mut self, verb: &str, path: &str) -> io::Result<()> {
        let (holder, flags) = match verb {
            "hold" => (&mut self.file, OFlags::RDWR),
            "hold-directory" => (&mut self.directory, OFlags::PATH | OFlags::DIRECTORY),
            _ => (&mut self.path, OFlags::PATH),
        };
        *holder = Some(open(&self.root, path, flags)?);
        Ok(())
    }

    fn observe(&self, verb: &str, path: &str) -> Option<io::Result<String>> {
        let root = &self.root;
        let read_held = || {
            let (file, mut buffer) = (held(&self.file)?, vec![0; 1 << 16]);
            let len = file.read_at(&mut buffer, 0)?;
            Ok(format!(
                "{} {}",
                String::from_utf8_lossy(&buffer[..len]),
                describe(&file.metadata()?)
            ))
        };
        let name = path.rsplit('/').next().unwrap();
        Some(match verb {
            "read" => open(root, path, OFlags::RDONLY).and_then(read_all),
            "open-stat" => (|| Ok(describe(&open(root, path, OFlags::RDONLY)?.metadata()?)))(),
            "stat" => {
                (|| Ok(describe(&open(root, path, OFlags::PATH | OFlags::NOFOLLOW)?.metadata()?)))()
            }
            "list" => list(root, path).map(|names| names.join(",")),
            "readlink" => (|| Ok(format!("{:?}", fs::readlinkat(root, path, Vec::new())?)))(),
            "getxattr" => (|| {
                let mut value = [0; 64];
                let len = fs::fgetxattr(open(root, path, OFlags::RDONLY)?, "user.a", &mut value)?;
                Ok(String::from_utf8_lossy(&value[..len]).into())
            })(),
            "read-held" => read_held(),
            "lock-and-read-held" => (|| {
                fs::flock(held(&self.file)?, FlockOperation::NonBlockingLockExclusive)?;
                read_held()
            })(),
            "stat-held-path" => (|| Ok((held(&self.path)?.metadata()?.nlink() > 0).to_string()))(),
            "read-in-held" => (|| read_all(open(held(&self.directory)?, name, OFlags::RDONLY)?))(),
            // A directory that has been deleted is either empty or missing.
            "list-held" => held(&self.directory).and_then(|directory| match list(directory, ".") {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
                names => Ok(names?.join(",")),
            }),
            "use-others" => (0..OTHER_COUNT)
                .map(|index| {
                    read_all(open(root, &format!("../{OTHERS}/{index}/file"), OFlags::RDONLY)?)
                })
                .collect(),
            _ => return None,
        })
    }

    fn change(&self, verb: &str, path: &str, other: &str, text: &str) -> io::Result<()> {
        let root = &self.root;
        let bytes = text.as_bytes();
        let create = OFlags::WRONLY | OFlags::CREATE;
        let name = path.rsplit('/').next().unwrap();
        match verb {
            "write" => open(root, path, create | OFlags::TRUNC)?.write_all(bytes)?,
            "overwrite" => open(root, path, OFlags::WRONLY)?.write_all(bytes)?,
            "append" => open(root, path, create | OFlags::APPEND)?.write_all(bytes)?,
            "truncate" => open(root, path, OFlags::WRONLY)?.set_len(text.len() as u64)?,
            "replace" => {
                open(root, "new", create | OFlags::TRUNC)?.write_all(bytes)?;
                fs::renameat(root, "new", root, path)?;
            }
            "mkdir" => fs::mkdirat(root, path, Mode::from_raw_mode(0o755))?,
            "rmdir" => fs::unlinkat(root, path, AtFlags::REMOVEDIR)?,
            "unlink" => fs::unlinkat(root, path, AtFlags::empty())?,
            "rename" => {
                // As `mv` does. Otherwise, renaming a directory that another party has moved takes
                // the agent's help, which a daemon doesn't have.
                for path in [path, other] {
                    let _ = fs::statat(root, path, AtFlags::SYMLINK_NOFOLLOW);
                }
                fs::renameat(root, path, root, other)?;
            }
            "link" => fs::linkat(root, path, root, other, AtFlags::empty())?,
            "symlink" => fs::symlinkat(name, root, other)?,
            "chmod" => {
                let mode = Mode::from_raw_mode(0o700 | (text.len() as u32 & 0o77));
                fs::chmodat(root, path, mode, AtFlags::empty())?;
            }
            "setxattr" => {
                let file = open(root, path, OFlags::RDONLY)?;
                fs::fsetxattr(file, "user.a", bytes, XattrFlags::empty())?;
            }
            "write-held" => held(&self.file)?.write_all_at(bytes, 2)?,
            "unlock-held" => fs::flock(held(&self.file)?, FlockOperation::Unlock)?,
            "write-in-held" => open(held(&self.directory)?, name, create)?.write_all(bytes)?,
            _ => panic!("there is no verb {verb}"),
        }
        Ok(())
    }
}

/// In a guest: performs each line of input and prints the result, until `leave`. `enter DIRECTORY`
/// starts a new party.
pub fn main() {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let mut party = None;
    for line in io::stdin().lines().map(Result::unwrap).take_while(|line| line != "leave") {
        match line.strip_prefix("enter ") {
            Some(directory) => {
                party = Some(Party::new(directory));
                println!();
            }
            None => println!("{}", party.as_mut().unwrap().perform(&line)),
        }
    }
}
