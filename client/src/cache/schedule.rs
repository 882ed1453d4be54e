//! Filling a key on a schedule, from one instance at a time.

use std::convert::Infallible;
use std::fmt::Display;
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1;
use ringkeep_routing::{MAX_TIMEOUT, WireClient};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::codec::Encoder;
use super::{Cache, LoadError, shown};
use crate::{Error, ErrorCode, IntoBytes};

/// A value outlives this many periods, so that one slow or failed load causes no miss.
const PERIODS_PER_TTL: u32 = 3;
/// Before standing for election again. A refusal, as of a user without the right, comes at once.
const STAND_BY_PAUSE: Duration = Duration::from_secs(1);

impl<C: Send + Sync + 'static> Cache<C> {
    /// Loads the key now, and again every `period`, for as long as this future runs. Of all the
    /// instances that run it, one is elected to load, by the lock `fill:KEY`. If that one dies,
    /// another takes over within about 10 s. A loader's error is logged.
    ///
    /// It goes on through outages, and ends only if its arguments are not valid.
    pub async fn keep_filled<T, E, F>(
        &self,
        key: impl IntoBytes,
        period: Duration,
        mut loader: impl FnMut() -> F,
    ) -> Error
    where
        C: Encoder<T>,
        E: Display,
        F: IntoFuture<Output = Result<Option<T>, E>>,
    {
        let (key, client) = (key.into_bytes(), &self.shared.client);
        if period.is_zero() || period > MAX_TIMEOUT {
            return v1::Error::invalid(
                "a schedule's period must be more than 0, and at most a year",
            )
            .into();
        }
        let cache = self.with_ttl(self.options.ttl.max(period * PERIODS_PER_TTL));
        let lock = [b"fill:", &key[..]].concat();
        while client.wire.is_running() {
            match client.lock(&lock).run(|_| cache.fill_every(&key, period, &mut loader)).await {
                Ok(Err(error)) => return error,
                Err(error) if is_lasting(&error) => return error,
                Err(error) => {
                    tracing::warn!(key = %shown(&key), "a schedule has no lock: {error}");
                    sleep(STAND_BY_PAUSE).await;
                }
            }
        }
        WireClient::stopped(true).into()
    }

    async fn fill_every<T, E: Display, F>(
        &self,
        key: &Bytes,
        period: Duration,
        loader: &mut impl FnMut() -> F,
    ) -> Result<Infallible, Error>
    where
        C: Encoder<T>,
        F: IntoFuture<Output = Result<Option<T>, E>>,
    {
        let mut ticks = interval(period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            match self.refresh(key, &mut *loader).await {
                Ok(_) => {}
                Err(LoadError::Cache(error)) if is_lasting(&error) => return Err(error),
                Err(error) => {
                    tracing::warn!(key = %shown(key), error = ?error.to_string(), "a scheduled fill failed")
                }
            }
        }
    }

    /// Loads the key again now, while readers go on getting the old value. Returns false, without
    /// loading, if another caller is loading it or changing its row.
    pub async fn refresh<T, E, F>(
        &self,
        key: impl IntoBytes,
        loader: impl FnOnce() -> F,
    ) -> Result<bool, LoadError<E>>
    where
        C: Encoder<T>,
        F: IntoFuture<Output = Result<Option<T>, E>>,
    {
        let cache_read = self.new_read(key.into_bytes(), true);
        let version = self.entry(cache_read.key.clone()).await?.map_or(0, |entry| entry.version);
        match self.take_to_refresh(&cache_read.key, version).await.map_err(Error::from)? {
            Some(ticket) => self
                .load_and_fill(ticket, cache_read.deadline, loader, C::encode)
                .await
                .map(|_| true),
            None => Ok(false),
        }
    }
}

fn is_lasting(error: &Error) -> bool {
    matches!(
        error.code(),
        ErrorCode::InvalidArgument | ErrorCode::LimitExceeded | ErrorCode::SizeMismatch
    )
}
