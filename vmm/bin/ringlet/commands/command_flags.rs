//! The flags that `run` and `exec` have in common, which set up the command.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::builder::{OsStringValueParser, TypedValueParser};
use ringlet::Command;

use super::environment::{self, Variable, parse_variable};

#[derive(clap::Args)]
pub struct CommandFlags {
    /// Set an environment variable; a name alone passes on the host's value
    #[arg(long, short, value_name = "K=V")]
    #[arg(value_parser = OsStringValueParser::new().try_map(parse_variable))]
    env: Vec<Variable>,
    /// Read such variables from a file, one on each line
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// The working directory in the guest [default: the machine's or the image's, or /]
    #[arg(long, short, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Run as this user, each part a name or a number [default: the machine's or the image's, or root]
    #[arg(long, short, value_name = "USER[:GROUP]")]
    pub user: Option<String>,
    /// Kill the command after this many seconds; s, m, h or d may follow the number
    #[arg(long, value_name = "TIME", value_parser = ringlet_sys::units::duration)]
    timeout: Option<Duration>,
    /// Give the command a pseudo-terminal even if standard output is no terminal
    #[arg(long, short)]
    pub tty: bool,
    /// Keep standard input open, as is done anyway in the foreground
    #[arg(long, short)]
    pub interactive: bool,
}

impl CommandFlags {
    /// Turns the files of variables into variables, so that a bad file is refused early.
    pub fn read_files(&mut self) -> Result<()> {
        let mut variables = Vec::new();
        for path in self.env_file.drain(..) {
            variables.extend(environment::read_file(&path)?);
        }
        self.env.splice(..0, variables);
        Ok(())
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.timeout.filter(|limit| !limit.is_zero())
    }

    /// Call [`read_files`](Self::read_files) first.
    pub fn apply(&self, command: &mut Command) {
        if let Some(directory) = &self.workdir {
            command.current_dir(directory);
        }
        if let Some(user) = &self.user {
            command.user_name(user);
        }
        for (name, value) in &self.env {
            if let Some(value) = value {
                command.env(name, value);
            }
        }
    }
}
