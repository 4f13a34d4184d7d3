//! A filter that shows only chosen parts of a directory tree.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{FileType, Mode};

/// The paths that a guest sees, initially none. Even among them, the guest sees only what every
/// user of the host may read.
#[derive(Clone, Default)]
pub struct View {
    /// The entries that have their own view. `None` hides an entry.
    rules: HashMap<OsString, Option<Arc<View>>>,
    shows_the_rest: bool,
    /// Names that the rest doesn't include, at any depth.
    exceptions: &'static [&'static str],
}

impl View {
    /// Shows `path`, everything below it, and the directories that lead to it.
    pub fn show(&mut self, path: &Path) {
        self.show_except(path, &[]);
    }

    /// Like [`show`](Self::show), without the entries below `path` that have one of these names.
    pub fn show_except(&mut self, path: &Path, exceptions: &'static [&'static str]) {
        let mut view = self;
        for name in names(path) {
            let whole = view.without_rules();
            let rule = view.rules.entry(name.into()).or_default();
            view = Arc::make_mut(rule.get_or_insert_with(|| Arc::new(whole)));
        }
        if !view.shows_the_rest {
            view.show_the_rest(exceptions);
        }
    }

    fn show_the_rest(&mut self, exceptions: &'static [&'static str]) {
        self.shows_the_rest = true;
        self.exceptions = exceptions;
        // These directories have only led to other paths so far.
        for view in self.rules.values_mut().flatten().filter(|view| !view.shows_the_rest) {
            Arc::make_mut(view).show_the_rest(exceptions);
        }
    }

    /// The view of an entry that has no rule.
    fn without_rules(&self) -> Self {
        Self { rules: HashMap::new(), ..*self }
    }

    /// Hides `path`, which an earlier [`show`](Self::show) may have covered.
    pub fn hide(&mut self, path: &Path) {
        let mut view = self;
        let mut names = names(path).peekable();
        while let Some(name) = names.next() {
            let unnamed = view.shows_the_rest.then(|| Arc::new(view.without_rules()));
            let rule = view.rules.entry(name.into()).or_insert(unnamed);
            if names.peek().is_none() {
                *rule = None;
            }
            let Some(below) = rule else { return };
            view = Arc::make_mut(below);
        }
    }

    /// The outermost paths that are shown, if this is the view of `directory`. Symbolic links are
    /// left out, since the guest follows them itself.
    pub(super) fn shown(&self, directory: &Path) -> Vec<PathBuf> {
        if self.shows_the_rest {
            return if directory.is_symlink() { Vec::new() } else { vec![directory.into()] };
        }
        let below = self.rules.iter().filter_map(|(name, rule)| Some((name, rule.as_ref()?)));
        below.flat_map(|(name, view)| view.shown(&directory.join(name))).collect()
    }

    /// The view of the entry `name` with `mode`, unless it is hidden.
    pub(super) fn enter(self: &Arc<Self>, name: &CStr, mode: u32) -> Option<Arc<Self>> {
        let needed = match FileType::from_raw_mode(mode) {
            FileType::Directory => Mode::ROTH | Mode::XOTH,
            _ => Mode::ROTH,
        };
        if !Mode::from_raw_mode(mode).contains(needed) {
            return None;
        }
        match self.rules.get(OsStr::from_bytes(name.to_bytes())) {
            Some(rule) => rule.clone(),
            None if !self.shows_the_rest => None,
            None if self.exceptions.iter().any(|other| other.as_bytes() == name.to_bytes()) => None,
            None if self.rules.is_empty() => Some(self.clone()),
            None => Some(Arc::new(self.without_rules())),
        }
    }
}

fn names(path: &Path) -> impl Iterator<Item = &OsStr> {
    path.components().filter_map(|component| match component {
        Component::Normal(name) => Some(name),
        _ => None,
    })
}
