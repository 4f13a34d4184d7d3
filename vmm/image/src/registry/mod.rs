//! A client for the OCI distribution API, which only pulls.

mod authorization;
mod http;
mod logins;
mod retry;
mod tls;

use std::io::{self, Read, Write};

use authorization::Authorization;
use http::{BodyReader, Client, Response, describe};
use retry::Retries;
use ureq::http::header;

use crate::digest::{Digest, Hasher};
use crate::error::{Context, fail};
use crate::manifest::{Descriptor, Document, Manifest, parse, read_json};
use crate::progress::Report;
use crate::reference::{Remote, Version};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// One repository of a registry.
pub struct Repository<'a> {
    remote: &'a Remote,
    client: Client,
    authorization: Authorization<'a>,
    report: Report<'a>,
}

impl<'a> Repository<'a> {
    pub fn new(remote: &'a Remote, report: Report<'a>) -> io::Result<Self> {
        let client = Client::new(&remote.registry)?;
        Ok(Self { remote, client, authorization: Authorization::new(remote), report })
    }

    /// Makes a request until it succeeds or fails for good. A positive `offset` asks for a range.
    fn get(&self, path: &str, offset: u64, retries: &mut Retries) -> io::Result<Response> {
        let Remote { registry, repository, .. } = self.remote;
        let path = format!("/v2/{repository}/{path}");
        let mut headers = vec![(header::ACCEPT, MANIFEST_TYPES.into())];
        if offset > 0 {
            headers.push((header::RANGE, format!("bytes={offset}-")));
        }
        let mut has_answered_challenge = false;
        loop {
            let authorization = self.authorization.header();
            let mut outcome = self.client.get(&path, &headers, authorization.as_deref());
            if let Ok(response) = &outcome
                && response.status() == 401
                && !has_answered_challenge
            {
                match self.authorization.answer(response, &self.client).transpose() {
                    None => {
                        has_answered_challenge = true;
                        continue;
                    }
                    // The token server's failure counts like one of the registry's.
                    Some(failure) => outcome = failure,
                }
            }
            let response = match outcome {
                Ok(response) => response,
                Err(error) if retry::is_transient(&error) => {
                    retries.wait(error, None)?;
                    continue;
                }
                Err(error) => return Err(error),
            };
            let status = response.status().as_u16();
            if matches!(status, 200 | 206) {
                return Ok(response);
            }
            let delay = retry::requested_delay(&response);
            let answer = format!("{registry} answers {}", describe(response));
            match status {
                401 | 403 => fail!("{answer}; {}", self.authorization.remedy()),
                404 => fail!("{answer}; check the image's name and tag"),
                _ if retry::is_transient_status(status) => {
                    retries.wait(io::Error::other(answer), delay)?;
                    // A token may expire during the wait.
                    has_answered_challenge = false;
                }
                _ => fail!("{answer}"),
            }
        }
    }

    fn get_json(&self, path: &str) -> io::Result<Vec<u8>> {
        let mut retries = Retries::new(self.report);
        loop {
            match read_json(BodyReader::new(self.get(path, 0, &mut retries)?)) {
                Err(error) if retry::is_transient(&error) => retries.wait(error, None)?,
                result => return result.context("its description"),
            }
        }
    }

    /// The manifest for this host.
    pub fn manifest(&self) -> io::Result<Manifest> {
        let bytes = match &self.remote.version {
            Version::Tag(tag) => self.get_json(&format!("manifests/{tag}"))?,
            Version::Digest(digest) => {
                let bytes = self.get_json(&format!("manifests/{digest}"))?;
                digest.verify(&Digest::of(&bytes)).context("its manifest")?;
                bytes
            }
        };
        let document: Document = parse(&bytes).context("its manifest")?;
        document.resolve(|digest| self.get_json(&format!("manifests/{digest}")))
    }

    pub fn config(&self, digest: &Digest) -> io::Result<Vec<u8>> {
        let bytes = self.get_json(&format!("blobs/{digest}"))?;
        digest.verify(&Digest::of(&bytes)).context("its config")?;
        Ok(bytes)
    }

    /// Downloads and verifies a blob. After a broken connection, it asks only for the rest.
    ///
    /// `received` gets the length of each piece, and ends the download by returning an error.
    pub fn download(
        &self,
        blob: &Descriptor,
        mut output: impl Write,
        received: impl Fn(usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut retries = Retries::new(self.report);
        let mut hasher = Hasher::default();
        let mut buffer = vec![0; 1 << 17];
        let mut done = 0;
        while done < blob.size {
            let response = self.get(&format!("blobs/{}", blob.digest), done, &mut retries)?;
            // A registry may ignore the range.
            let repeated = if response.status() == 206 { 0 } else { done };
            let mut body = BodyReader::new(response);
            let mut receive = || {
                io::copy(&mut (&mut body).take(repeated), &mut io::sink())?;
                while done < blob.size {
                    let len = (&mut body).take(blob.size - done).read(&mut buffer)?;
                    if len == 0 {
                        let cause = format!("it ends after {done} of {} bytes", blob.size);
                        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, cause));
                    }
                    output.write_all(&buffer[..len])?;
                    hasher.update(&buffer[..len]);
                    done += len as u64;
                    received(len)?;
                }
                Ok(())
            };
            match receive() {
                Err(error) if retry::is_transient(&error) => retries.wait(error, None)?,
                result => result?,
            }
        }
        blob.digest.verify(&hasher.finish())
    }
}
