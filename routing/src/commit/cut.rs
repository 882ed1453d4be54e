//! Makes a backup's cut: one instant at which every shard is paused and none has a write prepared.

use std::ops::Range;
use std::time::Duration;

use ringkeep_proto::v1::{self, CutRequest, CutStep, Error, ErrorCode};

use super::{Shards, all_of};

/// Only a try that fails pauses writes for this long. Each later one gets half as much again.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(10);

/// Returns the cut's id.
pub async fn cut(shards: &impl Shards, timeout: Duration) -> Result<u64, Error> {
    let (deadline, all, mut pause) = (shards.now() + timeout, 0..shards.count(), FIRST_PAUSE);
    loop {
        // No shard is paused while another has no leader.
        let probes = all.clone().map(|shard| (shard, v1::ListOverdueRequest {}.into())).collect();
        all_of::<v1::ListOverdueResponse>(shards.call_all(probes, deadline).await)?;

        let (cut, until) = (shards.random().max(1), shards.now() + pause);
        let step = |step: CutStep| CutRequest {
            cut,
            step: step.into(),
            pause_ms: pause.as_millis() as u32,
        };
        let mut result = send(shards, all.clone(), step(CutStep::Pause), until).await;
        if result.is_ok() {
            result = send(shards, all.clone(), step(CutStep::Resume), until + pause).await;
        }
        let Err(error) = result else { return Ok(cut) };
        let _ = tend_cut(shards, cut, CutStep::End, all.clone(), pause).await;
        if shards.now() + 2 * pause >= deadline {
            let message = format!("the shards could not all be paused at once: {error}");
            return Err(Error::new(ErrorCode::Unavailable, message));
        }
        shards.sleep(2 * pause).await;
        pause = MAX_PAUSE.min(pause * 3 / 2);
    }
}

/// Keeps a cut alive on some shards, or ends it there.
pub async fn tend_cut(
    shards: &impl Shards,
    cut: u64,
    step: CutStep,
    on: Range<u32>,
    timeout: Duration,
) -> Result<(), Error> {
    send(shards, on, CutRequest { cut, step: step.into(), pause_ms: 0 }, shards.now() + timeout)
        .await
}

async fn send(
    shards: &impl Shards,
    to: Range<u32>,
    request: CutRequest,
    deadline: Duration,
) -> Result<(), Error> {
    let calls = to.map(|shard| (shard, request.into())).collect();
    all_of::<v1::CutResponse>(shards.call_all(calls, deadline).await).map(drop)
}
