//! Ringlet's figures as multiples of a peer's. Each benchmark saves its ratios, and `wrap_up`
//! prints all of them as one table.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

const HEADING: &str = "| Work | Against | Ratio | 95% interval | Result | Target | Kind |\n\
                       | --- | --- | --- | --- | --- | --- | --- |\n";

/// The ratio to reach.
#[derive(Clone, Copy)]
pub enum Goal {
    /// The figure is a rate with no target.
    Higher,
    /// The figure is a rate.
    AtLeast(f64),
    /// The figure is a time or a size.
    AtMost(f64),
}

/// One row of the table.
pub struct Ratio {
    /// What was measured.
    pub work: String,
    /// Who Ringlet is compared with.
    pub peer: String,
    /// Ringlet's figure divided by the peer's.
    pub value: f64,
    /// A confidence interval for `value`. Instruction counts repeat, and need none.
    pub interval: Option<[f64; 2]>,
    /// The ratio to reach.
    pub goal: Goal,
}

/// How many of `count` sorted values to leave out at each end, so that the rest span the true median
/// with a probability of at least 95%. This holds for any distribution, as in the sign test.
fn values_outside_interval(count: usize) -> usize {
    // The probability that exactly `outside` values lie below the median, and that at most so many do.
    let mut exactly = 0.5f64.powi(count as i32);
    let mut at_most = exactly;
    let mut outside = 0;
    loop {
        exactly *= (count - outside) as f64 / (outside + 1) as f64;
        at_most += exactly;
        if at_most > 0.025 {
            return outside;
        }
        outside += 1;
    }
}

impl Ratio {
    /// The median ratio of rounds in which Ringlet and the peer ran one after the other. Pairing
    /// them cancels any drift in the machine's speed.
    pub fn of_rounds(work: &str, peer: &str, [ours, theirs]: [&[f64]; 2], goal: Goal) -> Self {
        let mut ratios: Vec<_> =
            ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect();
        assert!(ratios.len() >= 6, "fewer rounds have no 95% interval");
        ratios.sort_by(f64::total_cmp);
        let outside = values_outside_interval(ratios.len());
        let interval = Some([ratios[outside], ratios[ratios.len() - 1 - outside]]);
        Self {
            work: work.into(),
            peer: peer.into(),
            value: ratios[ratios.len() / 2],
            interval,
            goal,
        }
    }

    /// A tie if the interval includes 1. Without an interval, a tie is a difference under 1%.
    fn result(&self) -> &'static str {
        let [low, high] = self.interval.unwrap_or([self.value - 0.01, self.value + 0.01]);
        if (low..=high).contains(&1.0) {
            "tie"
        } else if (low > 1.0) != matches!(self.goal, Goal::AtMost(_)) {
            "win"
        } else {
            "loss"
        }
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { work, peer, value, .. } = self;
        let interval = self.interval.map(|[low, high]| format!("{low:.2} to {high:.2}"));
        let verdict = |is_met| if is_met { "met" } else { "missed" };
        let target = match self.goal {
            Goal::Higher => String::new(),
            Goal::AtLeast(limit) => format!("at least {limit}x: {}", verdict(*value >= limit)),
            Goal::AtMost(limit) => format!("at most {limit}x: {}", verdict(*value <= limit)),
        };
        let interval = interval.unwrap_or_default();
        write!(out, "| {work} | {peer} | {value:.2}x | {interval} | {} | {target} |", self.result())
    }
}

/// The directory for reports, given the `CARGO_TARGET_TMPDIR` of a benchmark.
pub fn report_directory(tmp_dir: &Path) -> PathBuf {
    let directory = tmp_dir.with_file_name("benchmarks");
    fs::create_dir_all(&directory).unwrap();
    directory
}

/// Saves the ratios of the benchmark `name`, whose figures are of this `kind`, such as "native".
pub fn save(directory: &Path, name: &str, kind: &str, ratios: &[Ratio]) {
    let rows: String = ratios.iter().map(|ratio| format!("{ratio} {kind} |\n")).collect();
    fs::write(directory.join(name).with_extension("ratios"), rows).unwrap();
}

/// A table of the ratios that were saved since the last call.
pub fn take_table(directory: &Path) -> String {
    let mut files: Vec<_> =
        fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "ratios"));
    files.sort();
    let mut table = HEADING.to_owned();
    for file in files {
        table += &fs::read_to_string(&file).unwrap();
        fs::remove_file(file).unwrap();
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_are_those_of_the_sign_test() {
        assert_eq!([6, 8, 9, 12, 15, 31].map(values_outside_interval), [0, 0, 1, 2, 3, 9]);
    }

    #[test]
    fn only_an_interval_without_one_is_a_win_or_a_loss() {
        let row =
            |ours: [f64; 9], goal| Ratio::of_rounds("w", "p", [&ours, &[10.; 9]], goal).to_string();
        let ahead = [1., 11., 12., 12., 13., 14., 14., 15., 90.];
        assert_eq!(
            row(ahead, Goal::AtLeast(1.2)),
            "| w | p | 1.30x | 1.10 to 1.50 | win | at least 1.2x: met |"
        );
        assert_eq!(
            row(ahead, Goal::AtMost(1.2)),
            "| w | p | 1.30x | 1.10 to 1.50 | loss | at most 1.2x: missed |"
        );
        let mixed = [1., 9., 12., 12., 13., 14., 14., 15., 90.];
        assert_eq!(row(mixed, Goal::Higher), "| w | p | 1.30x | 0.90 to 1.50 | tie |  |");
    }
}
