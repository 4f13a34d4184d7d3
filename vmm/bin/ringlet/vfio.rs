//! `ringlet vfio`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use ringlet::vfio::{self, Capability, Info};
use serde_json::{Value, json};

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

fn lines(Info { name, group, iommu, device, regions, interrupts, .. }: &Info) -> Vec<String> {
    let mut lines = Vec::new();
    let mut add = |heading, capabilities: &[Capability]| {
        lines.push(heading);
        lines.extend(capabilities.iter().map(describe));
    };
    let reset = if device.can_reset { "can" } else { "can't" };
    add(format!("{name}: {reset} be reset"), &device.capabilities);
    add(format!("IOMMU group {group}: page sizes {:#x}", iommu.page_sizes), &iommu.capabilities);
    for it in regions {
        let name = match it.index {
            bar @ 0..6 => format!("BAR {bar}"),
            6 => "ROM".into(),
            7 => "Configuration space".into(),
            other => format!("Region {other}"),
        };
        let access = [(it.readable, ", read"), (it.writable, ", write"), (it.mappable, ", map")];
        let access: String = access.iter().filter(|it| it.0).map(|it| it.1).collect();
        add(format!("{name}: {} bytes{access}", it.size), &it.capabilities);
    }
    let interrupts = interrupts.iter().map(|it| {
        format!("{} {}", it.count, PCI_INTERRUPTS.get(it.index as usize).unwrap_or(&"other"))
    });
    add(format!("Interrupts: {}", interrupts.collect::<Vec<_>>().join(", ")), &[]);
    lines
}

/// With the names that the JSON has.
fn describe(capability: &Capability) -> String {
    let Value::Object(mut fields) = json!(capability) else { unreachable!("it is tagged") };
    let name = fields.remove("name").unwrap_or_default();
    let fields = fields.iter().map(|(key, value)| format!(" {key}={value}"));
    format!("  {name}{}", fields.collect::<String>()).replace('"', "")
}
