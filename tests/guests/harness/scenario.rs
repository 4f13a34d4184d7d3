//! What a scenario says about itself, and the cases that follow from that.

use ringlet::Ring;

use crate::support::Guest;

/// A guest kernel.
#[derive(Clone, Copy, PartialEq)]
pub enum Kernel {
    /// Ringlet's, with its patches.
    Ringlet,
    /// A distribution's, which takes about three times as long to boot.
    Distribution,
}

/// Where a scenario runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Host {
    /// This machine if KVM works here, and otherwise an emulated host that other cases reuse.
    Any,
    /// Like `Any`, with at least two CPUs that really run in parallel.
    Parallel,
    /// This machine, with or without KVM.
    Native,
    /// An emulated host that other cases reuse. The scenario is root, in its own mount namespace.
    Emulated,
    /// An emulated host of its own, whose kernel state the scenario may change.
    Private,
    /// A private host that boots Ringlet's host kernel.
    PatchedKernel,
    /// A private host with PCI devices behind an IOMMU.
    Iommu,
}

/// Whether a scenario applies to Arm, and on which emulated Arm hosts its quick cases run.
#[derive(Clone, Copy, PartialEq)]
pub enum Arm {
    /// It tests what Ringlet has only on x86-64, or needs a program that the tests have only for that.
    No,
    /// On a host with a distribution's kernel.
    Yes,
    /// On that, and on one whose pages have 64 KiB.
    LargePages,
    /// On both of those, and never on x86-64.
    Only,
}

/// A part of `make test-all`.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    /// The cases that `make test` runs.
    Quick,
    /// The further combinations of kernel and ring layout.
    Matrix,
    /// Rare configurations and slow peers, of features that a quick case also covers.
    Exotic,
    /// Other CPUs, host kernels and distributions, and the packages.
    Hosts,
    /// A Kubernetes cluster.
    Cluster,
    /// Scenarios again, with many more rounds or modes.
    Long,
    /// The quick cases again, on emulated Arm hosts.
    Arm,
    /// Every device under load, for `RINGLET_TEST_SOAK_SECONDS`.
    Soak,
    /// On an Arm machine, the cases that can't run there.
    X86,
}

impl Part {
    pub const ALL: [Self; 9] = [
        Self::Quick,
        Self::Matrix,
        Self::Exotic,
        Self::Hosts,
        Self::Cluster,
        Self::Long,
        Self::Arm,
        Self::Soak,
        Self::X86,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Quick => "quick",
            Self::Matrix => "matrix",
            Self::Exotic => "exotic",
            Self::Hosts => "hosts",
            Self::Cluster => "cluster",
            Self::Long => "long",
            Self::Arm => "arm",
            Self::X86 => "x86",
            Self::Soak => "soak",
        }
    }
}

/// A test function and its axes. It has a case for each of its kernels with each of its rings.
#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    pub run: fn(&Guest),
    pub kernels: &'static [Kernel],
    pub rings: &'static [Ring],
    pub host: Host,
    /// Whether it runs as root of its own user, mount and network namespaces.
    pub isolated: bool,
    /// The cases that `make test` runs. `None` means the first kernel with the first ring.
    pub quick: Option<&'static [(Kernel, Ring)]>,
    /// The part that has the other cases.
    pub rest: Part,
    /// The part that has one more case, of the first kernel and ring, with [`Guest::long`] set.
    pub long: Option<Part>,
    /// Roughly how long the first case takes on an emulated host. It only orders the cases.
    pub seconds: u32,
    pub arm: Arm,
}

impl Scenario {
    /// The values of the fields that [`scenarios!`](crate::scenarios) lets a scenario leave out.
    pub const DEFAULTS: Self = Self {
        name: "",
        run: |_| {},
        kernels: &[],
        rings: &[],
        host: Host::Any,
        isolated: false,
        quick: None,
        rest: Part::Matrix,
        long: None,
        seconds: 5,
        arm: Arm::Yes,
    };

    pub fn cases(&self) -> Vec<Case> {
        let first = [(self.kernels[0], self.rings[0])];
        let quick = self.quick.unwrap_or(&first);
        for (kernel, ring) in quick {
            let is_on_axes = self.kernels.contains(kernel) && self.rings.contains(ring);
            assert!(is_on_axes, "{} has a quick case outside its kernels and rings", self.name);
        }
        let mut cases = Vec::new();
        for &kernel in self.kernels {
            for &ring in self.rings {
                let part = if quick.contains(&(kernel, ring)) { Part::Quick } else { self.rest };
                cases.push(Case { scenario: *self, kernel, ring, part, long: false, arm: Arm::No });
            }
        }
        if let Some(part) = self.long {
            cases.push(Case { part, long: true, ..cases[0] });
        }
        let applies_to_arm =
            self.arm != Arm::No && !matches!(self.host, Host::Native | Host::Iommu);
        if cfg!(target_arch = "aarch64") {
            let applies = |case: &&mut Case| {
                applies_to_arm && !matches!(case.part, Part::Hosts | Part::Cluster)
            };
            cases.iter_mut().filter(|case| !applies(case)).for_each(|case| case.part = Part::X86);
        } else if applies_to_arm {
            let hosts = [Arm::Yes, Arm::LargePages]
                .into_iter()
                .filter(|&arm| arm == Arm::Yes || self.arm != Arm::Yes);
            let quick =
                Vec::from_iter(cases.iter().copied().filter(|case| case.part == Part::Quick));
            cases.extend(hosts.flat_map(|arm| {
                quick.iter().map(move |&case| Case { part: Part::Arm, arm, ..case })
            }));
        }
        cases.retain(|case| {
            self.arm != Arm::Only || case.arm != Arm::No || !cfg!(target_arch = "x86_64")
        });
        cases
    }
}

/// Defines a module's `SCENARIOS`. Each entry is a function's name and the fields of its
/// [`Scenario`], in their order. The fields after `host` are optional.
#[macro_export]
macro_rules! scenarios {
    ($($name:ident {
        kernels: [$($kernel:ident),+], rings: [$($ring:ident),+], host: $host:ident
        $(, isolated: $isolated:literal)?
        $(, quick: [$(($quick_kernel:ident, $quick_ring:ident)),*])?
        $(, rest: $rest:ident)?
        $(, long: $long:ident)?
        $(, seconds: $seconds:literal)?
        $(, arm: $arm:ident)?
        $(,)?
    })*) => {
        #[allow(clippy::needless_update, reason = "a scenario may give every field")]
        pub const SCENARIOS: &[$crate::harness::scenario::Scenario] = {
            use $crate::harness::scenario as axes;
            &[$(axes::Scenario {
                name: concat!(module_path!(), "::", stringify!($name)),
                run: $name,
                kernels: &[$(axes::Kernel::$kernel),+],
                rings: &[$(::ringlet::Ring::$ring),+],
                host: axes::Host::$host,
                $(isolated: $isolated,)?
                $(quick: Some(&[$((axes::Kernel::$quick_kernel, ::ringlet::Ring::$quick_ring)),*]),)?
                $(rest: axes::Part::$rest,)?
                $(long: Some(axes::Part::$long),)?
                $(seconds: $seconds,)?
                $(arm: axes::Arm::$arm,)?
                ..axes::Scenario::DEFAULTS
            }),*]
        };
    };
}

/// One run of a scenario.
#[derive(Clone, Copy)]
pub struct Case {
    pub scenario: Scenario,
    pub kernel: Kernel,
    pub ring: Ring,
    pub part: Part,
    pub long: bool,
    /// The emulated Arm host that it runs on, if any.
    pub arm: Arm,
}

impl Case {
    pub fn find<'a>(cases: &'a [Self], name: &str) -> &'a Self {
        cases.iter().find(|case| case.name() == name).expect("the runner names a case")
    }

    /// Such as `vm::every_device_works::distribution::split`.
    pub fn name(&self) -> String {
        let scenario = self.scenario.name.trim_start_matches("guests::");
        let kernel = if self.kernel == Kernel::Ringlet { "ringlet" } else { "distribution" };
        let ring = if self.ring == Ring::Packed { "packed" } else { "split" };
        let form = if self.long { "::long" } else { "" };
        let host = match self.arm {
            Arm::No => "",
            Arm::Yes => "::arm",
            Arm::LargePages | Arm::Only => "::arm_64k",
        };
        format!("{scenario}::{kernel}::{ring}{form}{host}")
    }

    /// A guess at the case's duration in seconds.
    pub fn cost(&self) -> u32 {
        let factor = match (self.part, self.kernel) {
            (Part::Soak, _) => 100,
            _ if self.long => 10,
            (_, Kernel::Distribution) => 2,
            (_, Kernel::Ringlet) => 1,
        };
        factor * self.scenario.seconds
    }
}
