//! The comparisons, and the contenders in each.

use std::path::PathBuf;

use crate::guest::{BIG_FILE, COMMON_FILE, SOURCE_TREE, STAT_WALK};
use ringlet_bench_support::files::on_path;

/// What serves the share. virtiofsd runs without a thread pool, which is its fastest setting for
/// one caller.
#[derive(Clone, Copy, PartialEq)]
pub enum Server {
    /// `ringlet vm`, with these options for `--fs`.
    InProcess(&'static str),
    /// `ringlet-vhost-fs`, with these flags.
    Daemon(&'static str),
    /// virtiofsd, with these flags, behind `ringlet vm`.
    Virtiofsd(&'static str),
    /// QEMU and its 9p server.
    NineP,
}

impl Server {
    /// The path of the server's program. The error is the name of the missing program.
    pub fn program(self) -> Result<PathBuf, &'static str> {
        match self {
            Self::InProcess(_) => Ok(env!("CARGO_BIN_EXE_ringlet").into()),
            Self::Daemon(_) => Ok(env!("CARGO_BIN_EXE_ringlet-vhost-fs").into()),
            Self::Virtiofsd(_) => on_path("virtiofsd"),
            Self::NineP => on_path("qemu-system-x86_64"),
        }
    }
}

#[derive(PartialEq)]
pub struct Contender {
    pub name: &'static str,
    pub server: Server,
    /// The options with which the guest mounts the share.
    pub mount: &'static str,
}

pub struct Comparison {
    pub title: &'static str,
    pub work: &'static str,
    /// Whether the guest has a distribution's kernel. Ringlet's has no 9p.
    pub is_stock: bool,
    /// The first contender is compared with the best of the baselines.
    pub contenders: &'static [Contender],
    /// The index of the first baseline in `contenders`. All later contenders are baselines too.
    pub first_baseline: usize,
    /// The ratio that each named figure should reach.
    pub targets: &'static [(&'static str, f64)],
}

const fn contender(name: &'static str, server: Server, mount: &'static str) -> Contender {
    Contender { name, server, mount }
}

const DAX: Contender = contender("Ringlet, dax", Server::InProcess("dax=on"), "dax");
const DEFAULT: Contender = contender("Ringlet, shared", Server::InProcess("cache=shared"), "rw");
const INCOHERENT: Contender =
    contender("Ringlet, auto", Server::InProcess("cache=auto,owners=real"), "rw");
const UNCACHED: Contender = contender("Ringlet, none", Server::InProcess("cache=none"), "rw");
const VIRTIOFSD: Contender = contender("virtiofsd, auto", Server::Virtiofsd("--cache=auto"), "rw");

pub const COMPARISONS: &[Comparison] = &[
    Comparison {
        title: "A file of twice the guest's memory",
        work: BIG_FILE,
        is_stock: false,
        contenders: &[
            DAX,
            contender("ringlet-vhost-fs, dax", Server::Daemon("--dax"), "dax"),
            VIRTIOFSD,
        ],
        first_baseline: 2,
        targets: &[("random reads", 3.0), ("mapped reads", 3.0)],
    },
    Comparison {
        title: "A repeated stat walk, in the coherent modes",
        work: STAT_WALK,
        is_stock: false,
        contenders: &[
            DEFAULT,
            UNCACHED,
            contender("virtiofsd, never", Server::Virtiofsd("--cache=never"), "rw"),
        ],
        first_baseline: 1,
        targets: &[("stat walk", 10.0)],
    },
    Comparison {
        title: "What coherence costs Ringlet's kernel",
        work: SOURCE_TREE,
        is_stock: false,
        contenders: &[
            DEFAULT,
            contender("Ringlet, shared with real owners", Server::InProcess("owners=real"), "rw"),
            INCOHERENT,
        ],
        first_baseline: 2,
        targets: &[("untar", 0.9), ("walk", 0.9), ("read", 0.9)],
    },
    Comparison {
        title: "What coherence costs a stock kernel",
        work: SOURCE_TREE,
        is_stock: true,
        contenders: &[DEFAULT, INCOHERENT],
        first_baseline: 1,
        targets: &[],
    },
    Comparison {
        title: "A source tree, uncached",
        work: SOURCE_TREE,
        is_stock: true,
        contenders: &[
            contender("Ringlet, none", Server::InProcess("cache=none,owners=real"), "rw"),
            contender("9p, none", Server::NineP, "cache=none"),
        ],
        first_baseline: 1,
        targets: &[("untar", 2.0), ("walk", 2.0), ("read", 2.0)],
    },
    Comparison {
        title: "A source tree, cached",
        work: SOURCE_TREE,
        is_stock: true,
        contenders: &[
            contender("Ringlet, always", Server::InProcess("cache=always,owners=real"), "rw"),
            contender("9p, loose", Server::NineP, "cache=loose"),
        ],
        first_baseline: 1,
        targets: &[("untar", 2.0), ("walk", 2.0), ("read", 2.0)],
    },
    Comparison {
        title: "Four guests that read one file",
        work: COMMON_FILE,
        is_stock: false,
        contenders: &[DAX, VIRTIOFSD],
        first_baseline: 1,
        targets: &[],
    },
];
