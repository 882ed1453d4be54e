//! Objects in an S3-compatible store. Every call waits, and holds at most one part in memory.
//!
//! The server and the credentials come from the variables that AWS's own tools read, and from nowhere
//! else. A signed URL is a credential, so no error shows one.

use std::io::{self, Cursor, Read, Write};
use std::time::Duration;
use std::{env, fs, thread};

use rusty_s3::actions::{CompleteMultipartUploadResponse, CreateMultipartUpload, ListObjectsV2};
use rusty_s3::{Credentials, S3Action, UrlStyle};
use ureq::Agent;
use ureq::http::{Method, Request, Response, StatusCode, header};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use url::Url;

use crate::output::printable;

const PART_BYTES: usize = 8 << 20;
/// An object has at most 10,000 parts, so they grow by the first one's size after each so many.
const PARTS_PER_GROWTH: usize = 500;
const MAX_PARTS: usize = 10_000;
const SIGNATURE_LIFE: Duration = Duration::from_secs(3_600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_PAUSES_MS: [u64; 3] = [200, 1_000, 3_000];

#[derive(Clone)]
pub struct Bucket {
    bucket: rusty_s3::Bucket,
    credentials: Credentials,
    agent: Agent,
}

fn variable(names: &[&str]) -> Option<String> {
    names.iter().filter_map(|name| env::var(name).ok()).find(|value| !value.trim().is_empty())
}

fn tls_config() -> io::Result<TlsConfig> {
    let Some(path) = variable(&["AWS_CA_BUNDLE"]) else { return Ok(TlsConfig::default()) };
    let pem =
        fs::read(&path).map_err(|e| io::Error::other(format!("AWS_CA_BUNDLE {path:?}: {e}")))?;
    let certificates = parse_pem(&pem).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    let roots = RootCerts::new_with_certs(&Vec::from_iter(certificates));
    Ok(TlsConfig::builder().root_certs(roots).build())
}

impl Bucket {
    pub fn named(name: &str) -> io::Result<Self> {
        let credentials = Credentials::from_env()
            .ok_or_else(|| io::Error::other("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"))?;
        let region = variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]).unwrap_or("us-east-1".into());
        let given = variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]);
        // Other servers have no DNS name for each bucket, and AWS's certificate covers none with a dot.
        let by_path = given.is_some() || name.contains('.');
        let style = if by_path { UrlStyle::Path } else { UrlStyle::VirtualHost };
        let endpoint = given.unwrap_or_else(|| format!("https://s3.{region}.amazonaws.com"));
        let bucket = (Url::parse(&endpoint).ok())
            .and_then(|url| rusty_s3::Bucket::new(url, style, name.to_owned(), region).ok())
            .ok_or_else(|| {
                io::Error::other(
                    "the bucket's name, AWS_REGION or AWS_ENDPOINT_URL is not valid; the last is \
                     written as https://HOST:PORT",
                )
            })?;
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .max_redirects_will_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT))
            .timeout_per_write(Some(SILENCE_TIMEOUT))
            .tls_config(tls_config()?);
        Ok(Self { bucket, credentials, agent: config.build().new_agent() })
    }

    pub fn name(&self) -> &str {
        self.bucket.name()
    }

    /// Repeats a request that the network or the server has failed. Returns any other answer.
    fn send(
        &self,
        method: Method,
        url: Url,
        range: Option<String>,
        body: &[u8],
    ) -> io::Result<Response<Vec<u8>>> {
        let attempt = || -> Result<_, ureq::Error> {
            let request = Request::builder().method(&method).uri(url.as_str());
            let request = range.iter().fold(request, |all, range| all.header(header::RANGE, range));
            let response = match method {
                Method::GET | Method::DELETE => self.agent.run(request.body(())?),
                _ => self.agent.run(request.body(body)?),
            };
            let (head, body) = response?.into_parts();
            let body = body.into_with_config().limit(2 * PART_BYTES as u64).read_to_vec()?;
            Ok(Response::from_parts(head, body))
        };
        let is_passing = |status: StatusCode| status.is_server_error() || status.as_u16() == 429;
        let mut answer = attempt();
        for pause_ms in RETRY_PAUSES_MS {
            if answer.as_ref().is_ok_and(|response| !is_passing(response.status())) {
                break;
            }
            thread::sleep(Duration::from_millis(pause_ms));
            answer = attempt();
        }
        answer.map_err(|error| {
            let host = url.origin().ascii_serialization();
            io::Error::other(format!("the request to {host} failed: {error}"))
        })
    }

    fn call(&self, method: Method, url: Url, body: &[u8]) -> io::Result<Response<Vec<u8>>> {
        let response = self.send(method, url, None, body)?;
        if response.status().is_success() { Ok(response) } else { Err(refusal(&response)) }
    }

    /// What is gone already is no error.
    fn remove(&self, url: Url) -> io::Result<()> {
        let response = self.send(Method::DELETE, url, None, &[])?;
        let is_gone = response.status().is_success() || response.status() == StatusCode::NOT_FOUND;
        if is_gone { Ok(()) } else { Err(refusal(&response)) }
    }

    pub fn delete(&self, key: &str) -> io::Result<()> {
        self.remove(self.bucket.delete_object(Some(&self.credentials), key).sign(SIGNATURE_LIFE))
    }

    /// The parts of an upload that has neither ended nor been aborted are kept, and paid for.
    pub fn abort(&self, key: &str, upload_id: &str) -> io::Result<()> {
        let abort = self.bucket.abort_multipart_upload(Some(&self.credentials), key, upload_id);
        self.remove(abort.sign(SIGNATURE_LIFE))
    }

    pub fn list(&self, prefix: &str) -> io::Result<Vec<String>> {
        let (mut keys, mut token) = (Vec::new(), None::<String>);
        loop {
            let mut list = self.bucket.list_objects_v2(Some(&self.credentials));
            list.with_prefix(prefix);
            token.into_iter().for_each(|token| list.with_continuation_token(token));
            let response = self.call(Method::GET, list.sign(SIGNATURE_LIFE), &[])?;
            let page = parse(&response, ListObjectsV2::parse_response)?;
            keys.extend(page.contents.into_iter().map(|object| object.key));
            token = page.next_continuation_token;
            if token.is_none() {
                return Ok(keys);
            }
        }
    }

    pub fn upload(&self, key: &str) -> io::Result<Upload> {
        let create = self.bucket.create_multipart_upload(Some(&self.credentials), key);
        let response = self.call(Method::POST, create.sign(SIGNATURE_LIFE), &[])?;
        let id = parse(&response, CreateMultipartUpload::parse_response)?.upload_id().into();
        let (bucket, key) = (self.clone(), key.into());
        Ok(Upload { bucket, key, id, part: Vec::new(), etags: Vec::new(), is_complete: false })
    }

    pub fn download(&self, key: &str) -> Download {
        let (bucket, key) = (self.clone(), key.into());
        Download { bucket, key, part: Cursor::default(), next_offset: Some(0) }
    }
}

fn parse<T, E>(response: &Response<Vec<u8>>, parse: fn(&str) -> Result<T, E>) -> io::Result<T> {
    parse(&String::from_utf8_lossy(response.body())).map_err(|_| refusal(response))
}

/// Only the error's code and message, since the rest can repeat the request's signature.
fn refusal(response: &Response<Vec<u8>>) -> io::Error {
    let body = String::from_utf8_lossy(response.body());
    let field = |name| Some(body.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let said = Vec::from_iter(["Code", "Message"].into_iter().filter_map(field)).join(": ");
    let said = if said.is_empty() { "is this an S3 server?".into() } else { printable(said) };
    io::Error::other(format!("the server answered {} ({said})", response.status()))
}

/// The object appears only with [`Self::complete`]. Dropping it before that aborts it.
pub struct Upload {
    bucket: Bucket,
    key: String,
    pub id: String,
    part: Vec<u8>,
    etags: Vec<String>,
    is_complete: bool,
}

impl Upload {
    fn send_part(&mut self) -> io::Result<()> {
        let (Self { bucket, key, id, .. }, number) = (&*self, self.etags.len() + 1);
        if number > MAX_PARTS {
            return Err(io::Error::other("it is too large for one object"));
        }
        let put = bucket.bucket.upload_part(Some(&bucket.credentials), key, number as u16, id);
        let response = bucket.call(Method::PUT, put.sign(SIGNATURE_LIFE), &self.part)?;
        let etag = response.headers().get(header::ETAG).and_then(|etag| etag.to_str().ok());
        self.etags.push(etag.ok_or_else(|| refusal(&response))?.into());
        self.part.clear();
        Ok(())
    }

    pub fn complete(mut self) -> io::Result<()> {
        if !self.part.is_empty() {
            self.send_part()?;
        }
        let Self { bucket, key, id, etags, .. } = &self;
        let (credentials, etags) = (Some(&bucket.credentials), etags.iter().map(String::as_str));
        let complete = bucket.bucket.complete_multipart_upload(credentials, key, id, etags);
        let (url, body) = (complete.sign(SIGNATURE_LIFE), complete.body());
        // It can fail after it has said 200.
        parse(
            &bucket.call(Method::POST, url, body.as_bytes())?,
            CompleteMultipartUploadResponse::parse,
        )?;
        self.is_complete = true;
        Ok(())
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // Exactly, since some servers want all parts but the last to be of one size.
        let part_bytes = PART_BYTES * (1 + self.etags.len() / PARTS_PER_GROWTH);
        let taken = bytes.len().min(part_bytes - self.part.len());
        self.part.extend_from_slice(&bytes[..taken]);
        if self.part.len() == part_bytes {
            self.send_part()?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if !self.is_complete {
            let _ = self.bucket.abort(&self.key, &self.id);
        }
    }
}

/// Reads by ranges, so that a slow reader keeps no request open.
pub struct Download {
    bucket: Bucket,
    key: String,
    part: Cursor<Vec<u8>>,
    /// `None` at the end.
    next_offset: Option<u64>,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let is_used_up = self.part.position() == self.part.get_ref().len() as u64;
        if let Some(offset) = self.next_offset.filter(|_| is_used_up) {
            let Self { bucket, key, .. } = &*self;
            let url = bucket.bucket.get_object(Some(&bucket.credentials), key).sign(SIGNATURE_LIFE);
            let end = offset + PART_BYTES as u64;
            let response =
                bucket.send(Method::GET, url, Some(format!("bytes={offset}-{}", end - 1)), &[])?;
            let part = match response.status() {
                StatusCode::RANGE_NOT_SATISFIABLE => Vec::new(),
                StatusCode::PARTIAL_CONTENT => response.into_body(),
                StatusCode::OK if offset == 0 => response.into_body(),
                _ => return Err(refusal(&response)),
            };
            (self.next_offset, self.part) =
                ((part.len() == PART_BYTES).then_some(end), Cursor::new(part));
        }
        self.part.read(buffer)
    }
}
