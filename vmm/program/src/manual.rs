//! A program describes itself to shells and to `man`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::{env, fs, process};

use anyhow::{Context, Result};
use clap::{Args, Command, FromArgMatches, Parser};
use clap_complete::Shell;

#[derive(Args)]
#[command(next_help_heading = "Manual")]
struct Wish {
    /// Print completions for a shell, and exit
    #[arg(long, value_name = "SHELL", exclusive = true)]
    completions: Option<Shell>,
    /// Write man pages into a directory, and exit
    #[arg(long, value_name = "DIR", exclusive = true)]
    man_pages: Option<PathBuf>,
}

impl Wish {
    fn grant(self, mut command: Command) -> Result<()> {
        if let Some(shell) = self.completions {
            let (name, mut script) = (command.get_name().to_owned(), Vec::new());
            clap_complete::generate(shell, &mut command, name, &mut script);
            io::stdout().write_all(&script).context("can't print the completions")?;
        }
        self.man_pages.map_or(Ok(()), |directory| {
            (fs::create_dir_all(&directory))
                .and_then(|()| clap_mangen::generate_to(command, &directory))
                .with_context(|| format!("can't write to {}", directory.display()))
        })
    }
}

/// Like [`Parser::try_parse`], but `--completions` and `--man-pages` are answered, and end the process.
pub fn parse<A: Parser>() -> Result<A, clap::Error> {
    let mut command = A::command().version(env!("CARGO_PKG_VERSION"));
    command = command.args(Wish::augment_args(Command::new("")).get_arguments().cloned());
    let first = env::args_os().nth(1).unwrap_or_default();
    let starts_with = |flag: &&str| first.as_encoded_bytes().starts_with(flag.as_bytes());
    if ["--completions", "--man-pages"].iter().any(starts_with) {
        let name = command.get_name().to_owned();
        let matches = Wish::augment_args(Command::new("")).try_get_matches()?;
        let outcome = Wish::from_arg_matches(&matches)?.grant(command);
        process::exit(outcome.inspect_err(|it| crate::log::fail(&name, it)).is_err().into());
    }
    A::from_arg_matches_mut(&mut command.try_get_matches_from_mut(env::args_os())?)
        .map_err(|error| error.format(&mut command))
}
