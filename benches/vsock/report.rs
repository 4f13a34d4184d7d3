//! The medians of all runs, as tables and as a chart.

use std::fmt;

use crate::contender::{Contender, Vmm};
use crate::guest::{CONNECT, ECHO, RECEIVE, SEND};
use crate::host::{ECHO_SIZE, Figure, KEY_SIZES};

const DIRECTIONS: [(u32, &str); 2] = [(SEND, "guest to host"), (RECEIVE, "host to guest")];

struct Row {
    contender: &'static Contender,
    /// The figures of all rounds.
    figures: Vec<Figure>,
}

pub struct Report {
    rows: Vec<Row>,
}

fn megabits(figure: &Figure) -> f64 {
    figure.per_second * f64::from(figure.size) * 8e-6
}

fn format_size(size: u32) -> String {
    if size < 1024 { format!("{size} B") } else { format!("{} KiB", size >> 10) }
}

impl Row {
    fn median(&self, task: u32, size: u32, value: impl Fn(&Figure) -> f64) -> f64 {
        let runs = self.figures.iter().filter(|figure| (figure.task, figure.size) == (task, size));
        ringlet_bench_support::report::median(runs.map(value)).unwrap_or(f64::NAN)
    }
}

impl Report {
    pub fn new(contenders: &[&'static Contender]) -> Self {
        let rows = contenders.iter().map(|&contender| Row { contender, figures: Vec::new() });
        Self { rows: rows.collect() }
    }

    pub fn add(&mut self, contender: &Contender, figures: Vec<Figure>) {
        self.rows
            .iter_mut()
            .find(|row| row.contender == contender)
            .unwrap()
            .figures
            .extend(figures);
    }

    fn sizes(&self) -> Vec<u32> {
        let figures =
            self.rows.iter().flat_map(|row| &row.figures).filter(|figure| figure.task == SEND);
        std::collections::BTreeSet::from_iter(figures.map(|figure| figure.size))
            .into_iter()
            .collect()
    }

    fn table(
        &self,
        out: &mut fmt::Formatter,
        title: &str,
        columns: &[String],
        cells: impl Fn(&Row) -> Vec<String>,
    ) -> fmt::Result {
        writeln!(out, "## {title}\n\n| | {} |", columns.join(" | "))?;
        writeln!(out, "|{}", " --- |".repeat(1 + columns.len()))?;
        for row in &self.rows {
            writeln!(out, "| {} | {} |", row.contender.label(), cells(row).join(" | "))?;
        }
        writeln!(out)
    }

    /// The best rate among `vmms`, or `None` unless all of them were measured.
    fn best(&self, vmms: &[Vmm], is_patched: bool, task: u32, size: u32) -> Option<f64> {
        let rate = |&vmm| {
            let is_match =
                |row: &&Row| (row.contender.vmm, row.contender.is_patched) == (vmm, is_patched);
            Some(self.rows.iter().find(is_match)?.median(task, size, megabits))
        };
        vmms.iter().map(rate).try_fold(0.0, |best, rate| Some(f64::max(best, rate?)))
    }

    fn targets(&self, out: &mut fmt::Formatter) -> fmt::Result {
        const VMMS: (&[Vmm], &str) = (
            &[Vmm::Firecracker, Vmm::CloudHypervisor],
            "the better of Firecracker and Cloud Hypervisor",
        );
        const KERNEL: (&[Vmm], &str) = (&[Vmm::VhostVsock], "vhost-vsock");
        let [to_host, to_guest] = DIRECTIONS;
        let same_guest = DIRECTIONS.into_iter().flat_map(|direction| {
            let target = |size| if size == 64 { 1.0 } else { 1.2 };
            KEY_SIZES.map(|size| {
                ("Stock guest", Vmm::Ringlet, false, direction, size, VMMS, target(size))
            })
        });
        let against_kernel = [
            ("Patched guest", Vmm::Ringlet, true, to_guest, 64 << 10, KERNEL, 1.5),
            ("Library stream", Vmm::Library, false, to_host, 64 << 10, KERNEL, 1.0),
        ];
        writeln!(out, "## Targets, against peers with a stock guest\n")?;
        for (name, vmm, is_patched, (task, direction), size, (peers, peer), target) in
            same_guest.chain(against_kernel)
        {
            let ours = self.best(&[vmm], is_patched, task, size);
            if let Some(ratio) =
                ours.zip(self.best(peers, false, task, size)).map(|(ours, theirs)| ours / theirs)
            {
                let size = format_size(size);
                let verdict = if ratio >= target { "met" } else { "missed" };
                writeln!(
                    out,
                    "- {name}, {size}, {direction}, against {peer}: {ratio:.2}x (target {target:.1}x, {verdict})"
                )?;
            }
        }
        Ok(())
    }

    /// Throughput over the size of writes, as an SVG file.
    pub fn chart(&self) -> String {
        const COLOURS: [&str; 6] =
            ["#0b6bcb", "#12a594", "#e5484d", "#f5a623", "#6f6f6f", "#8e4ec6"];
        let sizes = self.sizes();
        let mut body = String::new();
        let rows =
            self.rows.iter().filter(|row| !matches!(row.contender.vmm, Vmm::Stripped { .. }));
        let rates = |row: &Row, task| -> Vec<_> {
            sizes.iter().map(|&size| row.median(task, size, megabits)).collect()
        };
        let all =
            rows.clone().flat_map(|row| [SEND, RECEIVE].map(|task| rates(row, task))).flatten();
        let top = (all.fold(1.0, f64::max) / 4000.0).ceil() * 4000.0;
        let y = |rate: f64| 340.0 - 300.0 * rate / top;
        for (left, (task, title)) in [50, 490].into_iter().zip(DIRECTIONS) {
            let x = |size: u32| left + 28 * (size.ilog2() - 5);
            body += &format!("<text x='{left}' y='22' font-weight='bold'>Gbit/s, {title}</text>\n");
            for rate in (0..=4).map(|step| top * f64::from(step) / 4.0) {
                let y = y(rate);
                let label = rate / 1e3;
                body += &format!(
                    "<path d='M{left} {y}h392' stroke='#ddd'/><text x='{}' y='{y}'>{label}</text>\n",
                    left - 26
                );
            }
            for &size in sizes.iter().filter(|size| size.ilog2() % 3 == 0) {
                body +=
                    &format!("<text x='{}' y='360'>{}</text>\n", x(size) - 15, format_size(size));
            }
            for (index, row) in rows.clone().enumerate() {
                let points = sizes.iter().zip(rates(row, task));
                let points: String =
                    points.map(|(&size, rate)| format!("{},{:.0} ", x(size), y(rate))).collect();
                let colour = COLOURS[index / 2];
                let dashes = if row.contender.is_patched { 5 } else { 0 };
                let style = format!(
                    "fill='none' stroke='{colour}' stroke-width='2' stroke-dasharray='{dashes}'"
                );
                body += &format!("<polyline points='{points}' {style}/>\n");
                if task == SEND {
                    let y = 46 + 20 * index;
                    let label = row.contender.label();
                    body += &format!(
                        "<path d='M900 {y}h30' {style}/><text x='936' y='{}'>{label}</text>\n",
                        y + 4
                    );
                }
            }
        }
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='1170' height='375' font-family='sans-serif' \
             font-size='13'>\n<rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let sizes = self.sizes();
        let columns: Vec<_> = sizes.iter().copied().map(format_size).collect();
        for (task, direction) in DIRECTIONS {
            let by_size =
                |row: &Row, digits: usize, value: fn(&Figure) -> f64| {
                    sizes
                        .iter()
                        .map(|&size| row.median(task, size, value))
                        .map(|median| {
                            if median.is_nan() {
                                String::new()
                            } else {
                                format!("{median:.digits$}")
                            }
                        })
                        .collect()
                };
            self.table(out, &format!("Mbit/s, {direction}"), &columns, |row| {
                by_size(row, 0, megabits)
            })?;
            self.table(
                out,
                &format!("Mbit/s for each percent of CPU, {direction}"),
                &columns,
                |row| by_size(row, 1, |figure| megabits(figure) / figure.cpu_percent),
            )?;
            let title = format!("Exits and interrupts for each write, {direction}");
            self.table(out, &title, &KEY_SIZES.map(format_size), |row| {
                KEY_SIZES.map(|size| exits_and_interrupts(row, task, size)).into()
            })?;
        }
        let columns = ["p50, µs", "p99, µs", "Exits and interrupts", "Connections a second"];
        self.table(out, "Round trips of 64 B, and connections", &columns.map(Into::into), |row| {
            let latency = |index: usize| {
                row.median(ECHO, ECHO_SIZE, |figure| figure.latency_us.unwrap()[index])
            };
            let [p50, p99] = [0, 1].map(|index| format!("{:.1}", latency(index)));
            let connections = format!("{:.0}", row.median(CONNECT, 1, |figure| figure.per_second));
            vec![p50, p99, exits_and_interrupts(row, ECHO, ECHO_SIZE), connections]
        })?;
        self.targets(out)
    }
}

fn exits_and_interrupts(row: &Row, task: u32, size: u32) -> String {
    let exits = row.median(task, size, |figure| figure.exits_each);
    let interrupts = row.median(task, size, |figure| figure.interrupts_each.unwrap_or(f64::NAN));
    if interrupts.is_nan() { format!("{exits:.2}") } else { format!("{exits:.2}, {interrupts:.2}") }
}
