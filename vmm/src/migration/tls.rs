//! Mutual TLS, with the files that Cloud Hypervisor and QEMU use.

use std::io::{self, BufReader, Read, Write};
use std::ops::DerefMut;
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ClientConnection, ConnectionCommon, RootCertStore, ServerConfig,
    ServerConnection, SideData, StreamOwned,
};

use super::link::{Carrier, Link};
use super::socket::Socket;
use crate::config::Source;
use crate::error::{Error, Result};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// rustls would read 4 KiB with each system call.
const BUFFER_SIZE: usize = 256 << 10;

#[allow(deprecated, reason = "aws-lc would run its constructor at each start of a program")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Reads a PEM file that has at least one `T`.
fn read_pem<T: PemObject>(role: &'static str, path: &Path) -> Result<Vec<T>> {
    let read = || {
        let mut bytes = Vec::new();
        Source::from_path(path).open()?.0.read_to_end(&mut bytes)?;
        let items = T::pem_slice_iter(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes));
        match items.collect::<Result<Vec<_>, _>>() {
            Ok(items) if !items.is_empty() => Ok(items),
            _ => Err(io::Error::other("it has none in PEM format, without a passphrase")),
        }
    };
    read().map_err(Error::unusable(role, path))
}

struct Credentials {
    authorities: RootCertStore,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

impl Credentials {
    /// `side` is `client` or `server`.
    fn read(directory: &Path, side: &str) -> Result<Self> {
        let mut authorities = RootCertStore::empty();
        for certificate in read_pem("a CA's certificate", &directory.join("ca-cert.pem"))? {
            authorities.add(certificate).map_err(unusable(directory))?;
        }
        let chain = read_pem("a certificate", &directory.join(format!("{side}-cert.pem")))?;
        let mut keys = read_pem("a private key", &directory.join(format!("{side}-key.pem")))?;
        Ok(Self { authorities, chain, key: keys.swap_remove(0) })
    }
}

fn unusable<E: std::error::Error + Send + Sync + 'static>(directory: &Path) -> impl Fn(E) -> Error {
    move |error| Error::unusable("a TLS directory", directory)(io::Error::other(error))
}

pub struct Client(Arc<ClientConfig>);

impl Client {
    pub fn new(directory: &Path) -> Result<Self> {
        let Credentials { authorities, chain, key } = Credentials::read(directory, "client")?;
        let config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .and_then(|builder| {
                builder.with_root_certificates(authorities).with_client_auth_cert(chain, key)
            });
        Ok(Self(config.map_err(unusable(directory))?.into()))
    }

    /// Fails unless the other end has a certificate for `host`.
    pub fn connect(self, host: &str, socket: Socket) -> io::Result<Link> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        shake_hands(ClientConnection::new(self.0, name).map_err(io::Error::other)?, socket)
    }
}

pub struct Server(Arc<ServerConfig>);

impl Server {
    pub fn new(directory: &Path) -> Result<Self> {
        let Credentials { authorities, chain, key } = Credentials::read(directory, "server")?;
        let provider = provider();
        let verifier =
            WebPkiClientVerifier::builder_with_provider(authorities.into(), provider.clone());
        let verifier = verifier.build().map_err(unusable(directory))?;
        let config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .and_then(|builder| {
                builder.with_client_cert_verifier(verifier).with_single_cert(chain, key)
            });
        Ok(Self(config.map_err(unusable(directory))?.into()))
    }

    /// Fails unless the other end has a certificate from the CA.
    pub fn accept(&self, socket: Socket) -> io::Result<Link> {
        shake_hands(ServerConnection::new(self.0.clone()).map_err(io::Error::other)?, socket)
    }
}

fn shake_hands<C, S>(mut connection: C, socket: Socket) -> io::Result<Link>
where
    C: DerefMut<Target = ConnectionCommon<S>> + Send + 'static,
    S: SideData + 'static,
{
    let mut socket = Buffered(BufReader::with_capacity(BUFFER_SIZE, socket));
    while connection.is_handshaking() {
        connection.complete_io(&mut socket).map_err(|error| {
            let advice = "both sides need a tls_dir with certificates from one CA";
            io::Error::new(error.kind(), format!("TLS has failed ({error}); {advice}"))
        })?;
    }
    Ok(Link::new(StreamOwned::new(connection, socket)))
}

struct Buffered(BufReader<Socket>);

impl Read for Buffered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Buffered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<C, S> Carrier for StreamOwned<C, Buffered>
where
    C: DerefMut<Target = ConnectionCommon<S>> + Send,
    S: SideData,
{
    fn socket(&mut self) -> &mut Socket {
        self.sock.0.get_mut()
    }

    fn is_plain(&self) -> bool {
        false
    }
}
