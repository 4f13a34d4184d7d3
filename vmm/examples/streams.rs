//! Answers a program in a microVM over vsock, from a tokio task. The host needs `socat`.
//!
//! `cargo run --example streams`, after `ringlet emulate --` on a host without KVM.

use std::error::Error;

use ringlet::{Command, Vm};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let vm = Vm::builder().memory(256 << 20).start()?;
    let mut listener = vm.vsock()?.listen(5000)?;
    let script = "echo hello | socat -t 60 - VSOCK-CONNECT:2:5000";
    let mut client = Command::new("sh").args(["-c", script]).spawn(&vm)?;

    let (mut stream, mut question) = (listener.accept().await?, String::new());
    stream.read_to_string(&mut question).await?;
    stream.write_all(question.to_uppercase().as_bytes()).await?;
    drop(stream);

    client.wait()?;
    Ok(vm.shutdown()?)
}
