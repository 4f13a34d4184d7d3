//! Debian packages, downloaded and unpacked but never installed.

use std::path::{Path, PathBuf};

use crate::tool::{self, Tool};
use crate::{Error, Result};

const APT_GET: Tool = Tool::new("apt-get", "apt");

/// Runs `tool`, and returns what `pick` finds in the first line of output that it accepts.
fn query(tool: Tool, arguments: &[&str], pick: impl Fn(&str) -> Option<&str>) -> Result<String> {
    let task = format!("{} {}", tool.program, arguments.join(" "));
    let mut answer = None;
    tool::follow(&task, tool.command()?.args(arguments), |line| {
        if answer.is_none() {
            answer = pick(line).map(String::from);
        }
    })?;
    answer.ok_or(Error::Tool { task, output: "apt knows no such package".into() })
}

/// The package that the metapackage `name` currently depends on.
pub(crate) fn dependency_of(name: &str) -> Result<String> {
    query(Tool::new("apt-cache", "apt"), &["depends", name], |line| {
        line.trim().strip_prefix("Depends: ")
    })
}

/// The name of the file that [`download`] would fetch. It includes the package's version.
pub(crate) fn file_name(package: &str) -> Result<String> {
    query(APT_GET, &["download", "--print-uris", package], |line| {
        line.split(' ').nth(1).filter(|name| name.ends_with(".deb"))
    })
}

pub(crate) fn download(package: &str, directory: &Path) -> Result<PathBuf> {
    let mut apt = APT_GET.command()?;
    tool::run("the download", apt.args(["download", package]).current_dir(directory))?;
    Ok(directory.join(file_name(package)?))
}

pub(crate) fn unpack(package: &Path, directory: &Path) -> Result<()> {
    let mut dpkg = Tool::new("dpkg-deb", "dpkg").command()?;
    tool::run("unpacking the package", dpkg.arg("--extract").arg(package).arg(directory))
}

/// Adds to a failure to get `package` the `alternative` that the user has.
pub(crate) fn unavailable(package: &str, alternative: &'static str) -> impl Fn(Error) -> Error {
    move |error| Error::Package { package: package.into(), alternative, source: error.into() }
}
