//! Sends a guest the kernel modules that it asks for while it runs.
//!
//! The guest's kernel runs the agent as its `modprobe`, and that connects here. So no root file
//! system needs to have the modules, and a boot pays nothing for those that it doesn't use.

use std::io;
use std::thread::JoinHandle;

use ringlet_agent::protocol::{self, ModuleReply, ModuleRequest, PORT};
use ringlet_devices::roles;
use ringlet_devices::vsock::{Connector, Listener, Pipe};
use ringlet_kernel::{Modules, read_module};
use ringlet_sandbox::{self as sandbox, Access, Rule};
use ringlet_sys::warn_limited;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::error::chain;

/// Room for the names of a few thousand loaded modules.
const MAX_REQUEST: u64 = 64 << 10;

/// A thread that ends with the vsock device. Dropping this waits for that.
pub struct ModuleServer(Option<JoinHandle<()>>);

impl ModuleServer {
    /// What the sandbox must allow the server.
    pub fn rule(modules: &Modules) -> Rule {
        Rule::new(modules.directory(), Access::Read)
    }

    /// A booting guest's control connection must have come already, since it uses the same port.
    pub fn start(vsock: &Connector, modules: Modules) -> io::Result<Self> {
        let listener = vsock.listen(PORT)?;
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let role = roles::files(vec![Self::rule(&modules)]);
        let serve = move || runtime.block_on(serve(listener, &modules));
        Ok(Self(Some(sandbox::spawn("ringlet-modules", role, serve)?)))
    }
}

/// Takes one request at a time, so that a guest can't make the host hold many modules in memory.
async fn serve(mut listener: Listener, modules: &Modules) {
    while let Ok(connection) = listener.accept().await {
        // The guest's kernel reports a module that it didn't get.
        let _ = answer(connection, modules).await;
    }
}

async fn answer(mut connection: Pipe, modules: &Modules) -> io::Result<()> {
    let mut request = Vec::new();
    (&mut connection).take(MAX_REQUEST).read_to_end(&mut request).await?;
    let ModuleRequest { name, loaded } = protocol::receive(&request[..])?;
    let warn = |error: ringlet_kernel::Error| {
        warn_limited!("can't give the guest a kernel module: {}", chain(&error));
        io::Error::other(error)
    };
    let Some(paths) = modules.for_request(&name, &loaded).map_err(warn)? else { return Ok(()) };
    for path in paths {
        send(&mut connection, ModuleReply::Module(read_module(&path).map_err(warn)?)).await?;
    }
    send(&mut connection, ModuleReply::End).await
}

async fn send(connection: &mut Pipe, reply: ModuleReply) -> io::Result<()> {
    let mut frame = Vec::new();
    protocol::send(&mut frame, &reply)?;
    connection.write_all(&frame).await
}

impl Drop for ModuleServer {
    fn drop(&mut self) {
        // The thread has reported its own panic.
        if let Some(thread) = self.0.take() {
            let _ = thread.join();
        }
    }
}
