//! `Locks.Acquire`, which a node carries out for a caller that renews no leases of its own.

use std::time::Duration;

use ringkeep_proto::v1::{self, AcquireResponse, Error, ErrorCode, acquire_request::Lease};
use tokio::sync::oneshot;
use tokio::time::{self, Instant};

use crate::WireClient;
use crate::driver::Handle;
use crate::keeper::RENEWALS_PER_TTL;
use crate::panics::contain_async;

/// How often a release is tried for a caller that has gone.
const RELEASE_ATTEMPTS: usize = 6;

impl WireClient {
    /// Dropping the future gives the claim up.
    pub async fn forward_acquire(
        &self,
        request: v1::AcquireRequest,
    ) -> Result<AcquireResponse, Error> {
        self.forward_acquire_until(request, std::future::pending()).await
    }

    /// The same, but a wait also ends when `cut_short` completes. That is first polled once the
    /// claim is queued.
    pub async fn forward_acquire_until(
        &self,
        request: v1::AcquireRequest,
        cut_short: impl Future<Output = ()> + Send + 'static,
    ) -> Result<AcquireResponse, Error> {
        let v1::AcquireRequest { namespace, name, lease, wait_ms, terms, label, claim_id } =
            request;
        let (began, terms) = (Instant::now(), terms.unwrap_or_default());
        let shard = self.check_claim(&namespace, &name, &terms)?;
        let (lease_id, own) = match lease {
            None => return Err(Error::invalid("give ttl_ms, such as 10000, or a lease_id")),
            Some(Lease::LeaseId(id)) => (id, None),
            Some(Lease::TtlMs(ttl_ms)) => {
                let grant = v1::GrantLeaseRequest::for_lock(name.clone(), ttl_ms, label);
                let granted: v1::GrantLeaseResponse =
                    self.forward(grant.into()).await.try_into()?;
                (granted.lease_id, Some((Duration::from_millis(ttl_ms), granted.valid_ms)))
            }
        };
        let claim_id = if own.is_some() { claim_id.max(1) } else { claim_id };
        let (terms, wait) = (Some(terms), wait_ms > 0);
        let request = v1::ClaimRequest { namespace, name, lease_id, claim_id, terms, wait };
        self.shard_of(&request.clone().into())?;
        let wait = Duration::from_millis(wait_ms);
        let claim = Claim { client: self.clone(), shard, lease_id, claim_id, own, began };

        // On a task of its own, which cleans up after a caller that has gone.
        let (mut answer, answered) = oneshot::channel();
        tokio::spawn(async move {
            let placed = claim.client.call_shard(shard, request.into()).await;
            let result = tokio::select! {
                biased;
                result = contain_async(claim.finish(placed, wait, cut_short)) => {
                    result.unwrap_or_else(|bug| Err(bug.unknown()))
                }
                () = answer.closed() => Ok(AcquireResponse::default()),
            };
            if result.as_ref().is_err_and(|error| !error.code().is_final()) {
                // The shard is out of reach, so its caller would wait long for the cleaning up.
                drop(answer.send(result));
                claim.without_caller().give_up().await;
            } else if !result.as_ref().is_ok_and(|response| response.acquired) {
                claim.give_up().await;
                drop(answer.send(result));
            } else if answer.send(result).is_err() {
                claim.give_up().await;
            }
        });
        answered.await.unwrap_or_else(|_| Err(Handle::stopped(false)))
    }
}

struct Claim {
    client: WireClient,
    shard: u32,
    lease_id: u64,
    claim_id: u64,
    /// The TTL and first validity of a lease that was granted for this claim.
    own: Option<(Duration, u64)>,
    began: Instant,
}

impl Claim {
    async fn finish(
        &self,
        placed: Result<v1::ClaimResponse, Error>,
        wait: Duration,
        cut_short: impl Future<Output = ()>,
    ) -> Result<AcquireResponse, Error> {
        let v1::ClaimResponse { mut token, queued_revision } = placed?;
        let mut valid_ms = self.own.map_or(0, |(_, valid_ms)| valid_ms);
        if token == 0 && queued_revision != 0 {
            token = tokio::select! {
                token = self.await_grant(queued_revision) => token?,
                error = self.keep_renewing() => return Err(error),
                () = time::sleep(wait.saturating_sub(self.began.elapsed())) => 0,
                () = cut_short => 0,
            };
            if token != 0 && self.own.is_some() {
                // The caller counts from its request, on a clock that may be 0.5% slower than ours.
                let waited_ms = self.began.elapsed().as_millis() as u64;
                let renewed = self.renew(self.client.with_renewed_patience()).await?;
                valid_ms = renewed.valid_ms + waited_ms - waited_ms.div_ceil(200);
            }
        }
        let Self { lease_id, claim_id, .. } = *self;
        Ok(match token {
            0 => AcquireResponse::default(),
            _ => AcquireResponse { acquired: true, token, lease_id, claim_id, valid_ms },
        })
    }

    async fn await_grant(&self, mut after_revision: u64) -> Result<u64, Error> {
        loop {
            let request = v1::AwaitGrantsRequest { lease_id: self.lease_id, after_revision };
            let v1::AwaitGrantsResponse { grants } =
                self.client.with_renewed_patience().call_shard(self.shard, request.into()).await?;
            if let Some(own) = grants.iter().find(|grant| grant.claim_id == self.claim_id) {
                return Ok(own.token);
            }
            after_revision = grants.last().map_or(after_revision, |last| last.revision);
        }
    }

    async fn keep_renewing(&self) -> Error {
        let Some((ttl, _)) = self.own else { return std::future::pending().await };
        let mut turns =
            time::interval_at(self.began + ttl / RENEWALS_PER_TTL, ttl / RENEWALS_PER_TTL);
        turns.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        loop {
            turns.tick().await;
            let renewed = self.renew(self.client.with_patience(None)).await;
            if let Some(ended) = renewed.err().filter(|error| error.code().is_final()) {
                return ended;
            }
        }
    }

    async fn renew(&self, client: WireClient) -> Result<v1::RenewLeaseResponse, Error> {
        let request = v1::RenewLeaseRequest { lease_id: self.lease_id };
        client.call_shard(self.shard, request.into()).await
    }

    /// For work that goes on after the caller has its answer.
    fn without_caller(self) -> Self {
        Self { client: self.client.with_patience(None), ..self }
    }

    /// Returns after one attempt, so that the caller is not kept waiting for the others.
    async fn give_up(self) {
        if !self.try_give_up().await {
            let claim = self.without_caller();
            tokio::spawn(async move {
                for _ in 1..RELEASE_ATTEMPTS {
                    if claim.try_give_up().await {
                        break;
                    }
                }
            });
        }
    }

    async fn try_give_up(&self) -> bool {
        let Self { lease_id, claim_id, .. } = *self;
        let operation = match self.own {
            Some(_) => v1::RevokeLeaseRequest { lease_id }.into(),
            None => v1::ReleaseRequest { lease_id, claim_id }.into(),
        };
        let outcome = self.client.forward(operation).await;
        outcome.error().map(Error::code).is_none_or(ErrorCode::is_final)
    }
}
