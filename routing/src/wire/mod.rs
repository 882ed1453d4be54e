//! Calls in the contract's own types. The typed client is built on them, and a node forwards its
//! unary calls and Redis commands through them.
//!
//! A [`WireClient`] validates a request and finds its shards. One for a single shard goes straight
//! to the driver, and a transaction on several gets a coordinator. Scans, lists and bulk deletes
//! ask every shard that they concern, and join the answers. A write that only some shards are known
//! to have made must end as `OutcomeUnknown`, never as a refusal.

mod acquire;
pub(crate) mod gather;
mod locks;
mod namespaces;
mod scan;

use std::fmt;
use std::future::ready;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use ringkeep_proto::HexId;
use ringkeep_proto::limits::MAX_REQUEST_BYTES;
use ringkeep_proto::slot::shards_of_prefix;
use ringkeep_proto::v1::{self, Error, ErrorCode, Outcome, invalidate_request::Target};

use self::gather::Gather;
use crate::Balance;
use crate::dial::Dialer;
use crate::driver::maps::Sources;
use crate::driver::{Handle, Setup};
use crate::router::{Patience, Submission};

/// How long a call may take, retries included, unless the client says otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection to a cluster that takes and returns the messages of `ringkeep.v1`. Clones share its
/// tasks, which end when the last of them is dropped.
#[derive(Clone)]
pub struct WireClient {
    pub(crate) driver: Arc<Handle>,
    pub(crate) timeout: Duration,
    /// Only in a node, which forwards for its users.
    pub(crate) user_id: u64,
    /// Only in a node, for a Redis command.
    pub(crate) patience: Option<Patience>,
}

impl WireClient {
    /// Starts the driver task, on the present Tokio runtime. `label` tells people who holds this
    /// client's locks, and `balance` picks the replicas for local reads.
    pub fn spawn(
        map: v1::ClusterMap,
        cluster_time_us: u64,
        sources: Sources,
        label: String,
        balance: Balance,
    ) -> Self {
        Self::from_setup(&Setup { map, cluster_time_us, sources, label, balance }, 1)
    }

    /// A client of `map`'s cluster that connects when first used. Needs a Tokio runtime.
    pub fn from_map(map: v1::ClusterMap, dialer: Dialer) -> Self {
        Self::with_routers(map, dialer, 1)
    }

    /// The same for a node, with the shards divided among so many routers. A node keeps no leases.
    pub fn with_routers(map: v1::ClusterMap, dialer: Dialer, routers: usize) -> Self {
        let sources = Sources { dialer, seeds: Vec::new() };
        let (label, balance) = (String::new(), Balance::Random);
        Self::from_setup(&Setup { map, cluster_time_us: 0, sources, label, balance }, routers)
    }

    fn from_setup(setup: &Setup, routers: usize) -> Self {
        let driver = Arc::new(Handle::spawn(setup, routers));
        Self { driver, timeout: DEFAULT_TIMEOUT, user_id: 0, patience: None }
    }

    /// Drops this clone, and returns once the driver has revoked its leases and ended.
    pub async fn close(self) {
        let ended = self.driver.ended();
        drop(self);
        ended.await;
    }

    /// False once the driver's runtime has shut down.
    pub fn is_running(&self) -> bool {
        self.driver.is_running()
    }

    /// The error for a call that outlives the driver.
    pub fn stopped(changed_nothing: bool) -> Error {
        Handle::stopped(changed_nothing)
    }

    pub fn cluster_id(&self) -> u64 {
        self.driver.cluster_id
    }

    pub fn shard_count(&self) -> u32 {
        self.driver.shards
    }

    /// The members and the placement of shards, as this client last learned them.
    pub fn cluster_map(&self) -> v1::ClusterMap {
        self.driver.map()
    }

    /// A number, never 0, that neither this client nor its clones have had before.
    pub fn new_number(&self) -> u64 {
        self.driver.new_number()
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// A clone whose calls each end within `timeout`, retries included.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    pub async fn offer_map(&self, map: v1::ClusterMap) {
        self.driver.offer_map(map).await;
    }

    /// A clone whose forwarded calls are those of this user. Only a node is believed.
    pub fn on_behalf_of(&self, user_id: u64) -> Self {
        let mut client = self.clone();
        client.user_id = user_id;
        client
    }

    /// A clone whose forwarded calls and transactions stall only for so long.
    pub fn with_patience(&self, patience: Option<Patience>) -> Self {
        let mut client = self.clone();
        client.patience = patience;
        client
    }

    /// A clone for the next step of a caller that waits on purpose.
    pub fn with_renewed_patience(&self) -> Self {
        let now = self.driver.deadline(Duration::ZERO);
        self.with_patience(self.patience.as_ref().map(|patience| patience.renewed(now)))
    }

    pub(crate) fn submission(
        &self,
        operation: v1::Operation,
        shard: u32,
        deadline: Duration,
    ) -> Submission {
        let operation = v1::Operation { user_id: self.user_id, ..operation };
        Submission {
            patience: self.patience.clone(),
            ..Submission::new(operation, shard, deadline)
        }
    }

    /// Validates and runs a single-key operation or a transaction.
    pub async fn forward(&self, operation: v1::Operation) -> Outcome {
        self.start(operation).await
    }

    /// The same, but it may start before it is awaited.
    pub fn start(&self, operation: v1::Operation) -> impl Future<Output = Outcome> {
        match self.route(&operation) {
            Ok(Some(shard)) => {
                self.driver.call(self.submission(operation, shard, self.deadline())).left_future()
            }
            Ok(None) => self.coordinate(operation).boxed().right_future(),
            Err(error) => ready(error.into()).boxed().right_future(),
        }
    }

    /// Validates an operation, and finds its shard; or `None` if it needs a coordinator.
    pub(crate) fn route(&self, operation: &v1::Operation) -> Result<Option<u32>, Error> {
        let may_span = operation.fence().is_some() || operation.part().is_some();
        match self.shard_of(operation) {
            Err(error) if error.code() == ErrorCode::CrossShard && may_span => Ok(None),
            // It then needs no log entry.
            Ok(_) if operation.part().is_some_and(v1::TxnRequest::only_reads) => Ok(None),
            shard => shard.map(Some),
        }
    }

    /// Runs an operation that is known to be valid.
    pub async fn call_shard<T: TryFrom<Outcome, Error = Error>>(
        &self,
        shard: u32,
        operation: v1::Operation,
    ) -> Result<T, Error> {
        self.driver.call(self.submission(operation, shard, self.deadline())).await.try_into()
    }

    /// Runs a batch, and keeps its response within the limit. A read that does not fit gets
    /// `LimitExceeded`. A write whose response does not fit gets `OutcomeUnknown`.
    pub async fn forward_batch(
        &self,
        request: v1::BatchRequest,
    ) -> Result<v1::BatchResponse, Error> {
        request.validate()?;
        let mut gather = Gather::new(&self.driver, self.deadline(), request.calls.len())
            .within_bytes(MAX_REQUEST_BYTES);
        for call in request.calls {
            let operation =
                v1::Operation { user_id: self.user_id, ..call.operation.unwrap_or_default() };
            let write_id = call.write_id.filter(|_| operation.read_consistency().is_none());
            let checked = write_id.iter().try_for_each(v1::WriteId::validate);
            let checked = checked.and_then(|()| match &operation.kind {
                Some(v1::operation::Kind::Txn(_)) | None => Ok(()),
                _ if operation.key().is_some() => Ok(()),
                _ => Err(Error::invalid(
                    "a batch holds only operations on one key, and txn; the others have calls of \
                     their own",
                )),
            });
            let shard = checked.and_then(|()| match write_id {
                Some(_) => self.shard_of(&operation).map(Some),
                None => self.route(&operation),
            });
            match shard {
                Ok(Some(shard)) => gather.start(operation, shard, write_id).await,
                Ok(None) => gather.coordinate(self, operation).await,
                Err(error) => gather.refuse(error),
            }
        }
        Ok(v1::BatchResponse { outcomes: gather.finish().await })
    }

    /// Validates all operations, and only then runs them, under one deadline and with writes in
    /// order.
    pub async fn forward_all(&self, operations: Vec<v1::Operation>) -> Result<Vec<Outcome>, Error> {
        let mut shards = Vec::with_capacity(operations.len());
        for (index, operation) in operations.iter().enumerate() {
            shards.push(self.route(operation).map_err(|mut error| {
                error.message = format!("the operation at index {index}: {error}");
                error
            })?);
        }
        let mut gather = Gather::new(&self.driver, self.deadline(), operations.len());
        for (operation, shard) in operations.into_iter().zip(shards) {
            match shard {
                Some(shard) => gather.start(operation, shard, None).await,
                None => gather.coordinate(self, operation).await,
            }
        }
        Ok(gather.finish().await)
    }

    /// Deletes a prefix on every shard that can hold it. Partly done is `OutcomeUnknown`.
    pub async fn forward_delete_prefix(
        &self,
        request: v1::DeletePrefixRequest,
    ) -> Result<(), Error> {
        let shards = shards_of_prefix(&request.prefix, self.driver.shards);
        self.write_to_shards(shards, request.into(), "shards' deletes").await
    }

    /// Invalidates on every shard that can hold the target. Partly done is `OutcomeUnknown`.
    pub async fn forward_invalidate(
        &self,
        request: v1::InvalidateRequest,
    ) -> Result<v1::InvalidateResponse, Error> {
        let shards = match &request.target {
            Some(Target::Key(_)) => return self.forward(request.into()).await.try_into(),
            Some(Target::Prefix(prefix)) => shards_of_prefix(prefix, self.driver.shards),
            _ => 0..self.driver.shards,
        };
        self.write_to_shards(shards, request.into(), "shards' invalidations").await?;
        Ok(v1::InvalidateResponse {})
    }

    pub(crate) async fn write_to_shards(
        &self,
        shards: Range<u32>,
        write: v1::Operation,
        what: &str,
    ) -> Result<(), Error> {
        write.validate()?;
        let mut gather = Gather::new(&self.driver, self.deadline(), shards.len())
            .with_patience(self.patience.clone());
        for shard in shards {
            gather.start(write.clone(), shard, None).await;
        }
        partly_done(&gather.finish().await, what)
    }

    /// The deadline, on the driver's clock, of a call that starts now.
    pub(crate) fn deadline(&self) -> Duration {
        self.driver.deadline(self.timeout)
    }

    /// Validates an operation, and finds its shard.
    pub fn shard_of(&self, operation: &v1::Operation) -> Result<u32, Error> {
        operation.validate()?;
        operation.shard(self.driver.shards)?.ok_or_else(|| {
            Error::invalid("scan_shard and delete_prefix cannot go here; use Scan or DeletePrefix")
        })
    }
}

impl fmt::Debug for WireClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WireClient")
            .field("cluster", &format_args!("{}", HexId(self.cluster_id())))
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

/// Sums up writes that the caller sees as one. That is a refusal only if every one was refused.
pub fn partly_done(outcomes: &[Outcome], what: &str) -> Result<(), Error> {
    let errors: Vec<_> = outcomes.iter().filter_map(Outcome::error).collect();
    let Some(&first) = errors.first() else { return Ok(()) };
    let done = outcomes.len() - errors.len();
    let ambiguous = errors.iter().copied().find(|error| error.code().is_ambiguous());
    if done == 0 && ambiguous.is_none() {
        return Err(first.clone());
    }
    let (all, cause) = (outcomes.len(), ambiguous.unwrap_or(first));
    let message = format!("only {done} of {all} {what} are known to have taken effect: {cause}");
    Err(Error::new(ErrorCode::OutcomeUnknown, message))
}
