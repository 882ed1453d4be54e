//! Reading many keys through the cache, with one call of the loader.
//!
//! A caller never waits for others' loads while it has tickets, so two cannot wait for each other.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use futures_util::future::join_all;
use ringkeep_routing::cache_read::ReadStage;
use tokio::time::timeout_at;

use super::codec::Codec;
use super::read::{CacheRead, Turn};
use super::tickets::Ticket;
use super::{Cache, LoadError};
use crate::{ErrorCode, IntoBytes};

/// The ids that are this caller's to load.
struct Misses<I> {
    ids: Vec<(I, CacheRead, Option<Ticket>)>,
    is_outage: bool,
}

impl<C: Send + Sync + 'static> Cache<C> {
    /// As [`get_or_load`](Self::get_or_load) for each id, whose key is `key_of` it. The loader gets
    /// all the ids that are missing, and returns the rows that it finds. So does this.
    ///
    /// The loader is called again only for ids that another caller was loading, and failed to store.
    /// Keys that are held or unreachable are loaded by each caller for itself.
    pub async fn get_or_load_many<I, K, T, E, F, R>(
        &self,
        ids: impl IntoIterator<Item = I>,
        key_of: impl Fn(&I) -> K,
        mut loader: impl FnMut(Vec<I>) -> F,
    ) -> Result<HashMap<I, T>, LoadError<E>>
    where
        I: Clone + Eq + Hash,
        K: IntoBytes,
        C: Codec<T>,
        F: IntoFuture<Output = Result<R, E>>,
        R: IntoIterator<Item = (I, T)>,
    {
        let mut seen = HashSet::new();
        let distinct = ids.into_iter().filter(|id| seen.insert(id.clone()));
        let mut open: Vec<_> =
            distinct.map(|id| (self.new_read(key_of(&id).into_bytes(), true), id)).collect();
        let (mut found, mut is_waiting) = (HashMap::new(), false);
        let mut misses = Misses { ids: Vec::new(), is_outage: false };
        while !open.is_empty() {
            let pauses: fn(ReadStage) -> bool = match is_waiting {
                true => |stage| matches!(stage, ReadStage::Take { .. }),
                false => |stage| matches!(stage, ReadStage::Wait { .. }),
            };
            let turns =
                join_all(open.iter_mut().map(|(cache_read, _)| self.advance(cache_read, pauses)))
                    .await;
            let mut due = Vec::new();
            for ((cache_read, id), turn) in std::mem::take(&mut open).into_iter().zip(turns) {
                match turn {
                    Ok(None) => open.push((cache_read, id)),
                    Ok(Some(Turn::Found(value))) => {
                        found.extend(value.map(|value| (id.clone(), value)));
                        due.extend(
                            cache_read.refresh_version.map(|version| (id, cache_read, version)),
                        );
                    }
                    Ok(Some(Turn::Load(ticket))) => misses.ids.push((id, cache_read, Some(ticket))),
                    Ok(Some(Turn::LoadUnstored { is_outage })) => {
                        misses.is_outage |= is_outage;
                        misses.ids.push((id, cache_read, None));
                    }
                    Err(error) if error.code() != ErrorCode::TimedOut => return Err(error.into()),
                    Err(error) => {
                        drop(found.insert(id, self.stale_value(&cache_read).ok_or(error)?))
                    }
                }
            }
            let takes = due
                .iter()
                .map(|(_, cache_read, version)| self.take_to_refresh(&cache_read.key, *version));
            for (ticket, (id, cache_read, _)) in join_all(takes).await.into_iter().zip(due) {
                misses
                    .ids
                    .extend(ticket.ok().flatten().map(|ticket| (id, cache_read, Some(ticket))));
            }
            if !is_waiting || open.is_empty() {
                self.load_misses(&mut misses, &mut loader, &mut found).await?;
            }
            is_waiting = !is_waiting;
        }
        Ok(found)
    }

    async fn load_misses<I, T, E, F, R>(
        &self,
        misses: &mut Misses<I>,
        loader: impl FnOnce(Vec<I>) -> F,
        found: &mut HashMap<I, T>,
    ) -> Result<(), LoadError<E>>
    where
        I: Clone + Eq + Hash,
        C: Codec<T>,
        F: IntoFuture<Output = Result<R, E>>,
        R: IntoIterator<Item = (I, T)>,
    {
        let (is_outage, misses) =
            (std::mem::take(&mut misses.is_outage), std::mem::take(&mut misses.ids));
        let Some(deadline) = misses.first().map(|(_, cache_read, _)| cache_read.deadline) else {
            return Ok(());
        };
        let ids = misses.iter().map(|(id, ..)| id.clone()).collect();
        let load = self.shared.fallback.capped(is_outage, self.load(|| loader(ids)));
        let mut rows = match self.by_deadline(deadline, load).await {
            Ok(rows) => HashMap::<I, T>::from_iter(rows),
            Err(error) => {
                // A refresh that fails leaves its old value.
                let missing = misses.into_iter().filter(|(id, ..)| !found.contains_key(id));
                let stale =
                    missing.map(|(id, cache_read, _)| Some((id, self.stale_value(&cache_read)?)));
                let stale = stale.collect::<Option<Vec<_>>>().ok_or(error)?;
                found.extend(stale);
                return Ok(());
            }
        };
        let mut fills = Vec::new();
        for (id, _, ticket) in misses {
            let row = rows.remove(&id);
            found.remove(&id);
            fills.extend(
                ticket.map(|ticket| ticket.fill(self, row.as_ref(), C::encode_for_reading)),
            );
            found.extend(row.map(|row| (id, row)));
        }
        let _ = timeout_at(deadline, join_all(fills)).await;
        Ok(())
    }
}
