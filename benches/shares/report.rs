//! A comparison's medians as a table, with the ratios below it.

use crate::comparison::{Comparison, Contender};
use crate::host::Figure;
use ringlet_bench_support::report::median;

pub fn table(comparison: &Comparison, figures: &[(&Contender, Figure)]) -> String {
    let Comparison { title, contenders, first_baseline, targets, .. } = comparison;
    let mut table = format!(
        "## {title}\n\n| Work | Server | Cost | Exits | Interrupts |\n| --- | --- | --- | --- | --- |\n"
    );
    let mut ratios = String::new();
    let mut seen = Vec::new();
    for (_, Figure { name, unit, .. }) in figures {
        if seen.contains(&name) {
            continue;
        }
        seen.push(name);
        let median_of = |contender: &Contender, value: &dyn Fn(&Figure) -> Option<f64>| {
            let runs = figures
                .iter()
                .filter(|(other, figure)| *other == contender && figure.name == *name);
            median(runs.filter_map(|(_, figure)| value(figure)))
        };
        let amount = |contender| median_of(contender, &|figure| Some(figure.amount));
        for contender in *contenders {
            let Some(amount) = amount(contender) else { continue };
            let [exits, interrupts] = [0, 1].map(|index| {
                let count = median_of(contender, &|figure| {
                    Some(figure.exits_and_interrupts[index]? as f64)
                });
                count.map(|count| count.to_string()).unwrap_or_default()
            });
            let server = contender.name;
            table +=
                &format!("| {name} | {server} | {amount:.1} {unit} | {exits} | {interrupts} |\n");
        }
        let best = contenders[*first_baseline..].iter().filter_map(amount).reduce(f64::min);
        if let Some(ratio) = best.zip(amount(&contenders[0])).map(|(other, first)| other / first) {
            let verdict = targets.iter().find(|target| target.0 == name).map(|&(_, target)| {
                format!(
                    " (target {target:.1}x, {})",
                    if ratio >= target { "met" } else { "missed" }
                )
            });
            ratios += &format!("- {name}: {ratio:.2}x{}\n", verdict.unwrap_or_default());
        }
    }
    format!("{table}\n{ratios}")
}
