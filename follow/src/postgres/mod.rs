//! PostgreSQL, through a logical replication slot and a publication, both named after the follower.

mod catalog;
mod inspect;
mod pgoutput;
mod publication;
mod replication;
mod settings;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures_util::stream::{self, BoxStream, StreamExt};
use pgwire_replication::Lsn;
use pgwire_replication::protocol::ReplicationCopyData;
use tokio::sync::watch;
use tokio_postgres::config::SslMode;
use tokio_postgres::{Client, Config, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use self::catalog::{Table, TableQuery, quoted, table_name};
use self::pgoutput::{Decoder, Message};
use self::replication::{Connection, Refusal, Stream, System};
use self::settings::Settings;
use crate::Problem;
use crate::database::{
    CRASHED, Database, Event, Image, Inspection, Log, LogOffset, Position, Unreadable, promptly,
};
use crate::rules::{Rule, Rules};
use crate::server::Server;

/// So that a value's text does not depend on the server's or the role's settings.
const OPTIONS: &str = "-c DateStyle=ISO -c TimeZone=UTC -c bytea_output=hex -c row_security=off";
/// The server discards its statistics when it recovers from a crash, and keeps them through a
/// clean restart. Its start time would miss the crash of a single backend.
const CRASH_MARK: &str = "SELECT extract(epoch FROM stats_reset) FROM pg_stat_archiver";
const POLL: Duration = Duration::from_millis(50);

pub struct Postgres {
    rules: Arc<Rules>,
    client: Client,
    table_query: TableQuery,
    /// Of the slot and the publication. It needs no quoting.
    name: String,
}

fn tls_config(server: &Server) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    match &server.tls_ca {
        Some(path) => CertificateDer::pem_file_iter(path)?
            .try_for_each(|cert| anyhow::Ok(roots.add(cert?)?))?,
        None => roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
    }
    #[expect(deprecated, reason = "the nodes use ring too")]
    let builder = ClientConfig::builder_with_provider(ring::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

async fn connect(server: &Server) -> Result<Client> {
    let mut config = Config::new();
    config.host(&server.host).port(server.port).user(&server.user).password(&server.password);
    config.dbname(&server.database).options(OPTIONS).application_name("ringkeep");
    config.ssl_mode(if server.uses_tls { SslMode::Require } else { SslMode::Disable });
    let (client, connection) = config.connect(MakeRustlsConnect::new(tls_config(server)?)).await?;
    tokio::spawn(connection);
    Ok(client)
}

impl Postgres {
    pub async fn connect(rules: Arc<Rules>) -> Result<Self> {
        let client = connect(&rules.server).await?;
        let table_query = TableQuery::prepare(&client).await?;
        Ok(Self { client, table_query, name: format!("ringkeep_{}", rules.name), rules })
    }

    async fn table(&self, rule: &Rule) -> Result<Option<Table>> {
        self.table_query.run(&self.client, rule, &self.name).await
    }

    /// The one value of a query with at most one row, as text.
    async fn ask(&self, query: &str) -> Result<Option<String>> {
        Ok(self.client.simple_query(query).await?.into_iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.get(0).map(Into::into),
            _ => None,
        }))
    }

    async fn ask_slot(&self, expression: &str) -> Result<Option<String>> {
        self.ask(&format!(
            "SELECT {expression} FROM pg_replication_slots WHERE slot_name = '{}'",
            self.name
        ))
        .await
    }

    /// How far the slot is confirmed, if it can be read.
    async fn slot_offset(&self) -> Result<Option<u64>> {
        let text =
            self.ask_slot("CASE WHEN wal_status <> 'lost' THEN confirmed_flush_lsn END").await?;
        Ok(text.map(|text| Lsn::parse(&text)).transpose()?.map(Lsn::as_u64))
    }

    async fn renew_slot(&self) -> Result<u64> {
        self.ask_slot("pg_drop_replication_slot(slot_name)").await?;
        tracing::info!(
            "creating the slot {}, which waits for the transactions in progress",
            self.name
        );
        self.ask(&format!(
            "SELECT pg_create_logical_replication_slot('{}', 'pgoutput')",
            self.name
        ))
        .await?;
        // A commit before the slot's start may still be invisible.
        let last = self.ask("SELECT txid_current()").await?.unwrap_or_default().parse::<u64>()?;
        while self
            .ask(&format!("SELECT 1 WHERE txid_snapshot_xmin(txid_current_snapshot()) > {last}"))
            .await?
            .is_none()
        {
            tokio::time::sleep(POLL).await;
        }
        self.slot_offset().await?.context("the new slot is gone")
    }

    async fn replicate(&self) -> Result<(Connection, System)> {
        promptly(Connection::open(&self.rules.server)).await
    }
}

#[async_trait]
impl Database for Postgres {
    async fn inspect(&self) -> Result<Inspection> {
        let settings = Settings::read(&self.client, &self.name).await?;
        let mut tables = Vec::new();
        for rule in &self.rules.all {
            tables.push(self.table(rule).await?);
        }
        Ok(inspect::inspect(&self.rules, &self.name, &settings, tables))
    }

    async fn try_replicating(&self) -> Result<Option<Problem>> {
        let Err(error) = Connection::open(&self.rules.server).await else { return Ok(None) };
        let refusal: Refusal = error.downcast().context(self.rules.server.unreachable())?;
        let settings = Settings::read(&self.client, &self.name).await?;
        Ok(refusal.explain(&settings, &self.rules.server.user))
    }

    async fn open(&self, from: Option<Position>, stored: watch::Receiver<u64>) -> Result<Log> {
        // This copy has the lock, so whoever has the slot is an earlier leader.
        promptly(async {
            while self.ask_slot("pg_terminate_backend(active_pid)").await?.is_some() {
                tokio::time::sleep(POLL).await;
            }
            Ok(())
        })
        .await?;
        // This connection ends at once, since the server may have room for only one.
        let (_, system) = self.replicate().await?;
        // The log cannot be decoded from before its publication was made.
        let publication = self
            .ask(&format!("SELECT oid FROM pg_publication WHERE pubname = '{}'", self.name))
            .await?;
        let origin =
            format!("{}/{}/{}", system.id, system.timeline, publication.unwrap_or_default());
        let crash_mark = self.ask(CRASH_MARK).await?;
        let last_mark = from.as_ref().and_then(|from| from.crash_mark.as_ref());
        let has_crashed = last_mark.is_some() && last_mark != crash_mark.as_ref();

        let resumed = match (from, self.slot_offset().await?) {
            (None, _) => Err("this is its first start"),
            (Some(from), _) if from.origin != origin || from.offset > system.flushed => {
                Err("the server, its timeline or the publication is another")
            }
            (_, None) => Err("the replication slot was lost"),
            (Some(from), Some(confirmed)) if confirmed > from.offset => {
                Err("the replication slot was moved on")
            }
            (Some(from), _) => Ok(from.offset),
        };
        let offset = match resumed {
            Ok(offset) => offset,
            Err(_) => self.renew_slot().await?,
        };
        let mut tables = Vec::new();
        for rule in &self.rules.all {
            let table = self.table(rule).await?.unwrap_or_default();
            tables.push((table.id, table.spellings(rule)));
        }
        let (connection, _) = self.replicate().await?;
        let stream = connection.stream(&self.name, offset, stored);
        let stream = promptly(stream).await.context(Unreadable)?;

        let start = Position { origin, offset, crash_mark, ..Position::default() };
        let decoder = Decoder::new(self.rules.clone(), tables);
        let reader = Reader { stream, decoder, position: start.clone(), is_in_commit: false };
        let events =
            stream::try_unfold(reader, async |mut reader| Ok(Some((reader.next().await?, reader))));
        let gap = resumed.err().or(has_crashed.then_some(CRASHED));
        Ok(Log { start, gap: gap.map(Into::into), events: events.boxed() })
    }

    async fn end(&self) -> Result<LogOffset> {
        let end = self.ask_slot("CASE WHEN active THEN pg_current_wal_flush_lsn() END").await?;
        Ok((0, Lsn::parse(&end.context("the server has dropped the replication connection")?)?.0))
    }

    async fn are_visible(&self, commits: &[String]) -> Result<bool> {
        let snapshot = self.ask("SELECT txid_current_snapshot()").await?.unwrap_or_default();
        // The first in progress, the first not begun, and those in progress. The log has 32 bits of each.
        let ids = snapshot
            .split([':', ','])
            .filter(|id| !id.is_empty())
            .map(|id| Ok(id.parse::<u64>()? as u32));
        let ids = ids.collect::<Result<Vec<_>>>()?;
        ensure!(ids.len() >= 2, "the snapshot {snapshot:?} cannot be read");
        let in_progress: HashSet<_> = ids[2..].iter().collect();
        commits.iter().try_fold(true, |all, id| {
            let id: u32 = id.parse()?;
            Ok(all && (id.wrapping_sub(ids[1]) as i32) < 0 && !in_progress.contains(&id))
        })
    }

    async fn count_rows(&self, rule: usize) -> Result<u64> {
        let query = format!("SELECT count(*) FROM {}", table_name(&self.rules.all[rule]));
        Ok(connect(&self.rules.server).await?.query_one(&query, &[]).await?.try_get::<_, i64>(0)?
            as u64)
    }

    async fn list_rows(&self, rule: usize) -> Result<BoxStream<'static, Result<Vec<Image>>>> {
        let (client, rule) = (connect(&self.rules.server).await?, &self.rules.all[rule]);
        let spellings = self.table(rule).await?.unwrap_or_default().spellings(rule);
        let columns = Vec::from_iter(rule.columns.iter().map(|name| quoted(name))).join(", ");
        // Outside a transaction, so that the table is not locked against changes of its schema for long.
        let declare = format!(
            "DECLARE listed CURSOR WITH HOLD FOR SELECT {columns} FROM {}",
            table_name(rule)
        );
        client.batch_execute(&declare).await?;
        let pages = stream::try_unfold((client, spellings), async |(client, spellings)| {
            let mut rows = Vec::new();
            for message in client.simple_query("FETCH 5000 FROM listed").await? {
                if let SimpleQueryMessage::Row(row) = message {
                    let cells = spellings
                        .iter()
                        .enumerate()
                        .map(|(at, spelling)| spelling.apply(row.get(at).map(str::as_bytes)));
                    rows.push(cells.collect());
                }
            }
            Ok((!rows.is_empty()).then_some((rows, (client, spellings))))
        });
        Ok(pages.boxed())
    }
}

struct Reader {
    stream: Stream,
    decoder: Decoder,
    position: Position,
    is_in_commit: bool,
}

impl Reader {
    async fn next(&mut self) -> Result<Vec<Event>> {
        loop {
            let reached = match self.stream.next().await? {
                ReplicationCopyData::XLogData { data, .. } => match self.decoder.decode(data)? {
                    Message::Changes(events) => return Ok(events),
                    Message::Begin { xid } => {
                        self.is_in_commit = true;
                        return Ok(vec![Event::Commit(xid.to_string())]);
                    }
                    Message::Commit { end } => end,
                },
                ReplicationCopyData::KeepAlive { .. } if self.is_in_commit => continue,
                // Other tables' changes. Passing them lets the server drop its log.
                ReplicationCopyData::KeepAlive { wal_end, .. } => wal_end.0,
            };
            self.is_in_commit = false;
            if reached > self.position.offset {
                self.position.offset = reached;
                return Ok(vec![Event::Reached(self.position.clone())]);
            }
        }
    }
}
