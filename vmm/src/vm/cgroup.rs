//! The cgroup of a container in the guest.

use ringlet_agent::protocol::{self, Answer, ProcFiles, Request};

use super::handle::Vm;
use crate::error::Result;
use crate::guest::Process;

/// The cgroup of a [`Container`](crate::Container). All that it reports comes from the guest.
///
/// The cgroups of up to 16 ended containers stay, until the container's name is used again.
pub struct Cgroup<'a> {
    vm: &'a Vm,
    container: String,
}

impl Vm {
    /// The cgroup of the container with this name.
    pub fn cgroup(&self, container: impl Into<String>) -> Cgroup<'_> {
        Cgroup { vm: self, container: container.into() }
    }
}

impl Cgroup<'_> {
    /// The text of a file, such as `memory.stat`, for each name. A missing file is empty.
    pub fn read(&self, files: &[&str]) -> Result<Vec<String>> {
        let names = files.iter().map(|&name| name.into()).collect();
        let request = Request::ReadCgroup(self.container.clone(), names);
        let mut texts: Vec<String> = self.vm.connect_to_agent()?.ask_to(&request)?;
        texts.resize(files.len(), String::new());
        Ok(texts)
    }

    /// Writes to a file, such as `memory.max` or `cgroup.freeze`.
    pub fn write(&self, file: &str, text: &str) -> Result<()> {
        let request = Request::WriteCgroup(self.container.clone(), file.into(), text.into());
        self.vm.connect_to_agent()?.ask_to(&request)
    }

    /// The text of a file such as `memory.events`, now and after each change, until the container has no
    /// process or the VM ends. The same text may come twice.
    pub fn watch(&self, file: &str) -> Result<impl Iterator<Item = String> + Send + use<>> {
        let agent = self.vm.connect_to_agent()?;
        let first = agent.ask_to(&Request::WatchCgroup(self.container.clone(), file.into()))?;
        let next = move || protocol::receive::<Answer<String>>(&agent.socket).ok()?.ok();
        Ok([first].into_iter().chain(std::iter::from_fn(next)))
    }

    /// The container's processes, beginning with its first command.
    pub fn processes(&self) -> Result<Vec<Process>> {
        let request = Request::ListProcessesOf(self.container.clone());
        let list: Vec<protocol::Process> = self.vm.connect_to_agent()?.ask_to(&request)?;
        Ok(list.into_iter().map(Process::new).collect())
    }

    /// What `ps` would read in the running container, for up to 1,000 processes.
    pub fn proc_files(&self) -> Result<ProcFiles> {
        self.vm.connect_to_agent()?.ask_to(&Request::ReadProc(self.container.clone()))
    }
}
