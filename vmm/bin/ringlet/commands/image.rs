//! `ringlet image`.

use std::io::{self, IsTerminal, Write};
use std::mem::{Discriminant, discriminant};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Result;
use parking_lot::Mutex;
use ringlet::image::{Image, Progress, Reference, Store};
use serde_json::json;

use super::for_each;
use super::text::{age, size};

const SHORT_ID_LEN: usize = 12;
const TERMINAL_INTERVAL: Duration = Duration::from_millis(100);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Subcommand)]
pub enum Action {
    /// Fetch or update images, and print their IDs
    Pull {
        /// A name in a registry, oci:DIR, oci-archive:FILE or docker-archive:FILE
        #[arg(required = true, value_name = "REF")]
        references: Vec<Reference>,
    },
    /// List the stored images
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove images; VMs that use them keep running
    #[command(alias = "remove")]
    Rm {
        /// A name, or the first digits of an ID
        #[arg(required = true, value_name = "REF")]
        references: Vec<Reference>,
    },
    /// Remove the images that have no name left, and what unfinished pulls have fetched
    Prune {
        /// Remove every image
        #[arg(long, short)]
        all: bool,
    },
}

pub fn run(action: Action) -> Result<u8> {
    let store = Store::for_user()?;
    let mut out = io::stdout();
    match action {
        Action::Pull { references } => {
            return for_each(&references, |reference| {
                let image = with_progress(reference, |report| store.pull(reference, report))?;
                Ok(writeln!(out, "{}", image.id())?)
            });
        }
        Action::Rm { references } => {
            return for_each(&references, |reference| Ok(store.remove(reference).map(drop)?));
        }
        Action::Ls { json: true } => {
            writeln!(out, "{:#}", serde_json::Value::from_iter(store.list()?.iter().map(to_json)))?
        }
        Action::Ls { json: false } => out.write_all(table(&store.list()?).as_bytes())?,
        Action::Prune { all } => writeln!(out, "freed {}", size(store.prune(all)?))?,
    }
    Ok(0)
}

fn to_json(image: &Image) -> serde_json::Value {
    let pulled = image.pulled().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    json!({ "id": image.id(), "names": image.names(), "size": image.size(), "pulled": pulled })
}

/// A line for each name. The names come last, since paths make some of them long.
fn table(images: &[Image]) -> String {
    let line = |id: &str, size: &str, age: &str, name: &str| {
        format!("{id:SHORT_ID_LEN$.SHORT_ID_LEN$}  {size:>10}  {age:13}  {name}\n")
    };
    let mut text = line("ID", "SIZE", "PULLED", "NAME");
    for image in images {
        let unnamed = image.names().is_empty().then_some("<none>");
        for name in image.names().iter().map(String::as_str).chain(unnamed) {
            text += &line(image.id(), &size(image.size()), &age(image.pulled()), name);
        }
    }
    text
}

/// Shows the progress of `pull` on standard error: a line that keeps changing on a terminal, and
/// otherwise a few lines in the log.
pub fn with_progress<T>(
    reference: &Reference,
    pull: impl FnOnce(&(dyn Fn(Progress) + Sync)) -> T,
) -> T {
    let is_live = io::stderr().is_terminal() && tracing::enabled!(tracing::Level::INFO);
    let interval = if is_live { TERMINAL_INTERVAL } else { LOG_INTERVAL };
    let last_shown: Mutex<Option<(Discriminant<Progress>, Instant)>> = Mutex::new(None);
    let redraw = |text: &str| {
        if is_live {
            // The cursor returns to the line's start, so a log line overwrites the text.
            let _ = write!(io::stderr(), "\x1b[K{text}\r");
        }
    };
    let result = pull(&|progress| {
        let mut last_shown = last_shown.lock();
        let (verb, done, total) = match progress {
            Progress::Downloading { done, total } => ("downloading", done, total),
            Progress::Converting { done, total } => ("converting", done, total),
            Progress::Retrying { delay } => {
                redraw("");
                return tracing::info!("a request has failed; trying again in {delay:.1?}");
            }
            _ => return,
        };
        let step = discriminant(&progress);
        if last_shown.is_none_or(|(last_step, _)| last_step != step) {
            redraw("");
            tracing::info!("{verb} {reference}, {}", size(total));
        } else if last_shown.is_some_and(|(_, time)| time.elapsed() < interval) {
            return;
        } else if is_live {
            redraw(&format!("{} of {}", size(done), size(total)));
        } else {
            tracing::info!("{} of {}", size(done), size(total));
        }
        *last_shown = Some((step, Instant::now()));
    });
    if last_shown.into_inner().is_some() {
        redraw("");
    }
    result
}
