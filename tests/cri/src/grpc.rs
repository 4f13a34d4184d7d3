//! Calls to containerd's CRI service, which speaks gRPC.

use std::error::Error;

use http::HeaderMap;
use prost::Message;
use tokio::net::UnixStream;

use crate::TIMEOUT;

pub const SOCKET: &str = "/run/containerd/containerd.sock";
/// Before each message come a byte that says whether it is compressed, and four with its length.
const PREFIX_BYTES: usize = 5;

/// Calls a method of the runtime service, and expects success.
#[track_caller]
pub fn call<Reply: Message + Default>(method: &str, request: &impl Message) -> Reply {
    match try_call(&format!("RuntimeService/{method}"), request) {
        Ok(reply) => reply,
        Err(error) => panic!("{error}"),
    }
}

/// Calls `SERVICE/METHOD`. Each call has its own connection, so containerd may restart between two.
pub fn try_call<Reply: Message + Default>(
    method: &str,
    request: &impl Message,
) -> Result<Reply, String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let reply = runtime.block_on(async {
        let reply = tokio::time::timeout(TIMEOUT, exchange(method, request.encode_to_vec()));
        Ok::<_, Box<dyn Error>>(Reply::decode(&reply.await??[..])?)
    });
    reply.map_err(|error| format!("{method} failed: {error}"))
}

async fn exchange(method: &str, message: Vec<u8>) -> Result<Vec<u8>, Box<dyn Error>> {
    let (client, connection) = h2::client::handshake(UnixStream::connect(SOCKET).await?).await?;
    tokio::spawn(connection);
    let request = http::Request::post(format!("http://localhost/runtime.v1.{method}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers");
    let (response, mut sender) = client.ready().await?.send_request(request.body(())?, false)?;
    let length = u32::try_from(message.len())?.to_be_bytes();
    sender.send_data([&[0], &length[..], &message].concat().into(), true)?;

    let (head, mut body) = response.await?.into_parts();
    let mut reply = Vec::new();
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        reply.extend(chunk);
    }
    // A reply without a message has its status in the headers.
    check_status(&body.trailers().await?.unwrap_or(head.headers))?;
    Ok(reply.get(PREFIX_BYTES..).ok_or("the reply is cut short")?.into())
}

fn check_status(fields: &HeaderMap) -> Result<(), String> {
    if fields.get("grpc-status").is_some_and(|status| status == "0") {
        return Ok(());
    }
    Err(match fields.get("grpc-message") {
        Some(message) => String::from_utf8_lossy(message.as_bytes()).into(),
        None => format!("{fields:?}"),
    })
}
