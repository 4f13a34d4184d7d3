//! Translates user and group ids between a guest and the host.

use std::str::FromStr;

/// The id that the guest sees in place of a host's id that isn't mapped.
const NOBODY: u32 = 65534;

/// Maps `count` ids that start at `guest` to as many that start at `host`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct IdRange {
    pub guest: u32,
    pub host: u32,
    pub count: u32,
}

impl FromStr for IdRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split(':').map(str::parse).collect::<Result<Vec<_>, _>>().as_deref() {
            Ok(&[guest, host, count]) => Ok(Self { guest, host, count }),
            _ => Err("write a range of ids as GUEST:HOST:COUNT, like 0:1000:1"),
        }
    }
}

/// A one-to-one map of ids. Without any range, each id maps to itself.
#[derive(Clone, Default)]
pub struct IdMap {
    ranges: Vec<IdRange>,
    /// One id of the host, and the id that the guest sees in its place.
    alias: Option<(u32, u32)>,
}

impl IdMap {
    /// Shows `host` as 0, and leaves every other id as it is.
    pub fn with_root(host: u32) -> Self {
        Self::with_alias(host, 0)
    }

    /// Shows `host` as `guest`, and leaves every other id as it is.
    pub fn with_alias(host: u32, guest: u32) -> Self {
        Self { ranges: Vec::new(), alias: Some((host, guest)) }
    }

    /// Refuses ranges that overlap on either side.
    pub fn new(ranges: &[IdRange]) -> Result<Self, String> {
        for (index, &IdRange { guest, host, count }) in ranges.iter().enumerate() {
            let shown = format!("the range of ids {guest}:{host}:{count}");
            if count == 0 || guest.max(host).checked_add(count).is_none() {
                return Err(format!("{shown} must have at least one, and end below {}", u32::MAX));
            }
            let meets = |start, other, len| start < other + len && other < start + count;
            let overlaps = |other: &IdRange| {
                meets(guest, other.guest, other.count) || meets(host, other.host, other.count)
            };
            if ranges[..index].iter().any(overlaps) {
                return Err(format!("{shown} overlaps another; map each id once"));
            }
        }
        Ok(Self { ranges: ranges.into(), alias: None })
    }

    fn translate(&self, id: u32, ends: impl Fn(&IdRange) -> (u32, u32)) -> Option<u32> {
        let within = |range: &IdRange| {
            let (from, to) = ends(range);
            id.checked_sub(from).filter(|&offset| offset < range.count).map(|offset| to + offset)
        };
        if self.ranges.is_empty() { Some(id) } else { self.ranges.iter().find_map(within) }
    }

    /// Whether the guest has an id for each of the host's.
    pub(super) fn maps_all_ids(&self) -> bool {
        self.ranges.is_empty()
    }

    pub(super) fn has_host(&self, id: u32) -> bool {
        self.translate(id, |range| (range.host, range.guest)).is_some()
    }

    pub(super) fn to_host(&self, id: u32) -> Option<u32> {
        if let Some((host, _)) = self.alias.filter(|&(_, guest)| guest == id) {
            return Some(host);
        }
        self.translate(id, |range| (range.guest, range.host))
    }

    pub(super) fn to_guest(&self, id: u32) -> u32 {
        if let Some((_, guest)) = self.alias.filter(|&(host, _)| host == id) {
            return guest;
        }
        self.translate(id, |range| (range.host, range.guest)).unwrap_or(NOBODY)
    }
}
