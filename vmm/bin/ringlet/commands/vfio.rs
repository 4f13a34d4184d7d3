//! `ringlet vfio`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use ringlet::vfio::{self, Capability, Info};
use serde_json::{Value, json};

/// VFIO's interrupt indexes of a PCI device.
const PCI_INTERRUPTS: [&str; 5] = ["INTx", "MSI", "MSI-X", "error", "request"];

#[derive(clap::Subcommand)]
pub enum Action {
    /// Print the capabilities of a device that is bound to vfio-pci, which resets it
    Info {
        /// Such as 0000:01:00.0, or a path in sysfs
        address: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(Action::Info { address, json }: Action) -> Result<u8> {
    let info = vfio::info(&address).with_context(|| format!("can't read {}", address.display()))?;
    let text = if json { serde_json::to_string_pretty(&info)? } else { lines(&info).join("\n") };
    writeln!(io::stdout(), "{text}").context("can't print")?;
    Ok(0)
}

fn lines(info: &Info) -> Vec<String> {
    let mut lines = Vec::new();
    let mut add_section = |heading, capabilities: &[Capability]| {
        lines.push(heading);
        lines.extend(capabilities.iter().map(describe));
    };
    let can = if info.device.can_reset { "can" } else { "can't" };
    add_section(format!("{}: {can} be reset", info.name), &info.device.capabilities);
    let heading = format!("IOMMU group {}: page sizes {:#x}", info.group, info.iommu.page_sizes);
    add_section(heading, &info.iommu.capabilities);
    for region in &info.regions {
        let name = match region.index {
            bar @ 0..6 => format!("BAR {bar}"),
            6 => "ROM".into(),
            7 => "Configuration space".into(),
            other => format!("Region {other}"),
        };
        let mut heading = format!("{name}: {} bytes", region.size);
        for (is_allowed, access) in
            [(region.readable, ", read"), (region.writable, ", write"), (region.mappable, ", map")]
        {
            if is_allowed {
                heading += access;
            }
        }
        add_section(heading, &region.capabilities);
    }
    let mut interrupts = Vec::new();
    for interrupt in &info.interrupts {
        let kind = PCI_INTERRUPTS.get(interrupt.index as usize).unwrap_or(&"other");
        interrupts.push(format!("{} {kind}", interrupt.count));
    }
    add_section(format!("Interrupts: {}", interrupts.join(", ")), &[]);
    lines
}

/// One line for a capability, with the field names that `--json` prints.
fn describe(capability: &Capability) -> String {
    let Value::Object(mut fields) = json!(capability) else {
        unreachable!("a capability is a tagged enum")
    };
    let name = fields.remove("name").unwrap_or_default();
    let fields = fields.iter().map(|(key, value)| format!(" {key}={value}"));
    format!("  {name}{}", fields.collect::<String>()).replace('"', "")
}
