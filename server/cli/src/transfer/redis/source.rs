//! Connections to the Redis that is copied from or to. No message quotes its URL, which may hold a password.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use redis::aio::{AsyncPushSender, ConnectionLike, MultiplexedConnection};
use redis::{AsyncConnectionConfig, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, InfoDict};
use redis::{
    IntoConnectionInfo, Pipeline, ProtocolVersion, RedisError, TlsCertificates, Value, cmd,
};
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};

use super::fitness::{check_server, check_slots};
use crate::args::RedisAccess;
use crate::failure::{Failure, Result};
use crate::settings::{read_password, read_text};
use crate::target::Target;
use crate::transfer::part_reader::{Ask, unless_gone};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
pub const SCANNED_KEYS: usize = 1_000;

/// A host and a port.
pub type Address = (String, u16);

pub struct Source {
    info: ConnectionInfo,
    given: Address,
    authority: Option<Vec<u8>>,
}

#[derive(Clone)]
pub struct Server {
    connection: MultiplexedConnection,
    address: Address,
}

/// Every primary, each with its ranges of slots, of which a standalone server has none.
#[derive(Clone)]
pub struct Primaries {
    pub servers: Vec<Server>,
    slots: BTreeMap<Address, Vec<(u16, u16)>>,
}

fn failed((host, port): &Address, error: RedisError) -> Failure {
    let hint = if error.code() == Some("NOAUTH") { " Give --redis-password-file." } else { "" };
    Failure::unavailable(format!("cannot use Redis at {host}:{port}: {error}{hint}"))
}

/// Without a byte-order mark, after which a certificate would be skipped.
fn read_authority(path: &Path) -> io::Result<Vec<u8>> {
    let pem = Vec::from(read_text(path)?.trim_start_matches('\u{feff}'));
    CertificateDer::from_pem_slice(&pem)
        .map_err(|_| io::Error::other("it holds no certificate as PEM text"))?;
    Ok(pem)
}

impl Source {
    pub fn new(url: &str, args: &RedisAccess) -> Result<Self> {
        let misspelled = || {
            Failure::usage(
                "write the URL as redis://[USER:PASSWORD@]HOST:PORT/DB, or with rediss:// for TLS, and percent-encode its password",
            )
        };
        let mut info = url.into_connection_info().map_err(|_| misspelled())?;
        let given = match &info.addr {
            ConnectionAddr::Tcp(..) if args.redis_ca.is_some() => {
                return Err(Failure::usage("--redis-ca needs a rediss:// URL"));
            }
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                (host.clone(), *port)
            }
            _ => return Err(misspelled()),
        };
        let unreadable =
            |path: &Path, error| Failure::usage(format!("cannot read {path:?}: {error}"));
        if let Some(path) = &args.redis_password_file {
            info.redis.password = Some(
                File::open(path)
                    .and_then(read_password)
                    .map_err(|error| unreadable(path, error))?,
            );
        }
        let authority = (args.redis_ca.as_ref())
            .map(|path| read_authority(path).map_err(|error| unreadable(path, error)));
        Ok(Self { info, given, authority: authority.transpose()? })
    }

    pub fn database(&self) -> i64 {
        self.info.redis.db
    }

    /// Where the Redis port has that database, so that an application changes only its host.
    pub fn namespace(&self, target: &Target) -> String {
        match (target.namespace(), self.database()) {
            (Some(name), _) => name.into(),
            (None, 0) => ringkeep_proto::DEFAULT_NAMESPACE.into(),
            (None, number) => format!("db{number}"),
        }
    }

    pub fn has_password(&self) -> bool {
        self.info.redis.password.is_some()
    }

    /// Without its password.
    pub fn url(&self) -> String {
        let scheme =
            if matches!(self.info.addr, ConnectionAddr::Tcp(..)) { "redis" } else { "rediss" };
        let user = self.info.redis.username.as_ref().map(|name| format!("{name}@"));
        let (host, port) = &self.given;
        let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
        format!("{scheme}://{}{host}:{port}/{}", user.unwrap_or_default(), self.database())
    }

    /// Fails unless each has all of its keys.
    pub async fn connect_all(&self) -> Result<Primaries> {
        let (slots, mut servers) = (self.slots().await?, Vec::new());
        for address in slots.keys() {
            let mut server = self.connect(address).await?;
            server.check_fitness().await?;
            servers.push(server);
        }
        Ok(Primaries { servers, slots })
    }

    /// Fails if keys may have moved to a primary that was already read.
    pub async fn check_unchanged(&self, primaries: &mut Primaries) -> Result<()> {
        for server in &mut primaries.servers {
            server.check_fitness().await?;
        }
        match !primaries.is_cluster() || self.slots().await? == primaries.slots {
            true => Ok(()),
            false => {
                Err(Failure::other("the Redis cluster moved slots or failed over during the copy"))
            }
        }
    }

    /// A connection that is told the name of every key that changes at `server`, in any database.
    pub async fn track(&self, server: &Server, told: impl AsyncPushSender) -> Result<Server> {
        let config = AsyncConnectionConfig::new().set_push_sender(told);
        let mut own = self.connect_with(&server.address, ProtocolVersion::RESP3, config).await?;
        let tracking = own.ask::<()>(cmd("CLIENT").arg(("TRACKING", "ON", "BCAST"))).await;
        tracking.map_err(|failure| failure.and("--follow needs CLIENT TRACKING.")).map(|()| own)
    }

    async fn connect(&self, address: &Address) -> Result<Server> {
        self.connect_with(address, ProtocolVersion::RESP2, AsyncConnectionConfig::new()).await
    }

    async fn connect_with(
        &self,
        address: &Address,
        protocol: ProtocolVersion,
        config: AsyncConnectionConfig,
    ) -> Result<Server> {
        let mut info = self.info.clone();
        info.redis.protocol = protocol;
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut info.addr
        {
            (*host, *port) = address.clone();
        }
        let connecting = async {
            let client = match self.authority.clone() {
                root_cert @ Some(_) => redis::Client::build_with_tls(
                    info,
                    TlsCertificates { client_tls: None, root_cert },
                ),
                None => redis::Client::open(info),
            };
            let config = config
                .set_tcp_settings(redis::io::tcp::TcpSettings::default().set_nodelay(true))
                .set_connection_timeout(CONNECT_TIMEOUT)
                .set_response_timeout(REPLY_TIMEOUT);
            client?.get_multiplexed_async_connection_with_config(&config).await
        };
        Ok(Server {
            connection: connecting.await.map_err(|error| failed(address, error))?,
            address: address.clone(),
        })
    }

    async fn slots(&self) -> Result<BTreeMap<Address, Vec<(u16, u16)>>> {
        let mut server = self.connect(&self.given).await?;
        if server.info("default").await?.get("cluster_enabled") != Some(1) {
            return Ok([(self.given.clone(), Vec::new())].into());
        }
        let mut primaries = BTreeMap::<_, Vec<(u16, u16)>>::new();
        for range in server.ask::<Vec<Vec<Value>>>(cmd("CLUSTER").arg("SLOTS")).await? {
            let [first, last, Value::Array(primary), ..] = &range[..] else {
                return Err(server.odd());
            };
            let [host, port, ..] = &primary[..] else { return Err(server.odd()) };
            // A node that does not know its own host means the one that was asked.
            let host =
                server.parse::<Option<String>>(host.clone())?.filter(|host| !host.is_empty());
            let address = (host.unwrap_or(self.given.0.clone()), server.parse(port.clone())?);
            let slots = primaries.entry(address).or_default();
            slots.push((server.parse(first.clone())?, server.parse(last.clone())?));
            slots.sort();
        }
        let covered: u32 = primaries
            .values()
            .flatten()
            .map(|&(first, last)| u32::from(last.saturating_sub(first)) + 1)
            .sum();
        match covered == ringkeep_proto::slot::SLOTS {
            true => Ok(primaries),
            false => Err(Failure::unavailable("some slots of the Redis cluster have no primary")),
        }
    }
}

impl Primaries {
    pub fn is_cluster(&self) -> bool {
        self.slots.values().any(|ranges| !ranges.is_empty())
    }

    /// The place in `servers` of the one that has the key.
    pub fn place_of(&self, key: &[u8]) -> usize {
        let slot = ringkeep_proto::slot::slot_of(key) as u16;
        let has_it =
            |ranges: &Vec<_>| ranges.iter().any(|&(first, last)| (first..=last).contains(&slot));
        self.slots.values().position(has_it).unwrap_or(0)
    }

    pub fn server_of(&self, key: &[u8]) -> Server {
        self.servers[self.place_of(key)].clone()
    }

    pub async fn count_keys(&mut self) -> Result<u64> {
        let mut total = 0;
        for server in &mut self.servers {
            total += server.ask::<u64>(&cmd("DBSIZE")).await?;
        }
        Ok(total)
    }
}

impl Ask for Server {
    async fn ask_if_there<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<Option<T>> {
        let reply = self.connection.req_packed_command(command).await;
        reply.and_then(unless_gone).map_err(|error| failed(&self.address, error))
    }
}

impl Server {
    pub async fn ask<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        command
            .query_async(&mut self.connection)
            .await
            .map_err(|error| failed(&self.address, error))
    }

    /// A reply may be an error.
    pub async fn ask_all(&mut self, pipeline: &Pipeline) -> Result<Vec<Value>> {
        if pipeline.is_empty() {
            return Ok(Vec::new());
        }
        let replies = self.connection.req_packed_commands(pipeline, 0, pipeline.len()).await;
        replies.map_err(|error| failed(&self.address, error))
    }

    pub fn parse<T: FromRedisValue>(&self, reply: Value) -> Result<T> {
        reply
            .extract_error()
            .and_then(redis::from_owned_redis_value)
            .map_err(|error| failed(&self.address, error))
    }

    pub fn odd(&self) -> Failure {
        failed(&self.address, (redis::ErrorKind::TypeError, "a reply has an unknown shape").into())
    }

    /// Fails unless it has all of its keys to give.
    pub async fn check_fitness(&mut self) -> Result<()> {
        let info = self.info("default").await?;
        let mut verdict = check_server(&info);
        if verdict.is_ok() && info.get("cluster_enabled") == Some(1) {
            verdict = check_slots(&self.ask::<String>(cmd("CLUSTER").arg("NODES")).await?);
        }
        let (host, port) = &self.address;
        verdict.map_err(|why| Failure::unavailable(format!("Redis at {host}:{port} {why}")))
    }

    /// The numbers of the databases that have keys.
    pub async fn databases(&mut self) -> Result<Vec<String>> {
        let info: String = self.ask(cmd("INFO").arg("keyspace")).await?;
        let number = |line: &str| Some(line.strip_prefix("db")?.split_once(':')?.0.to_owned());
        Ok(info.lines().filter_map(number).collect())
    }

    pub async fn info(&mut self, section: &str) -> Result<InfoDict> {
        self.ask(cmd("INFO").arg(section)).await
    }

    /// The next cursor, which is 0 at the end, and some keys.
    pub async fn scan(&mut self, cursor: u64) -> Result<(u64, Vec<Vec<u8>>)> {
        self.ask(cmd("SCAN").arg((cursor, "COUNT", SCANNED_KEYS))).await
    }

    /// Whether any hash has fields with deadlines of their own, in Redis's words or in Valkey's.
    pub async fn has_expiring_fields(&mut self) -> Result<bool> {
        let info: String = self.ask(cmd("INFO").arg("keyspace")).await?;
        let mut fields = info.split([',', '\r', '\n']).filter_map(|field| field.split_once('='));
        Ok(fields.any(|(name, count)| {
            matches!(name, "subexpiry" | "keys_with_volatile_items") && count != "0"
        }))
    }
}
