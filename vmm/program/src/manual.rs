//! The `--completions` and `--man-pages` flags of every program.

use std::io::{self, Write};
use std::path::PathBuf;
use std::{env, fs, process};

use anyhow::{Context, Result};
use clap::{Args, Command, FromArgMatches, Parser};
use clap_complete::Shell;

#[derive(Args)]
#[command(next_help_heading = "Manual")]
struct ManualFlags {
    /// Print completions for a shell, and exit
    #[arg(long, value_name = "SHELL", exclusive = true)]
    completions: Option<Shell>,
    /// Write man pages into a directory, and exit
    #[arg(long, value_name = "DIR", exclusive = true)]
    man_pages: Option<PathBuf>,
}

impl ManualFlags {
    fn generate(self, mut command: Command) -> Result<()> {
        if let Some(shell) = self.completions {
            let name = command.get_name().to_owned();
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, name, &mut script);
            io::stdout().write_all(&script).context("can't print the completions")?;
        }
        if let Some(directory) = self.man_pages {
            fs::create_dir_all(&directory)
                .and_then(|()| clap_mangen::generate_to(command, &directory))
                .with_context(|| format!("can't write to {}", directory.display()))?;
        }
        Ok(())
    }
}

/// Like [`Parser::try_parse`], but handles `--completions` and `--man-pages`, and then exits.
pub fn parse<A: Parser>() -> Result<A, clap::Error> {
    let mut command = A::command().version(env!("CARGO_PKG_VERSION"));
    command = command.args(ManualFlags::augment_args(Command::new("")).get_arguments().cloned());
    let first = env::args_os().nth(1).unwrap_or_default();
    let starts_with = |flag: &&str| first.as_encoded_bytes().starts_with(flag.as_bytes());
    if ["--completions", "--man-pages"].iter().any(starts_with) {
        let name = command.get_name().to_owned();
        let matches = ManualFlags::augment_args(Command::new("")).try_get_matches()?;
        if let Err(error) = ManualFlags::from_arg_matches(&matches)?.generate(command) {
            crate::log::fail(&name, &error);
            process::exit(1);
        }
        process::exit(0);
    }
    A::from_arg_matches_mut(&mut command.try_get_matches_from_mut(env::args_os())?)
        .map_err(|error| error.format(&mut command))
}
