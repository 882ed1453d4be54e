//! A replication connection, which `tokio-postgres` cannot make: logging in, starting the stream,
//! and telling the server how far it may drop its log. It also explains why a server refuses one.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use pgwire_replication::Lsn;
use pgwire_replication::protocol::framing::{
    read_backend_message, write_copy_data, write_query, write_ssl_request, write_startup_message,
};
use pgwire_replication::protocol::messages::auth;
use pgwire_replication::protocol::{
    BackendMessage, ErrorFields, ReplicationCopyData, encode_standby_status_update,
    parse_auth_request, parse_copy_data, unix_to_pg_timestamp,
};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;
use tokio::io::{
    AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, ReadHalf, WriteHalf,
};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use super::catalog::quoted;
use super::settings::Settings;
use super::{OPTIONS, tls_config};
use crate::Problem;
use crate::server::Server;

/// Version 3.0.
const PROTOCOL: i32 = 3 << 16;
const READ_BUFFER_BYTES: usize = 128 << 10;
/// Far below `wal_sender_timeout`, after which the server drops a silent reader.
const STATUS_INTERVAL: Duration = Duration::from_secs(1);
const INSUFFICIENT_PRIVILEGE: &str = "42501";
const TOO_MANY_CONNECTIONS: &str = "53300";

trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

/// An error that the server has sent.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.to_error_string())]
pub struct Refusal(ErrorFields);

/// What `IDENTIFY_SYSTEM` answers.
pub struct System {
    pub id: String,
    pub timeline: String,
    pub flushed: u64,
}

pub struct Connection {
    input: BufReader<ReadHalf<Box<dyn Socket>>>,
    output: WriteHalf<Box<dyn Socket>>,
}

/// A connection that streams a slot.
pub struct Stream {
    input: BufReader<ReadHalf<Box<dyn Socket>>>,
    /// On a task of its own, since the reader may pause for longer than the server would wait.
    _statuses: JoinSet<()>,
}

async fn dial(server: &Server) -> Result<Box<dyn Socket>> {
    let mut tcp = TcpStream::connect((server.host.as_str(), server.port)).await?;
    tcp.set_nodelay(true)?;
    if !server.uses_tls {
        return Ok(Box::new(tcp));
    }
    write_ssl_request(&mut tcp).await?;
    // Unbuffered, so that nothing sent before the handshake passes for encrypted.
    ensure!(tcp.read_u8().await? == b'S', "the server does not offer TLS");
    let connector = TlsConnector::from(Arc::new(tls_config(server)?));
    Ok(Box::new(connector.connect(server.host.clone().try_into()?, tcp).await?))
}

/// The next message that has this tag. Notices and the like are skipped.
async fn receive(input: &mut (impl AsyncRead + Unpin), wanted: u8) -> Result<Bytes> {
    loop {
        let BackendMessage { tag, payload } = read_backend_message(input).await?;
        match tag {
            b'E' => bail!(Refusal(ErrorFields::parse(&payload))),
            _ if tag == wanted => return Ok(payload),
            _ => {}
        }
    }
}

impl Connection {
    pub async fn open(server: &Server) -> Result<(Self, System)> {
        let (input, output) = tokio::io::split(dial(server).await?);
        let mut own = Self { input: BufReader::with_capacity(READ_BUFFER_BYTES, input), output };
        let parameters = [
            ("user", server.user.as_str()),
            ("database", &server.database),
            ("replication", "database"),
            ("client_encoding", "UTF8"),
            ("application_name", "ringkeep"),
            ("options", OPTIONS),
        ];
        write_startup_message(&mut own.output, PROTOCOL, &parameters).await?;
        own.log_in(server).await?;
        receive(&mut own.input, b'Z').await?;
        let system = own.identify().await?;
        Ok((own, system))
    }

    async fn log_in(&mut self, server: &Server) -> Result<()> {
        let (user, password) = (server.user.as_bytes(), server.password.as_bytes());
        // Set until the server has proved that it knows the password too.
        let mut scram = None;
        loop {
            let (request, mut answer) = (receive(&mut self.input, b'R').await?, BytesMut::new());
            match (parse_auth_request(&request)?, &mut scram) {
                ((auth::OK, _), None) => return Ok(()),
                ((auth::CLEARTEXT_PASSWORD, _), None) => {
                    frontend::password_message(password, &mut answer)?;
                }
                ((auth::MD5_PASSWORD, salt), None) => {
                    let hash = md5_hash(user, password, salt.try_into()?);
                    frontend::password_message(hash.as_bytes(), &mut answer)?;
                }
                ((auth::SASL, _), None) => {
                    let own =
                        scram.insert(ScramSha256::new(password, ChannelBinding::unsupported()));
                    frontend::sasl_initial_response(SCRAM_SHA_256, own.message(), &mut answer)?;
                }
                ((auth::SASL_CONTINUE, challenge), Some(own)) => {
                    own.update(challenge)?;
                    frontend::sasl_response(own.message(), &mut answer)?;
                }
                ((auth::SASL_FINAL, proof), Some(own)) => {
                    own.finish(proof)?;
                    scram = None;
                }
                ((method, _), _) => {
                    bail!("the server asks for the login method {method}; use scram-sha-256")
                }
            }
            self.output.write_all(&answer).await?;
            self.output.flush().await?;
        }
    }

    async fn identify(&mut self) -> Result<System> {
        write_query(&mut self.output, "IDENTIFY_SYSTEM").await?;
        let mut row = receive(&mut self.input, b'D').await?;
        receive(&mut self.input, b'Z').await?;
        let _columns = row.try_get_u16()?;
        let mut column = || {
            let length = row.try_get_u32()? as usize;
            ensure!(length <= row.len(), "the answer to IDENTIFY_SYSTEM is cut short");
            Ok(String::from_utf8(row.split_to(length).into())?)
        };
        Ok(System { id: column()?, timeline: column()?, flushed: Lsn::parse(&column()?)?.0 })
    }

    /// Streams the slot and publication `name` from `start`. The server is told of each offset in
    /// `stored`, and may then drop what lies before it.
    pub async fn stream(
        mut self,
        name: &str,
        start: u64,
        stored: watch::Receiver<u64>,
    ) -> Result<Stream> {
        let query = format!(
            "START_REPLICATION SLOT {name} LOGICAL {} (proto_version '1', publication_names '{name}')",
            Lsn(start)
        );
        write_query(&mut self.output, &query).await?;
        receive(&mut self.input, b'W').await?;
        let mut statuses = JoinSet::new();
        statuses.spawn(keep_reporting(self.output, start, stored));
        Ok(Stream { input: self.input, _statuses: statuses })
    }
}

/// Ends with the connection, whose reader reports that.
async fn keep_reporting(
    mut output: WriteHalf<Box<dyn Socket>>,
    mut offset: u64,
    mut stored: watch::Receiver<u64>,
) {
    loop {
        if stored.has_changed().unwrap_or(false) {
            offset = offset.max(*stored.borrow_and_update());
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
        let status = encode_standby_status_update(Lsn(offset), unix_to_pg_timestamp(now), false);
        if write_copy_data(&mut output, &status).await.is_err() {
            return;
        }
        tokio::time::sleep(STATUS_INTERVAL).await;
    }
}

impl Stream {
    pub async fn next(&mut self) -> Result<ReplicationCopyData> {
        let data =
            receive(&mut self.input, b'd').await.context("the replication connection ended")?;
        Ok(parse_copy_data(data)?)
    }
}

impl Refusal {
    /// `None` if it does not keep a follower from running.
    pub fn explain(&self, settings: &Settings, user: &str) -> Option<Problem> {
        let user = quoted(user);
        match self.0.code.as_deref() {
            Some(INSUFFICIENT_PRIVILEGE) => {
                let fix = match settings.is_rds {
                    true => format!("GRANT rds_replication TO {user};"),
                    false => format!("ALTER ROLE {user} REPLICATION;"),
                };
                Some(Problem::error(format!("the role {user} may not replicate")).fix(fix))
            }
            // A copy that takes over ends the present leader's connection, and has its place.
            Some(TOO_MANY_CONNECTIONS) => (!settings.is_slot_active).then(|| {
                let message = format!(
                    "no replication connection is free ({self}); raise max_wal_senders on any \
                     standby first, which stops if its own is lower"
                );
                Problem::error(message)
                    .fix(settings.change("max_wal_senders", settings.senders + 4))
            }),
            _ => Some(Problem::error(format!("a replication connection fails: {self}"))),
        }
    }
}
