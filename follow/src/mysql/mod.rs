//! MySQL and MariaDB, through their row binlogs.

mod binlog;
mod catalog;
mod rows;
mod statement;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::stream::{self, BoxStream, StreamExt};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder, Row, SslOpts, Value};
use tokio::sync::{Mutex, mpsc, watch};

use self::binlog::Reader;
use self::catalog::{Table, quoted, table_name};
use crate::Problem;
use crate::database::{Database, Image, Inspection, Log, LogOffset, Position, place, promptly};
use crate::rules::Rules;

const ER_ACCESS_DENIED: u16 = 1045;
const ER_SPECIFIC_ACCESS_DENIED: u16 = 1227;
/// The server cannot send its log from that position.
const ER_SOURCE_FATAL_ERROR_READING_BINLOG: u16 = 1236;
/// The most that a server sends. An event can pass the server's own `max_allowed_packet`, which
/// the client would otherwise adopt: an update has its row twice.
const MAX_PACKET_BYTES: usize = 1 << 30;
const LISTED_ROWS: usize = 5_000;
const POLL: Duration = Duration::from_millis(10);

#[derive(Clone)]
struct Server {
    rules: Arc<Rules>,
    options: Opts,
    is_mariadb: bool,
}

pub struct Mysql {
    server: Server,
    /// Apart, so that an invalidation never waits for an inspection.
    for_commits: Mutex<Conn>,
    for_the_rest: Mutex<Conn>,
}

impl Server {
    async fn connect(&self) -> Result<Conn> {
        promptly(async { Ok(Conn::new(self.options.clone()).await?) }).await
    }

    async fn binlog_status(&self, conn: &mut Conn) -> Result<Option<Row>> {
        let is_old = self.is_mariadb || conn.server_version() < (8, 2, 0);
        Ok(conn
            .query_first(if is_old { "SHOW MASTER STATUS" } else { "SHOW BINARY LOG STATUS" })
            .await?)
    }

    /// Where the log ends, by file and offset. On MariaDB every commit before that is visible.
    async fn end(&self, conn: &mut Conn) -> Result<(String, u64)> {
        if self.is_mariadb {
            let status: Vec<(String, String)> =
                conn.query("SHOW STATUS LIKE 'binlog_snapshot_%'").await?;
            let field = |end| {
                status
                    .iter()
                    .find(|(name, _)| name.ends_with(end))
                    .context("the server has no binlog")
            };
            return Ok((field("file")?.1.clone(), field("position")?.1.parse()?));
        }
        let mut row = self.binlog_status(conn).await?.context("the server has no binlog")?;
        row.take(0).zip(row.take(1)).context("the binlog's status cannot be read")
    }

    async fn are_visible(&self, conn: &mut Conn, commits: &[String]) -> Result<bool> {
        let Some(last) = commits.last() else { return Ok(true) };
        if self.is_mariadb {
            let ((file, offset), end) =
                (last.rsplit_once(':').context("a commit has no place")?, self.end(conn).await?);
            return Ok(place(&end.0, end.1) >= place(file, offset.parse()?));
        }
        let query = "SELECT GTID_SUBSET(?, @@GLOBAL.gtid_executed)";
        Ok(conn.exec_first(query, (commits.join(","),)).await? == Some(true))
    }

    /// The log's end, once every commit before it is visible.
    async fn visible_end(&self, conn: &mut Conn, origin: String) -> Result<Position> {
        let (file, offset) = self.end(conn).await?;
        if !self.is_mariadb {
            let mut owned =
                async || conn.query_first::<String, _>("SELECT @@GLOBAL.gtid_owned").await;
            // Each is UUID:NUMBER#THREAD, and those of one UUID are joined by colons.
            let numbers = |text: Option<String>| {
                let text = text.unwrap_or_default();
                Vec::from_iter(
                    text.split([':', ',']).filter(|part| part.contains('#')).map(String::from),
                )
            };
            let committing = numbers(owned().await?);
            while numbers(owned().await?).iter().any(|number| committing.contains(number)) {
                tokio::time::sleep(POLL).await;
            }
        }
        Ok(Position { origin, file, offset, ..Position::default() })
    }
}

impl Mysql {
    pub async fn connect(rules: Arc<Rules>) -> Result<Self> {
        let crate::server::Server { host, port, user, password, uses_tls, tls_ca, .. } =
            rules.server.clone();
        let tls = SslOpts::default().with_disable_built_in_roots(tls_ca.is_some());
        let options = OptsBuilder::default()
            .ip_or_hostname(host)
            .tcp_port(port)
            .user(Some(user))
            .pass(Some(password))
            .prefer_socket(false)
            .max_allowed_packet(Some(MAX_PACKET_BYTES))
            .ssl_opts(
                uses_tls.then(|| tls.with_root_certs(tls_ca.into_iter().map(Into::into).collect())),
            )
            // So that a value's text does not depend on the server's settings, and a quiet
            // connection or a slow reader is not dropped.
            .init(vec![
                "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = '', autocommit = 1, \
                        wait_timeout = 2147483, net_write_timeout = 3600",
            ]);
        let mut server = Server { rules, options: options.into(), is_mariadb: false };
        let mut conn = server.connect().await?;
        server.is_mariadb =
            conn.query_first("SELECT VERSION() LIKE '%MariaDB%'").await? == Some(true);
        Ok(Self { for_commits: server.connect().await?.into(), for_the_rest: conn.into(), server })
    }
}

#[async_trait]
impl Database for Mysql {
    async fn inspect(&self) -> Result<Inspection> {
        catalog::inspect(&self.server, &mut *self.for_the_rest.lock().await).await
    }

    async fn try_replicating(&self) -> Result<Option<Problem>> {
        let (server, conn) = (&self.server, &mut *self.for_the_rest.lock().await);
        // An inspection reports a binlog that is off, or whose status is denied.
        let Ok(Some(_)) = server.binlog_status(conn).await else { return Ok(None) };
        let (file, offset) = server.end(conn).await?;
        let end = Position { file, offset, ..Position::default() };
        let Err(error) = Reader::open(server.clone(), end).await else { return Ok(None) };
        match server_code(&error) {
            None => Err(error),
            Some(_) if is_denied(&error) => {
                Ok(Some(catalog::no_replication(&catalog::account(conn).await?)))
            }
            Some(_) => {
                let cause = error.root_cause();
                Ok(Some(Problem::error(format!("a replication connection fails: {cause}"))))
            }
        }
    }

    async fn open(&self, from: Option<Position>, _: watch::Receiver<u64>) -> Result<Log> {
        let (server, conn) = (&self.server, &mut *self.for_the_rest.lock().await);
        let query =
            if server.is_mariadb { "SELECT CONCAT(@@server_id)" } else { "SELECT @@server_uuid" };
        let origin: String = conn.query_first(query).await?.unwrap_or_default();
        let resumed = match from {
            None => Err("this is its first start".into()),
            Some(from) if from.origin != origin => Err("the server is another".into()),
            Some(from) => match Reader::open(server.clone(), from.clone()).await {
                Ok(reader) if reader.position.file_created == from.file_created => Ok(reader),
                Ok(_) => Err("the binlog was reset".into()),
                Err(error) if server_code(&error) == Some(ER_SOURCE_FATAL_ERROR_READING_BINLOG) => {
                    Err(format!("the binlog {} was purged or is damaged", from.file))
                }
                Err(error) => return Err(error),
            },
        };
        let (reader, gap) = match resumed {
            Ok(reader) => (reader, None),
            Err(cause) => (
                Reader::open(server.clone(), server.visible_end(conn, origin).await?).await?,
                Some(cause),
            ),
        };
        let start = reader.position.clone();
        let events =
            stream::try_unfold(reader, async |mut reader| Ok(Some((reader.next().await?, reader))));
        Ok(Log { start, gap, events: events.boxed() })
    }

    async fn end(&self) -> Result<LogOffset> {
        let (file, offset) = self.server.end(&mut *self.for_the_rest.lock().await).await?;
        Ok(place(&file, offset))
    }

    async fn are_visible(&self, commits: &[String]) -> Result<bool> {
        self.server.are_visible(&mut *self.for_commits.lock().await, commits).await
    }

    async fn count_rows(&self, rule: usize) -> Result<u64> {
        let query = format!("SELECT COUNT(*) FROM {}", table_name(&self.server.rules.all[rule]));
        Ok(self.server.connect().await?.query_first(query).await?.unwrap_or(0))
    }

    async fn list_rows(&self, rule: usize) -> Result<BoxStream<'static, Result<Vec<Image>>>> {
        let (mut conn, rule) = (self.server.connect().await?, &self.server.rules.all[rule]);
        let table = Table::read(&mut conn, &rule.schema, &rule.table).await?;
        let columns =
            rule.columns.iter().map(|name| table.column(name).context("a column is gone"));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let spellings: Vec<_> = columns.iter().map(|column| column.spelling()).collect();
        // A sum has no zeros in front, as a ZEROFILL column does.
        let select = |column: &&catalog::Column| {
            quoted(&column.name) + if column.is_number() { " + 0" } else { "" }
        };
        let query = format!(
            "SELECT {} FROM {}",
            Vec::from_iter(columns.iter().map(select)).join(", "),
            table_name(rule)
        );

        // The rows borrow their connection, so a task holds both. It ends with the receiver.
        let (sender, mut receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            let listed = async {
                let (mut rows, mut page) = (conn.query_iter(query).await?, Vec::new());
                while let Some(row) = rows.next().await? {
                    let cells = row.unwrap().into_iter().zip(&spellings);
                    page.push(Image::from_iter(cells.map(|(value, spelling)| match &value {
                        Value::Bytes(text) => spelling.apply(Some(text)),
                        _ => spelling.apply(None),
                    })));
                    if page.len() == LISTED_ROWS {
                        let full = std::mem::take(&mut page);
                        sender.send(Ok(full)).await.ok().context("no one reads")?;
                    }
                }
                if !page.is_empty() {
                    sender.send(Ok(page)).await.ok().context("no one reads")?;
                }
                anyhow::Ok(())
            };
            if let Err(error) = listed.await {
                let _ = sender.send(Err(error)).await;
            }
        });
        Ok(stream::poll_fn(move |context| receiver.poll_recv(context)).boxed())
    }
}

/// Set if the server itself gave the error.
fn server_code(error: &anyhow::Error) -> Option<u16> {
    match error.downcast_ref() {
        Some(mysql_async::Error::Server(error)) => Some(error.code),
        _ => None,
    }
}

fn is_denied(error: &anyhow::Error) -> bool {
    matches!(server_code(error), Some(ER_ACCESS_DENIED | ER_SPECIFIC_ACCESS_DENIED))
}
