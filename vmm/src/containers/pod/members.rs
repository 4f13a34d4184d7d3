//! The containers of a pod, as its process knows them.

use std::collections::BTreeMap;
use std::net::Shutdown;

use anyhow::{Context, Result};

use crate::Remote;
use crate::containers::channel::Channel;

pub struct Member {
    pub id: String,
    /// Once the init process has started: its handle, and the monitor's connection that waits for it.
    pub init: Option<(Remote, Channel)>,
    /// Updates that came before the start.
    pub pending_limits: Vec<(String, String)>,
    /// Clients that asked for OOM kills before the start.
    pub pending_watchers: Vec<Channel>,
}

#[derive(Default)]
pub struct Members {
    by_name: BTreeMap<String, Member>,
    /// Whether the last container is leaving, so that no other may join.
    pub is_closing: bool,
}

impl Members {
    pub fn add(&mut self, name: String, id: String) {
        let member =
            Member { id, init: None, pending_limits: Vec::new(), pending_watchers: Vec::new() };
        self.by_name.insert(name, member);
    }

    pub fn get(&mut self, name: &str) -> Result<&mut Member> {
        self.by_name.get_mut(name).context("container not running")
    }

    /// The init process, unless it has exited or has yet to start.
    pub fn init_of(&mut self, name: &str) -> Result<Remote> {
        let init = self.get(name)?.init.as_ref().map(|(init, _)| init.clone());
        init.filter(|init| !init.has_exited()).context("container not running")
    }

    /// The ID of a container other than `name`.
    pub fn any_but(&self, name: &str) -> Option<String> {
        self.by_name.iter().find(|(other, _)| *other != name).map(|(_, member)| member.id.clone())
    }

    /// Returns the container's init process. The monitor waits for that no longer.
    pub fn remove(&mut self, name: &str) -> Option<Remote> {
        let (init, monitor) = self.by_name.remove(name)?.init?;
        let _ = monitor.socket().shutdown(Shutdown::Both);
        Some(init)
    }
}
