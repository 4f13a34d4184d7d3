//! A node has many idle pods. So a pod boots in a way that takes little memory, and turns to the faster
//! settings once its workload has started.

use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::server::Server;
use crate::containers::threads;
use crate::{HugePages, VmBuilder};

/// Each kernel parameter, with its value at the boot and afterwards. With the first values, the guest
/// reports free blocks of any size, and keeps few free pages in its per-CPU lists, which it never reports.
const PARAMETERS: [(&str, &str, &str); 2] = [
    ("page_reporting.page_reporting_order", "0", "9"),
    ("sysctl.vm.percpu_pagelist_high_fraction", "1000000", "0"),
];
/// Long enough for two passes of free page reporting.
const REPORTING_TIME: Duration = Duration::from_millis(2500);

pub fn boot_with(vm: VmBuilder) -> VmBuilder {
    let parameters = PARAMETERS.map(|(name, at_boot, _)| format!("{name}={at_boot}"));
    vm.huge_pages(HugePages::Off).command_line(parameters.join(" "))
}

impl Server {
    pub(super) fn turn_to_huge_pages(&'static self) -> Result<()> {
        self.vm()?.allow_huge_pages()?;
        threads::spawn("huge-pages", || {
            thread::sleep(REPORTING_TIME);
            for (name, _, afterwards) in PARAMETERS {
                // This fails if the pod has ended, or if its kernel has no such parameter.
                let _ = self.vm().map(|vm| vm.set_kernel_parameter(name, afterwards));
            }
        })
    }
}
