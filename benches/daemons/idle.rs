//! What a server costs while its driver is idle, after some work.

use std::thread::sleep;
use std::time::Duration;

use ringlet_virtqueue::Layout;

use crate::comparison::WARM_UP;
use crate::host::Host;
use crate::load::{Load, Workload};
use crate::server::{Running, Server, is_installed};
use crate::usage::Usage;
use crate::{block, fs, net, vsock};

const TITLE: &str = "Idle for 3 seconds";
const SETTLE_TIME: Duration = Duration::from_millis(200);
const WATCH: Duration = Duration::from_secs(3);
const TARGET_KIB: u64 = 5 << 10;

pub fn table(host: &Host) -> String {
    let rows = [
        rows(host, block::servers(), exercise::<block::Reads>),
        rows(host, fs::servers(), exercise::<fs::SmallReads>),
        rows(host, vsock::servers(), vsock::exercise),
        rows(host, net::servers(host), exercise::<net::Frames>),
    ];
    format!(
        "## {TITLE}\n\n| Server | Wake-ups | CPU, ms | Resident, MiB | No wake-ups, under 5 MiB |\n\
         | --- | --- | --- | --- | --- |\n{}",
        rows.concat()
    )
}

fn exercise<W: Workload>(server: &Running) -> Load<W> {
    let mut load = Load::attach(server, 32);
    load.run(WARM_UP);
    load
}

/// `exercise` returns the driver, which stays attached.
fn rows<T>(host: &Host, mut servers: Vec<Server>, exercise: fn(&Running) -> T) -> String {
    servers.retain(|server| !server.is_ours || server.layout == Layout::Packed);
    servers.dedup_by_key(|server| server.program);
    let row = |server: &Server| {
        if !is_installed(server.program) {
            return format!("| `{}` is not on PATH | | | | |\n", server.program);
        }
        let running = server.start(host);
        let _driver = exercise(&running);
        let pid = running.daemon.child.id();
        sleep(SETTLE_TIME);
        let before = Usage::of(pid);
        sleep(WATCH);
        let Usage { cpu, switches, resident_kib } = Usage::of(pid);
        let wake_ups = switches.saturating_sub(before.switches);
        let cpu = cpu.saturating_sub(before.cpu);
        let verdict =
            match (server.is_ours, wake_ups == 0 && cpu.is_zero() && resident_kib < TARGET_KIB) {
                (false, _) => "",
                (true, true) => "met",
                (true, false) => "missed",
            };
        let name = &server.name;
        let cpu = cpu.as_millis();
        let resident = resident_kib as f64 / 1024.0;
        format!("| {name} | {wake_ups} | {cpu} | {resident:.1} | {verdict} |\n")
    };
    servers.iter().map(row).collect()
}
