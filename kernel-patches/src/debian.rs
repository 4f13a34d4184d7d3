//! Debian packages, downloaded and unpacked but never installed.

use std::path::{Path, PathBuf};

use crate::tool::{self, Tool};
use crate::{Error, Result};

const APT_GET: Tool = Tool("apt-get", "apt");

fn query(tool: Tool, arguments: &[&str], pick: impl Fn(&str) -> Option<&str>) -> Result<String> {
    let (task, mut answer) = (format!("{} {}", tool.0, arguments.join(" ")), None);
    tool::follow(&task, tool.command()?.args(arguments), |line| {
        answer = answer.take().or(pick(line).map(String::from));
    })?;
    answer.ok_or(Error::Tool { task, output: "apt knows no such package".into() })
}

/// The package that the meta-package `name` stands for today.
pub(crate) fn dependency_of(name: &str) -> Result<String> {
    query(Tool("apt-cache", "apt"), &["depends", name], |line| {
        line.trim().strip_prefix("Depends: ")
    })
}

/// The name of the file that [`download`] would fetch, which holds its version.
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
    let mut dpkg = Tool("dpkg-deb", "dpkg").command()?;
    tool::run("unpacking the package", dpkg.arg("--extract").arg(package).arg(directory))
}

/// Wraps a failure to get `package` in what the user can do instead.
pub(crate) fn unavailable(package: &str, alternative: &'static str) -> impl Fn(Error) -> Error {
    move |error| Error::Package { package: package.into(), alternative, source: error.into() }
}
