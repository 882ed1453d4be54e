//! What the follower needs of a database.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::Problem;
use crate::rules::Rules;
use crate::server::Product;
use crate::value::Cell;

/// For a connection, and for a question that the database answers at once when it is well.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// A place in a log, between two transactions. A stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// Which log it is.
    pub origin: String,
    /// A binlog's name, and when it was created: names come again after a reset.
    pub file: String,
    pub file_created: u32,
    pub offset: u64,
    /// Differs after each crash of a PostgreSQL server. A binlog shows crashes itself.
    #[serde(default)]
    pub crash_mark: Option<String>,
}

/// A commit can be visible before it is on disk, by a setting that any session may have. A crash
/// then undoes it, and no log tells of that.
pub const CRASHED: &str = "the server has crashed, which can undo commits that were already read";

/// Marks an error that came from reading the log, and not from connecting.
#[derive(Debug)]
pub struct Unreadable;

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("cannot read the log")
    }
}

/// Orders the places of one log: the number of the file, and the offset.
pub type LogOffset = (u64, u64);

pub fn place(file: &str, offset: u64) -> LogOffset {
    (file.rsplit('.').next().and_then(|number| number.parse().ok()).unwrap_or(0), offset)
}

/// A cell for each of a rule's columns.
pub type Image = Vec<Cell>;

/// Rules go by their index.
#[derive(Debug, PartialEq)]
pub enum Event {
    /// The changes that follow are of this commit, in the database's own terms.
    Commit(String),
    Row {
        rule: usize,
        old: Option<Image>,
        new: Option<Image>,
    },
    /// Any of the rule's rows may have changed, for this reason.
    Gap {
        rule: usize,
        cause: String,
    },
    Reached(Position),
}

#[derive(Default)]
pub struct Inspection {
    pub problems: Vec<Problem>,
    /// For each rule, text that differs after any change that the log does not tell of.
    pub shapes: Vec<String>,
}

pub struct Log {
    pub start: Position,
    /// Why changes since the position that was asked for may be missing from it.
    pub gap: Option<String>,
    pub events: BoxStream<'static, Result<Vec<Event>>>,
}

#[async_trait]
pub trait Database: Send + Sync {
    async fn inspect(&self) -> Result<Inspection>;

    /// Connects as a reader of the log, which alone shows that one can. It changes nothing, and does
    /// not disturb a follower that runs.
    async fn try_replicating(&self) -> Result<Option<Problem>>;

    /// Every commit before the log's start is visible when this returns. The database may drop what
    /// lies before the offset in `stored`.
    async fn open(&self, from: Option<Position>, stored: watch::Receiver<u64>) -> Result<Log>;

    /// Where the log ends now. It fails if the log is known to be no longer read.
    async fn end(&self) -> Result<LogOffset>;

    /// A log has a commit a little before other sessions see it. One that loaded its row in between
    /// would cache the old value after the invalidation.
    async fn are_visible(&self, commits: &[String]) -> Result<bool>;

    async fn count_rows(&self, rule: usize) -> Result<u64>;

    /// The rows of a snapshot that is taken after this call.
    async fn list_rows(&self, rule: usize) -> Result<BoxStream<'static, Result<Vec<Image>>>>;
}

pub async fn connect(rules: &Arc<Rules>) -> Result<Arc<dyn Database>> {
    let connecting = async {
        Ok(match rules.server.product {
            Product::Postgres => Arc::new(crate::postgres::Postgres::connect(rules.clone()).await?)
                as Arc<dyn Database>,
            Product::Mysql => Arc::new(crate::mysql::Mysql::connect(rules.clone()).await?),
        })
    };
    promptly(connecting).await.with_context(|| rules.server.unreachable())
}

pub async fn promptly<T>(question: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(ANSWER_TIMEOUT, question)
        .await
        .ok()
        .context("the database does not answer")?
}
