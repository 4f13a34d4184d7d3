//! A comparison's medians as a table, with the ratios below it.

use crate::comparison::{Comparison, Contender};
use crate::guests::report::median;
use crate::host::Figure;

pub fn table(comparison: &Comparison, figures: &[(&Contender, Figure)]) -> String {
    let Comparison { title, contenders, ours, targets, .. } = comparison;
    let mut table = format!(
        "## {title}\n\n| Work | Server | Cost | Exits | Interrupts |\n| --- | --- | --- | --- | --- |\n"
    );
    let (mut ratios, mut seen) = (String::new(), Vec::new());
    for (_, Figure { name, unit, .. }) in figures {
        if seen.contains(&name) {
            continue;
        }
        seen.push(name);
        let middle = |contender: &Contender, value: &dyn Fn(&Figure) -> Option<f64>| {
            let runs = figures.iter().filter(|(who, it)| *who == contender && it.name == *name);
            median(runs.filter_map(|(_, it)| value(it)))
        };
        let amount = |contender| middle(contender, &|it| Some(it.amount));
        for contender in *contenders {
            let Some(amount) = amount(contender) else { continue };
            let [exits, interrupts] = [0, 1].map(|index| {
                let count = middle(contender, &|it| Some(it.exits_and_interrupts?[index] as f64));
                count.map(|it| it.to_string()).unwrap_or_default()
            });
            let server = contender.name;
            table +=
                &format!("| {name} | {server} | {amount:.1} {unit} | {exits} | {interrupts} |\n");
        }
        let best = contenders[*ours..].iter().filter_map(amount).reduce(f64::min);
        if let Some(ratio) = best.zip(amount(&contenders[0])).map(|(other, first)| other / first) {
            let verdict = targets.iter().find(|it| it.0 == name).map(|&(_, target)| {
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
