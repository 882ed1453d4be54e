//! Reads a binlog, and keeps track of its commits and positions.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use mysql_async::binlog::EventFlags;
use mysql_async::binlog::events::{self as logged, EventData};
use mysql_async::prelude::Queryable;
use mysql_async::{BinlogStream, BinlogStreamRequest, Conn};

use super::Server;
use super::catalog::{Cascade, Table};
use super::rows;
use super::statement::{Effect, concerns, effect};
use crate::database::{CRASHED, Event, Position, Unreadable, promptly};
use crate::value::uuid;

const MYSQL_HEARTBEAT_V2: u8 = 41;
/// MariaDB's own events. Those after these are compressed.
const MARIADB_ANNOTATE_ROWS: u8 = 160;
const MARIADB_CHECKPOINT: u8 = 161;
const MARIADB_GTID: u8 = 162;
const MARIADB_GTID_LIST: u8 = 163;
const MARIADB_START_ENCRYPTION: u8 = 164;
/// With 4, MariaDB sends its own events as they are. The heartbeat is in nanoseconds.
const GREETING: &str = "SET @mariadb_slave_capability = 4, @master_heartbeat_period = 1000000000, \
                        @source_heartbeat_period = 1000000000";
/// Past this many, the commit of one is taken to concern every rule.
const MAX_PREPARED: usize = 10_000;

pub struct Reader {
    server: Server,
    stream: BinlogStream,
    /// For the catalog, and for text in other character sets.
    conn: Conn,
    /// Past the last event, which may be within a transaction.
    pub position: Position,
    /// For each rule.
    tables: Vec<(Table, Vec<Cascade>)>,
    commit: Option<String>,
    /// The last event was the one that a server logs as it shuts down.
    has_stopped: bool,
    /// The rules that the present transaction concerns, and those of each prepared one.
    touched: BTreeSet<usize>,
    prepared: HashMap<String, BTreeSet<usize>>,
}

impl Reader {
    /// Returns once the server has shown that it can send the log from there.
    pub async fn open(server: Server, position: Position) -> Result<Self> {
        let mut conn = server.connect().await?;
        conn.query_drop(GREETING).await?;
        // The server drops a replica when another comes with its id.
        let request = BinlogStreamRequest::new(fastrand::u32(1 << 31..));
        let request = request.with_filename(position.file.as_bytes()).with_pos(position.offset);
        let (stream, conn) = (conn.get_binlog_stream(request).await?, server.connect().await?);
        let (tables, touched, prepared) = Default::default();
        let mut reader = Self {
            server,
            stream,
            conn,
            position,
            tables,
            commit: None,
            has_stopped: false,
            touched,
            prepared,
        };
        reader.position.file_created = loop {
            let event = reader.receive().await.context(Unreadable)?;
            if let Some(EventData::FormatDescriptionEvent(_)) =
                event.read_data().context(Unreadable)?
            {
                break event.header().timestamp();
            }
        };
        reader.read_catalog().await?;
        Ok(reader)
    }

    async fn receive(&mut self) -> Result<logged::Event> {
        promptly(async {
            Ok(self.stream.next().await.context("the server has closed the binlog")??)
        })
        .await
    }

    /// It may be newer than the log. Then the statement that changed it is still to come, with its gap.
    async fn read_catalog(&mut self) -> Result<()> {
        self.tables.clear();
        for rule in &self.server.rules.all {
            let table = promptly(Table::read(&mut self.conn, &rule.schema, &rule.table)).await?;
            self.tables.push((table, promptly(Cascade::all_into(&mut self.conn, rule)).await?));
        }
        Ok(())
    }

    pub async fn next(&mut self) -> Result<Vec<Event>> {
        let event = self.receive().await?;
        let (header, mut events) = (event.header(), Vec::new());
        let (kind, end) = (header.event_type_raw(), u64::from(header.log_pos()));
        let data = event.read_data();
        if kind == MYSQL_HEARTBEAT_V2 || matches!(data, Ok(Some(EventData::HeartbeatEvent))) {
            // The server has no more, and its log holds only whole transactions.
            return Ok(vec![Event::Reached(self.position.clone())]);
        }
        // Events that the server makes up, or unpacks, have no place of their own.
        self.position.offset = self.position.offset.max(end);
        let is_stop = matches!(data, Ok(Some(EventData::StopEvent)));
        let had_stopped = std::mem::replace(&mut self.has_stopped, is_stop);
        let is_boundary = match (data, kind) {
            (Ok(Some(EventData::RotateEvent(rotate))), _) => {
                // A file that was closed in order ends with a stop, or with a rotation of its own.
                let is_made_up = header.flags().contains(EventFlags::LOG_EVENT_ARTIFICIAL_F);
                if is_made_up && !had_stopped && rotate.name() != self.position.file {
                    events = self.gaps(|_| true, CRASHED);
                }
                (self.position.file, self.position.offset) =
                    (rotate.name().into(), rotate.position());
                false
            }
            (Ok(Some(EventData::FormatDescriptionEvent(_))), _) => {
                self.position.file_created = header.timestamp();
                true
            }
            (Ok(Some(EventData::GtidEvent(gtid))), _) => {
                let tag = gtid.tag().map(|tag| format!(":{tag}")).unwrap_or_default();
                events.push(self.begin(format!("{}{tag}:{}", uuid(&gtid.sid()), gtid.gno())));
                false
            }
            (_, MARIADB_GTID) => {
                events.push(self.begin(format!("{}:{end}", self.position.file)));
                false
            }
            (Ok(Some(EventData::RowsEvent(changed))), _) => {
                let map = self
                    .stream
                    .get_tme(changed.table_id())
                    .context("rows come before their table")?;
                let (rules, tables) = (&self.server.rules.all, &self.tables);
                events =
                    promptly(rows::decode(&mut self.conn, rules, tables, map, &changed)).await?;
                false
            }
            (Ok(Some(EventData::QueryEvent(query))), _) => {
                self.run_into(&query.query(), &mut events).await?
            }
            (
                Ok(Some(
                    EventData::XidEvent(_)
                    | EventData::XaPrepareLogEvent(_)
                    | EventData::PreviousGtidsEvent(_),
                )),
                _,
            )
            | (_, MARIADB_CHECKPOINT | MARIADB_GTID_LIST) => true,
            (_, MARIADB_ANNOTATE_ROWS | MARIADB_START_ENCRYPTION) => false,
            (
                Ok(Some(EventData::IncidentEvent(_) | EventData::ExecuteLoadQueryEvent(_)) | None)
                | Err(_),
                _,
            ) => {
                events = self.gaps(
                    |_| true,
                    &format!("the binlog has an event of type {kind}, which shows no rows"),
                );
                false
            }
            (Ok(Some(_)), _) => false,
        };
        self.touched.extend(events.iter().filter_map(|event| match event {
            Event::Row { rule, .. } | Event::Gap { rule, .. } => Some(*rule),
            _ => None,
        }));
        events.extend(is_boundary.then(|| Event::Reached(self.position.clone())));
        Ok(events)
    }

    fn begin(&mut self, commit: String) -> Event {
        self.touched.clear();
        Event::Commit(self.commit.insert(commit).clone())
    }

    fn gaps(&self, concerns: impl Fn(usize) -> bool, cause: &str) -> Vec<Event> {
        let rules = (0..self.tables.len()).filter(|&rule| concerns(rule));
        rules.map(|rule| Event::Gap { rule, cause: cause.into() }).collect()
    }

    /// Returns whether the log can be resumed after the statement.
    async fn run_into(&mut self, statement: &str, events: &mut Vec<Event>) -> Result<bool> {
        match effect(statement) {
            Effect::Within => return Ok(false),
            Effect::Nothing => {}
            Effect::XaEnd(xid) => {
                if self.prepared.len() >= MAX_PREPARED {
                    self.prepared.clear();
                }
                self.prepared.insert(xid, std::mem::take(&mut self.touched));
                return Ok(false);
            }
            Effect::XaCommit(xid) => {
                let touched = self.prepared.remove(&xid);
                let concerns =
                    |rule| touched.as_ref().is_none_or(|touched| touched.contains(&rule));
                *events =
                    self.gaps(concerns, "an XA transaction committed after its rows were logged");
            }
            Effect::Anything => {
                *events = self
                    .gaps(|_| true, "a change was logged as a statement; set binlog_format = ROW");
                return Ok(false);
            }
            Effect::Schema => {
                let rules = &self.server.rules.all;
                let concerns = |index: usize| {
                    concerns(statement, &rules[index].schema, &rules[index].table)
                        || self.tables[index]
                            .1
                            .iter()
                            .any(|parent| concerns(statement, &parent.schema, &parent.table))
                };
                *events = self
                    .gaps(concerns, "its table was truncated, or a statement changed the schema");
                if !events.is_empty() {
                    while !promptly(self.server.are_visible(&mut self.conn, self.commit.as_slice()))
                        .await?
                    {
                        tokio::time::sleep(Duration::from_millis(1)).await;
                    }
                    self.read_catalog().await?;
                }
            }
        }
        Ok(true)
    }
}
