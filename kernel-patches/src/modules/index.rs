//! Reads the index files that `depmod` writes beside a kernel's modules.

/// A device node that belongs to a module. Opening it makes the kernel ask for that module.
#[derive(Debug, PartialEq)]
#[allow(missing_docs)]
pub struct DeviceNode {
    /// Relative to `/dev`.
    pub path: String,
    pub is_block: bool,
    pub major: u32,
    pub minor: u32,
}

/// Linux treats `-` and `_` in names and aliases as the same.
fn is_same_name(one: &str, other: &str) -> bool {
    let normalize = |byte| if byte == b'-' { b'_' } else { byte };
    one.len() == other.len() && one.bytes().map(normalize).eq(other.bytes().map(normalize))
}

/// Whether `file` holds the module `name`.
pub fn is_module(file: &str, name: &str) -> bool {
    let stem = file.rsplit('/').next().and_then(|file| file.split('.').next());
    stem.is_some_and(|stem| is_same_name(stem, name))
}

/// The files of the module `name` and of all that it depends on, in the order to load them, according
/// to `modules.dep`. There are none if `name` is no module.
pub fn load_order<'a>(dependencies: &'a str, name: &str) -> Vec<&'a str> {
    let mut lines = dependencies.lines().filter_map(|line| line.split_once(':'));
    match lines.find(|(file, _)| is_module(file, name)) {
        // A line lists all of a module's dependencies, in the reverse of their load order.
        Some((file, needs)) => needs.split_whitespace().rev().chain([file]).collect(),
        None => Vec::new(),
    }
}

/// The modules that answer to `alias`, according to `modules.alias`.
///
/// Only hardware's aliases have a wildcard before their end, and the kernel never asks for those.
pub fn modules_with_alias<'a>(aliases: &'a str, alias: &str) -> Vec<&'a str> {
    let matches = |pattern: &str| match pattern.strip_suffix('*') {
        Some(prefix) => alias.get(..prefix.len()).is_some_and(|start| is_same_name(start, prefix)),
        None => is_same_name(alias, pattern),
    };
    let lines = aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.rsplit_once(' '));
    lines.filter(|(pattern, _)| matches(pattern)).map(|(_, module)| module).collect()
}

/// The nodes in `modules.devname`, whose lines are like `tun net/tun c10:200`.
pub fn device_nodes(devname: &str) -> Vec<DeviceNode> {
    let parse = |line: &str| {
        let [_module, path, number] = Vec::from_iter(line.split(' '))[..] else { return None };
        let (kind, number) = number.split_at_checked(1)?;
        let (major, minor) = number.split_once(':')?;
        let major = major.parse().ok()?;
        let minor = minor.parse().ok()?;
        Some(DeviceNode { path: path.into(), is_block: kind == "b", major, minor })
    };
    devname.lines().filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dependencies_load_first() {
        let dependencies = "k/kvm-amd.ko.xz: k/kvm.ko.xz k/irq.ko.xz\nk/kvm.ko.xz: k/irq.ko.xz\n";
        assert_eq!(
            load_order(dependencies, "kvm_amd"),
            ["k/irq.ko.xz", "k/kvm.ko.xz", "k/kvm-amd.ko.xz"]
        );
        assert_eq!(load_order(dependencies, "kvm"), ["k/irq.ko.xz", "k/kvm.ko.xz"]);
        assert!(load_order(dependencies, "../k/kvm").is_empty());
    }

    #[test]
    fn aliases_match_whole_or_by_their_start() {
        let aliases = "# Aliases\nalias fs-vfat vfat\nalias block-major-7-* loop\n\
            alias crypto-crc32c crc32c_intel\nalias crypto-crc32c crc32c_generic\n";
        assert_eq!(modules_with_alias(aliases, "fs_vfat"), ["vfat"]);
        assert_eq!(modules_with_alias(aliases, "block-major-7-12"), ["loop"]);
        assert_eq!(
            modules_with_alias(aliases, "crypto-crc32c"),
            ["crc32c_intel", "crc32c_generic"]
        );
        for other in ["fs-vfat2", "block-major-70-1", "block", ""] {
            assert!(modules_with_alias(aliases, other).is_empty(), "{other}");
        }
    }

    #[test]
    fn device_nodes_have_their_kinds_and_numbers() {
        let nodes =
            device_nodes("# Device nodes to trigger on-demand loading.\ntun net/tun c10:200\n");
        assert_eq!(
            nodes,
            [DeviceNode { path: "net/tun".into(), is_block: false, major: 10, minor: 200 }]
        );
    }
}
