//! Finds the files in `/etc` that the host's programs reach through symbolic links.
//!
//! A package links its files in `/usr/share/NAME` or `/usr/lib/NAME` to `/etc/NAME`, so only those
//! directories are searched. Even that would slow a start down, so the links' paths are cached. They
//! are resolved anew at each start, and a stale cache therefore shows nothing that it shouldn't.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

/// The directories in which packages have their own subdirectories.
const PACKAGE_DIRECTORIES: [&str; 6] =
    ["usr/share", "usr/lib", "usr/lib64", "usr/libexec", "usr/local/share", "usr/local/lib"];
/// The levels of a package's directory that are searched.
const DEPTH: usize = 3;
/// The directories that links may lead to. openSUSE keeps its CA certificates in the second.
const DESTINATIONS: [&str; 2] = ["etc", "var/lib/ca-certificates"];
/// As in Linux.
const MAX_LINKS_IN_A_ROW: usize = 40;
const CACHE_FILE: &str = "default-root-links";

/// The host's file tree. Paths are relative to its root.
pub struct Tree<'a> {
    pub root: &'a Path,
    /// The names in `/etc`.
    pub etc: &'a BTreeSet<OsString>,
    /// The parts of `/etc` that are shown anyway. Links in them are followed too.
    pub shown: &'a [PathBuf],
}

impl Tree<'_> {
    /// Every path that a link leads to, or through, and that isn't shown anyway.
    pub fn linked_paths(&self, cache: Option<&Path>) -> Vec<PathBuf> {
        let cache = cache.map(|directory| directory.join(CACHE_FILE));
        let key = self.cache_key();
        let cached = cache.as_ref().and_then(|file| fs::read(file).ok()).unwrap_or_default();
        let links = match cached.strip_prefix(key.as_bytes()) {
            Some(list) => {
                let paths = list.split(|&byte| byte == 0).filter(|path| !path.is_empty());
                paths.map(|path| OsStr::from_bytes(path).into()).collect()
            }
            None => {
                let links = self.find_links();
                if let Some(file) = cache {
                    write_cache(&file, &key, &links);
                }
                links
            }
        };
        links.iter().flat_map(|link| self.follow(link)).collect()
    }

    /// Changes when a package comes or goes.
    fn cache_key(&self) -> String {
        let mut key = DefaultHasher::new();
        (self.etc, self.shown).hash(&mut key);
        for directory in PACKAGE_DIRECTORIES {
            self.root
                .join(directory)
                .metadata()
                .and_then(|stat| stat.modified())
                .ok()
                .hash(&mut key);
        }
        format!("{:016x}\0", key.finish())
    }

    /// Enough links to reach every linked path.
    fn find_links(&self) -> Vec<PathBuf> {
        let mut pending = Vec::from_iter(self.shown.iter().map(|path| (path.clone(), DEPTH)));
        // Its thousand links lead back to /usr.
        pending.retain(|(path, _)| !path.ends_with("alternatives"));
        for directory in PACKAGE_DIRECTORIES.map(Path::new) {
            let packages = self.entries(directory).filter(|(name, _)| self.etc.contains(name));
            pending.extend(packages.map(|(name, _)| (directory.join(name), DEPTH)));
        }
        let mut links = Vec::new();
        let mut reached = BTreeSet::new();
        while let Some((path, depth)) = pending.pop() {
            let new = Vec::from_iter(self.follow(&path).filter(|path| !reached.contains(path)));
            if !new.is_empty() {
                links.push(path);
                pending.extend(new.iter().map(|path| (path.clone(), DEPTH)));
                reached.extend(new);
            } else if depth > 0 && !self.root.join(&path).is_symlink() {
                let below = self.entries(&path).filter(|(_, kind)| !kind.is_file());
                pending.extend(below.map(|(name, _)| (path.join(name), depth - 1)));
            }
        }
        links
    }

    fn entries(&self, directory: &Path) -> impl Iterator<Item = (OsString, fs::FileType)> + use<> {
        let entries = fs::read_dir(self.root.join(directory)).into_iter().flatten().flatten();
        entries.filter_map(|entry| Some((entry.file_name(), entry.file_type().ok()?)))
    }

    /// The paths that `link` leads through, as far as they may be shown and aren't yet.
    fn follow(&self, link: &Path) -> impl Iterator<Item = PathBuf> + use<'_> {
        let chain = std::iter::successors(self.target_of(link), |path| self.target_of(path));
        chain.take(MAX_LINKS_IN_A_ROW).filter(|path| {
            let is_destination = DESTINATIONS.iter().any(|directory| path.starts_with(directory));
            is_destination
                && path != "etc"
                && !self.shown.iter().any(|shown| path.starts_with(shown))
        })
    }

    fn target_of(&self, link: &Path) -> Option<PathBuf> {
        let target = self.root.join(link).read_link().ok()?;
        let mut path = link.parent()?.to_owned();
        for component in target.components() {
            match component {
                Component::RootDir => path.clear(),
                Component::ParentDir => _ = path.pop(),
                Component::Normal(name) => path.push(name),
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Some(path)
    }
}

/// After a failure, the next start just searches again.
fn write_cache(file: &Path, key: &str, links: &[PathBuf]) {
    let mut contents = key.as_bytes().to_vec();
    for link in links {
        contents.extend([link.as_os_str().as_bytes(), b"\0"].concat());
    }
    let partial = file.with_extension(std::process::id().to_string());
    let written = ringlet_sys::sigxfsz::blocked_during(|| {
        fs::create_dir_all(file.parent().unwrap_or(file))?;
        fs::write(&partial, contents)?;
        fs::rename(&partial, file)
    });
    if written.is_err() {
        let _ = fs::remove_file(partial);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// The linked paths in a tree that has these links, with and without the cache.
    fn linked_paths(links: &[(&str, &str)]) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        for (link, target) in links {
            fs::create_dir_all(root.join(link).parent().unwrap()).unwrap();
            symlink(target, root.join(link)).unwrap();
        }
        let etc = ["maven", "ssl", "tool"].map(OsString::from).into();
        let tree = Tree { root, etc: &etc, shown: &["etc/ssl/certs".into()] };
        let [searched, cached] = [(); 2].map(|()| tree.linked_paths(Some(root)));
        assert!(root.join(CACHE_FILE).exists() && searched == cached);
        let paths = BTreeSet::from_iter(cached.iter().map(|path| path.display().to_string()));
        paths.into_iter().collect()
    }

    #[test]
    fn packages_links_are_followed_to_their_ends() {
        let paths = linked_paths(&[
            ("usr/share/maven/bin/m2.conf", "/etc/maven/m2.conf"),
            ("usr/lib/tool/conf", "../../../etc/tool/current"),
            ("etc/tool/current", "v2"),
            ("etc/tool/v2/rules", "/etc/rules"),
        ]);
        assert_eq!(paths, ["etc/maven/m2.conf", "etc/rules", "etc/tool/current", "etc/tool/v2"]);
    }

    #[test]
    fn links_in_shown_directories_are_followed() {
        let bundle = "../../ca-certificates/extracted/tls-ca-bundle.pem";
        let paths = linked_paths(&[
            ("etc/ssl/certs/ca-certificates.crt", bundle),
            ("etc/ssl/certs/hash.0", "ca-certificates.crt"),
        ]);
        assert_eq!(paths, ["etc/ca-certificates/extracted/tls-ca-bundle.pem"]);
    }

    #[test]
    fn links_reach_nothing_outside_etc_nor_all_of_it() {
        let paths = linked_paths(&[
            ("usr/share/tool/all", "/etc"),
            ("usr/share/tool/root", "/etc/.."),
            ("usr/share/tool/home", "/home/user"),
            ("usr/share/tool/data", "/var/lib/tool"),
            ("usr/share/tool/loop", "loop"),
        ]);
        assert!(paths.is_empty(), "{paths:?}");
    }
}
