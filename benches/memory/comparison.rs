//! The comparisons, and the contenders in each.

use crate::guest::{ANONYMOUS_FAULTS, FILE_FAULTS, READ_ROOT, TOUCH_AND_FREE};
use ringlet_bench_support::vmm::Vmm;

pub struct Contender {
    pub name: &'static str,
    pub vmm: Vmm,
    /// Whether the guest has Debian's kernel instead of Ringlet's.
    pub is_stock: bool,
    pub flags: &'static str,
}

pub struct Comparison {
    pub title: &'static str,
    pub work: &'static str,
    pub contenders: &'static [Contender],
    /// The first column is a cost, so less is better.
    pub columns: &'static [&'static str],
    /// The least ratio of the last contender's cost to the first contender's that counts as met.
    pub target: f64,
}

const fn ringlet(name: &'static str, flags: &'static str) -> Contender {
    Contender { name, vmm: Vmm::Ringlet, is_stock: false, flags }
}

const fn peer(name: &'static str, flags: &'static str) -> Contender {
    Contender { vmm: Vmm::CloudHypervisor, ..ringlet(name, flags) }
}

const fn stock(contender: Contender) -> Contender {
    Contender { is_stock: true, ..contender }
}

const LARGE: &str = "--memory size=1536M --balloon size=0,free_page_reporting=on";
/// These guests have 1 GiB, because Linux turns transparent huge pages off with 512 MiB or less.
const FAULTS: &[Contender] = &[
    ringlet("Reporting on", "--memory size=1G --balloon free_page_reporting=on"),
    ringlet("Reporting off", "--memory size=1G --balloon free_page_reporting=off"),
];

const fn faults(title: &'static str, work: &'static str) -> Comparison {
    Comparison { title, work, contenders: FAULTS, columns: &["ms for each round"], target: 0.98 }
}

pub const COMPARISONS: &[Comparison] = &[
    Comparison {
        title: "A guest touches and frees 1 GiB",
        work: TOUCH_AND_FREE,
        contenders: &[
            ringlet("Ringlet", LARGE),
            ringlet(
                "Ringlet, memfd",
                "--memory size=1536M,shared=on --balloon free_page_reporting=on",
            ),
            stock(ringlet("Ringlet, stock kernel", LARGE)),
            stock(peer("Cloud Hypervisor, stock kernel", LARGE)),
        ],
        columns: &["Seconds until 95% is back", "Percent back in the end"],
        target: 5.0,
    },
    faults("Page faults on anonymous huge pages", ANONYMOUS_FAULTS),
    faults("Page faults on a file", FILE_FAULTS),
    Comparison {
        title: "Ten idle guests that have read their root",
        work: READ_ROOT,
        contenders: &[
            ringlet(
                "Ringlet, pmem",
                "--memory size=256M --balloon free_page_reporting=on --pmem file=root,readonly=on",
            ),
            peer(
                "Cloud Hypervisor, disk",
                "--memory size=256M --balloon size=0,free_page_reporting=on \
                 --disk path=root,readonly=on,image_type=raw",
            ),
        ],
        columns: &["MiB of the host"],
        target: 2.0,
    },
];
