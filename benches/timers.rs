//! How late a guest's timers fire, with each of the options that affect latency.

use std::convert::identity;
use std::time::Duration;
use std::{env, fs, thread};

use ringlet::{Exit, Latency, Vm, VmBuilder};
use ringlet_bench_support::files::{make_initramfs, scratch, shell};
use ringlet_bench_support::host::{self, Host, in_memory};
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::report::{cells, table};
use ringlet_bench_support::vmm::Vmm;
use rustix::thread::clock_nanosleep_absolute;
use rustix::time::{ClockId, Timespec, clock_gettime};

const GUEST: &str = "--guest";
const RESULT: &str = "lateness ";
/// Longer than KVM polls by default.
const PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 400_000 };
/// The number of discarded samples, during which KVM tunes its timer advance.
const WARM_UP: usize = 500;
const SAMPLES: usize = 2000;
const PERCENTILES: [usize; 5] = [0, 50, 90, 99, 100];
const COLUMNS: [&str; 6] = ["Least", "p50", "p90", "p99", "Most", "KVM's advance"];
const ADVANCE: &str = "/sys/module/kvm/parameters/lapic_timer_advance";

struct Row {
    name: &'static str,
    has_timer_advance: bool,
    configure: fn(VmBuilder) -> VmBuilder,
}

fn pinned(builder: VmBuilder) -> VmBuilder {
    builder.pin(0, [thread::available_parallelism().unwrap().get() - 1])
}

fn polling(builder: VmBuilder) -> VmBuilder {
    builder.halt_polling(Duration::from_millis(2))
}

fn low_latency(builder: VmBuilder) -> VmBuilder {
    pinned(builder).latency(Latency::Low)
}

const ROWS: &[Row] = &[
    Row { name: "Defaults", has_timer_advance: true, configure: identity },
    Row { name: "Defaults, no advance", has_timer_advance: false, configure: identity },
    Row { name: "Pinned", has_timer_advance: true, configure: pinned },
    Row { name: "Halt polling for 2 ms", has_timer_advance: true, configure: polling },
    Row { name: "Halt polling for 2 ms, no advance", has_timer_advance: false, configure: polling },
    Row { name: "Low latency", has_timer_advance: true, configure: low_latency },
    Row { name: "Low latency, no advance", has_timer_advance: false, configure: low_latency },
];

fn guest() {
    rustix::thread::set_current_timer_slack(std::num::NonZero::new(1)).unwrap();
    // The kernel is still busy with the rest of its boot.
    thread::sleep(Duration::from_secs(2));
    let now = || clock_gettime(ClockId::Monotonic);
    let lateness = |_| {
        let deadline = now() + PERIOD;
        clock_nanosleep_absolute(ClockId::Monotonic, &deadline).unwrap();
        Duration::try_from(now() - deadline).unwrap().as_secs_f64() * 1e6
    };
    let mut samples = (0..WARM_UP + SAMPLES).map(lateness).collect::<Vec<_>>().split_off(WARM_UP);
    samples.sort_by(f64::total_cmp);
    println!("{RESULT}{:?};", PERCENTILES.map(|percent| samples[(SAMPLES - 1) * percent / 100]));
    thread::sleep(Duration::MAX);
}

/// The parameter can be set only when the module is loaded. Call this only on an emulated host.
fn reload_kvm_without_advance() {
    let kernel = ringlet::kernel::distribution().unwrap();
    let modules = ringlet_kernel::modules(&kernel, &["kvm_amd"]).unwrap().unwrap();
    shell("rmmod kvm_amd kvm");
    for module in modules {
        let name = module.file_name().unwrap().to_str().unwrap();
        let parameter = if name.starts_with("kvm.") { "lapic_timer_advance=0" } else { "" };
        if name.starts_with("kvm") {
            in_memory(&module, name);
            shell(&format!("insmod {name} {parameter}"));
        }
    }
}

fn host_has_timer_advance() -> bool {
    fs::read_to_string(ADVANCE).map_or(true, |value| value.trim() == "Y")
}

fn measure(name: String, host: &Host) {
    let row = ROWS.iter().find(|row| row.name == name).unwrap();
    if host.counts_instructions && !row.has_timer_advance {
        reload_kvm_without_advance();
    }
    assert_eq!(host_has_timer_advance(), row.has_timer_advance);
    shell("[ -e /sys/kernel/debug/kvm ] || mount -t debugfs none /sys/kernel/debug");
    let builder = Vm::builder().kernel("kernel").memory(256 << 20);
    let builder = builder.own_init(Some("initramfs".into()));
    let parameters = format!("{} loglevel=2", Vmm::Ringlet.console());
    let vm = (row.configure)(builder.command_line(parameters)).start().unwrap();
    let mut figures: Vec<f64> = loop {
        thread::sleep(Duration::from_secs(1));
        let log = vm.kernel_log();
        assert_eq!(vm.try_wait().unwrap(), None::<Exit>, "{log}");
        if let Some((list, _)) = log.split_once(RESULT).and_then(|parts| parts.1.split_once(';')) {
            break serde_json::from_str(list).unwrap();
        }
    };
    figures.push(vm.counters().unwrap()["vcpu0"]["lapic_timer_advance_ns"] as f64 / 1e3);
    host::report(&figures);
}

fn main() {
    ringlet_bench_support::init!();
    host::serve(measure);
    if env::args().any(|word| word == GUEST) {
        return guest();
    }
    let hosts = Hosts::from_arguments();
    let scratch = scratch();
    let kernel = ringlet_kernel::build(None, |_| {}).unwrap();
    let initramfs = make_initramfs(scratch.path(), &format!("exec /program {GUEST}"), &[]);
    let (rows, others): (Vec<_>, Vec<_>) = (ROWS.iter().filter(|row| hosts.wants(row.name)))
        .partition(|row| {
            hosts.counts_instructions || row.has_timer_advance == host_has_timer_advance()
        });
    let figures = hosts.medians(&rows, |row| {
        hosts.run(row.name, [&kernel, &initramfs], Duration::from_secs(60)).pop().unwrap()
    });
    let mut text =
        table(&COLUMNS, rows.iter().zip(figures).map(|(row, figures)| (row.name, cells(&figures))));
    for Row { name, .. } in others {
        text += &format!("\n- Left out {name}: load KVM with the other value of {ADVANCE}");
    }
    hosts.publish("timers", "Timer lateness, in µs", &text);
}
