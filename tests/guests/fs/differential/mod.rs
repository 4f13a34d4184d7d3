//! Seeded operations, in turns from two guests and the host, beside the same on a local directory.

pub mod operations;

use std::fs;
use std::path::Path;

use operations::{OTHER_COUNT, OTHERS, Party};
use rustix::fs::Mode;

use super::model::Random;
use super::programs::Repl;
use crate::support::*;

const SH: Script = Script::new(include_str!("mod.sh"));

/// The operations. Some are listed more than once, to be chosen more often.
const VERBS: &str = "write write overwrite append truncate replace mkdir mkdir rmdir unlink rename \
    rename rename symlink chmod setxattr hold hold-directory write-held unlock-held write-in-held \
    read read open-stat list readlink getxattr lock-and-read-held read-in-held list-held";
/// Only an open or a lock is sure to see a change that was made through a new hard link. So a run
/// has either hard links, or these operations.
const WITHOUT_OPEN: &str = "stat stat read-held read-held hold-path stat-held-path";

/// Makes `directory` on the host, with the directories `shared` and `local` of a run.
pub fn make_layout(directory: &str) {
    host(&SH.call(&format!("make_layout {directory} {OTHERS} {OTHER_COUNT}")));
}

/// The sorted paths of everything below `directory`.
fn existing(directory: &Path) -> Vec<String> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.file_type().unwrap().is_dir() {
            paths.extend(existing(&entry.path()).iter().map(|below| format!("{name}/{below}")));
        }
        paths.push(name);
    }
    paths.sort();
    paths
}

/// A random path: mostly an `existing` path, and otherwise a child or a sibling of one.
fn path(random: &mut Random, existing: &[String]) -> String {
    let name = ["a", "b", "c", "d"][random.below(4) as usize];
    let Some(known) = existing.get(random.below(existing.len() as u64 + 1) as usize) else {
        return name.into();
    };
    match random.below(6) {
        0 => format!("{known}/{name}"),
        1 | 2 => Path::new(known).with_file_name(name).display().to_string(),
        _ => known.clone(),
    }
}

/// `directory` has the layout of [`make_layout`], and the guests see it at `mount_point`. Odd seeds make links.
pub fn run(guests: &mut [Repl; 2], directory: &str, mount_point: &str, seed: u64, steps: usize) {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let verbs = format!("{VERBS} {}", if seed % 2 == 1 { "link link" } else { WITHOUT_OPEN });
    let verbs = Vec::from_iter(verbs.split_whitespace());
    for guest in guests.iter_mut() {
        guest.ask(&format!("enter {mount_point}/shared"));
    }
    let mut on_host = Party::new(format!("{directory}/shared"));
    let mut references = [(); 3].map(|()| Party::new(format!("{directory}/local")));
    let mut random = Random(seed);
    let mut history = String::new();
    let mut successes = 0;
    for step in 0..steps {
        let (party, verb) = match step % 200 {
            turn @ (100 | 101) => (turn - 100, "use-others"),
            _ => (random.below(3) as usize, verbs[random.below(verbs.len() as u64) as usize]),
        };
        let text = step.to_string().repeat(1 + random.below(4) as usize);
        let existing = existing(&Path::new(directory).join("local"));
        let [one, other] = [(); 2].map(|()| path(&mut random, &existing));
        let line = format!("{verb} {one} {other} {text}");
        let expected = references[party].perform(&line);
        let result = match guests.get_mut(party) {
            Some(guest) => guest.ask(&line),
            None => on_host.perform(&line),
        };
        if result.starts_with("Ok") {
            successes += 1;
            history += &format!("{party}: {line}\n");
        }
        assert_eq!(
            result, expected,
            "{party}: {line}, in {directory} with seed {seed}, after\n{history}"
        );
    }
    assert!(successes > steps / 4, "only {successes} operations worked");
    let [shared, local] = ["shared", "local"]
        .map(|name| host(&SH.call(&format!("describe_tree {directory}/{name}"))));
    assert_eq!(shared, local, "in {directory} with seed {seed}");
}

/// Mounts each kind of file system below `disks`, with a layout for each of `seeds`. Returns the
/// layouts' directories below `disks`, each with its seed.
pub fn on_each_file_system(seeds: std::ops::Range<u64>) -> Vec<(String, u64)> {
    const KINDS: [&str; 6] = ["ext4", "xfs", "btrfs", "tmpfs", "overlay", "overlay-on-two"];
    let modules = host_kernel_tree().display().to_string();
    for seed in seeds.clone() {
        make_layout(&format!("layout/{seed}"));
    }
    host(&SH.call(&format!("mount_each_file_system '{modules}'")));
    let runs = |kind| seeds.clone().map(move |seed| (format!("{kind}/{seed}"), seed));
    KINDS.into_iter().flat_map(runs).collect()
}
