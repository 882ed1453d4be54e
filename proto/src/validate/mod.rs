//! Checks that need no state. Clients run them to refuse early; nodes run them before anything
//! reaches the log.

mod cache;
mod transactions;
mod users;

use prost::Message;

use crate::limits::*;
use crate::v1::{
    BatchRequest, Condition, Consistency, CutStep, Error, ErrorCode, Operation, Terms, TxnRequest,
    Verdict, WriteId, condition::Test, operation::Kind, put_request::Expiry,
};

type Checked = Result<(), Error>;

impl Operation {
    /// Refuses an operation that is malformed or past a limit.
    pub fn validate(&self) -> Checked {
        self.part().map_or(Ok(()), transactions::public_size)?;
        transactions::elements(self.elements(), MAX_ELEMENTS)?;
        self.validate_large()
    }

    /// The same, with the room for keys and elements that the Redis port has.
    pub fn validate_large(&self) -> Checked {
        if let Some((name, bytes)) = self.key().or(self.subject()) {
            namespace(name)?;
            key(bytes)?;
        }
        if let Some(fence) = self.fence() {
            namespace(&fence.namespace)?;
            key(&fence.name)?;
        }
        if self.lease_id() == Some(0) {
            return Err(Error::invalid("the lease id is missing; use one from a grant or acquire"));
        }
        match &self.kind {
            None => Err(Error::invalid("the operation is missing, or is newer than this release")),
            Some(Kind::Get(get)) => consistency(get.consistency),
            Some(Kind::Put(put)) => {
                value(&put.value)?;
                put.cache_info.as_deref().map_or(Ok(()), cache::info)?;
                if let Some(Expiry::TtlMs(ms)) = put.expiry {
                    ttl(ms)?;
                }
                put.condition.iter().try_for_each(condition)
            }
            Some(Kind::Delete(delete)) => delete.condition.iter().try_for_each(condition),
            Some(Kind::Increment(add)) => add.initial_ttl_ms.into_iter().try_for_each(ttl),
            Some(Kind::SetTtl(set)) => {
                if set.ttl_ms.is_some() && set.deadline_us != 0 {
                    return Err(Error::invalid("give a TTL or a deadline, and not both"));
                }
                set.ttl_ms.into_iter().try_for_each(ttl)?;
                set.condition.iter().try_for_each(condition)
            }
            Some(Kind::GetElements(get)) => transactions::get_elements(get),
            Some(Kind::PutElements(put)) => transactions::put_elements(put),
            Some(Kind::CheckFence(_)) => {
                Err(Error::invalid("check_fence is only for a transaction"))
            }
            Some(Kind::Txn(request)) => transactions::txn(request, false),
            Some(Kind::Peek(peek)) => peek.part.iter().try_for_each(|p| transactions::txn(p, true)),
            Some(Kind::Prepare(prepare)) => transactions::prepare(prepare),
            Some(Kind::Decide(decide)) => transactions::decide(decide),
            Some(Kind::Finish(finish)) if finish.verdict() == Verdict::Undecided => {
                Err(Error::invalid("a finish needs a verdict"))
            }
            Some(Kind::Cut(cut)) if cut.cut == 0 || cut.step() == CutStep::Unspecified => {
                Err(Error::invalid("a cut needs an id other than 0, and a step"))
            }
            Some(Kind::ScanShard(scan)) => {
                namespace(&scan.namespace)?;
                key(&scan.prefix)?;
                key(&scan.start_key)?;
                if scan.limit == 0 {
                    return Err(Error::invalid("a shard scan's limit must be at least 1"));
                }
                let remedy = "ask for smaller pages";
                within("page", scan.limit as usize, MAX_PAGE_ITEMS as usize, "items", remedy)?;
                within("page", scan.max_bytes as usize, MAX_PAGE_BYTES as usize, "bytes", remedy)?;
                consistency(scan.consistency)
            }
            Some(Kind::DeletePrefix(delete)) => {
                namespace(&delete.namespace)?;
                if delete.prefix.is_empty() && !delete.whole_namespace {
                    return Err(Error::invalid(
                        "an empty prefix would delete the whole namespace; \
                         give a prefix, or ask for the whole namespace explicitly",
                    ));
                }
                key(&delete.prefix)
            }
            Some(Kind::GrantLease(grant)) => {
                key(&grant.key)?;
                within("label", grant.label.len(), MAX_LABEL_BYTES, "bytes", "shorten it")?;
                lease_ttl(grant.ttl_ms)
            }
            Some(Kind::Claim(claim)) if claim.claim_id == 0 => {
                Err(Error::invalid("a claim on a lease needs a claim_id other than 0"))
            }
            Some(Kind::Claim(claim)) => claim.terms.iter().try_for_each(terms),
            Some(Kind::ListLocks(list)) => {
                namespace(&list.namespace)?;
                key(&list.prefix)?;
                key(&list.start_name)?;
                let remedy = "ask for smaller pages";
                within("page", list.limit as usize, MAX_PAGE_ITEMS as usize, "items", remedy)
            }
            Some(Kind::ReadChanges(read)) => {
                within("request", read.filters.len(), MAX_FILTERS, "filters", "split it")?;
                read.filters.iter().try_for_each(|filter| {
                    namespace(&filter.namespace)?;
                    key(&filter.key)
                })
            }
            Some(Kind::TakeTicket(take)) => cache::claim_on_key(take.ttl_ms, &take.tags, 0),
            Some(Kind::Hold(hold)) => {
                cache::claim_on_key(hold.ttl_ms, &hold.tags, hold.repeat_after_ms)
            }
            Some(Kind::Extend(extend)) => {
                cache::id("id", extend.id)?;
                cache::claim_on_key(extend.ttl_ms, &[], 0)
            }
            Some(Kind::Fill(fill)) => {
                cache::id("ticket", fill.ticket)?;
                fill.entry.iter().try_for_each(cache::entry)
            }
            Some(Kind::ReleaseHold(release)) => {
                cache::id("hold", release.hold)?;
                cache::repeat(release.repeat_after_ms)?;
                release.entry.iter().try_for_each(cache::entry)
            }
            Some(Kind::Invalidate(request)) => cache::invalidation(request),
            Some(Kind::StartBloomBuild(start)) => {
                cache::bloom_shape(start.capacity, start.error_rate)
            }
            Some(Kind::AddToBloom(add)) => {
                if add.initial_capacity != 0 {
                    cache::bloom_shape(add.initial_capacity, add.initial_error_rate)?;
                }
                cache::bloom_items(&add.items)
            }
            Some(Kind::TestBloom(test)) => cache::bloom_items(&test.items),
            Some(Kind::FinishBloomBuild(finish)) => cache::id("build", finish.build),
            Some(Kind::SetNamespace(set)) => cache::settings(set),
            Some(Kind::GetMany(get)) => {
                within("request", get.keys.len(), MAX_TXN_KEYS, "keys", "split it")?;
                namespace(&get.namespace)
                    .and_then(|()| get.keys.iter().try_for_each(|one| key(one)))
            }
            Some(Kind::AwaitKeys(request)) => request
                .lines
                .iter()
                .try_for_each(|line| namespace(&line.namespace).and_then(|()| key(&line.key))),
            Some(Kind::Unit(unit)) => {
                within("request", unit.body.len(), MAX_UNIT_BYTES, "bytes", "split it")
            }
            Some(Kind::SetShare(set)) => namespace(&set.namespace),
            Some(Kind::RaiseRevision(raise)) if raise.revision >= MAX_RAISED_REVISION => {
                Err(Error::invalid("a revision can be raised only to below 2^52"))
            }
            Some(Kind::LoadBloom(load)) => {
                cache::id("build", load.build)?;
                within("request", load.pages.len(), MAX_BLOOM_PAGES, "pages", "split it")?;
                match load.pages.iter().all(|page| page.bits.len() == crate::bloom::PAGE_BYTES) {
                    true => Ok(()),
                    false => Err(Error::invalid("a page of a filter has 4,096 bytes")),
                }
            }
            Some(
                Kind::Lookup(_)
                | Kind::Finish(_)
                | Kind::Inquire(_)
                | Kind::Forget(_)
                | Kind::ListOverdue(_)
                | Kind::Cut(_)
                | Kind::RaiseRevision(_)
                | Kind::VouchForBloom(_)
                | Kind::DeleteBloom(_)
                | Kind::ReadUsage(_)
                | Kind::RenewLease(_)
                | Kind::RevokeLease(_)
                | Kind::Release(_)
                | Kind::BreakLock(_)
                | Kind::AwaitGrants(_)
                | Kind::DescribeLock(_),
            ) => Ok(()),
        }
    }
}

impl TxnRequest {
    pub fn validate(&self) -> Checked {
        transactions::public_size(self).and_then(|()| self.validate_large())
    }

    /// As [`Operation::validate_large`].
    pub fn validate_large(&self) -> Checked {
        self.fence.iter().try_for_each(|f| namespace(&f.namespace).and_then(|()| key(&f.name)))?;
        transactions::txn(self, false)
    }
}

impl BatchRequest {
    /// Refuses a batch that is too large as a whole. Each call is validated by itself.
    pub fn validate(&self) -> Checked {
        within("batch", self.calls.len(), MAX_BATCH_CALLS, "calls", "split it")?;
        within("request", self.encoded_len(), MAX_REQUEST_BYTES, "bytes", "split it")
    }
}

impl WriteId {
    pub fn validate(&self) -> Checked {
        if self.client == 0 || self.floor > self.sequence || self.predecessor >= self.sequence {
            return Err(Error::invalid(
                "a write id needs a client, and a sequence that is at least its floor \
                 and above its predecessor",
            ));
        }
        Ok(())
    }
}

/// Refuses `what` if it has more than `limit` of `unit`.
fn within(what: &str, size: usize, limit: usize, unit: &str, remedy: &str) -> Checked {
    if size <= limit {
        return Ok(());
    }
    let message = format!("the {what} has {size} {unit}, and the limit is {limit}; {remedy}");
    Err(Error::new(ErrorCode::LimitExceeded, message))
}

fn namespace(name: &str) -> Checked {
    within("namespace name", name.len(), MAX_NAMESPACE_BYTES, "bytes", "shorten it")?;
    if !name.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b)) {
        return Err(Error::invalid(format!(
            "{name:?} is not a namespace name; use only A-Z, a-z, 0-9, '.', '_' and '-'"
        )));
    }
    Ok(())
}

fn key(key: &[u8]) -> Checked {
    within("key", key.len(), MAX_KEY_BYTES, "bytes", "shorten it to 8 KiB, or hash it")
}

fn value(value: &[u8]) -> Checked {
    within("value", value.len(), MAX_VALUE_BYTES, "bytes", "split it into parts of up to 8 MiB")
}

fn ttl(ms: u64) -> Checked {
    match ms {
        0 => Err(Error::invalid("a TTL must be at least 1 ms; leave it out for a key that stays")),
        1..=MAX_TTL_MS => Ok(()),
        _ => Err(Error::new(
            ErrorCode::LimitExceeded,
            "the TTL is past the limit of 100 years; leave it out for a key that stays",
        )),
    }
}

fn lease_ttl(ms: u64) -> Checked {
    match ms {
        ..MIN_LEASE_TTL_MS => Err(Error::invalid(format!(
            "a lease's TTL must be at least {MIN_LEASE_TTL_MS} ms, and this is {ms} ms; \
             10 s outlasts a failover"
        ))),
        MIN_LEASE_TTL_MS..=MAX_LEASE_TTL_MS => Ok(()),
        _ => Err(Error::new(
            ErrorCode::LimitExceeded,
            "the lease's TTL is past the limit of 24 hours; it is renewed, so it need only be \
             as long as others may wait for a dead holder",
        )),
    }
}

fn terms(terms: &Terms) -> Checked {
    within("owner", terms.owner.len(), MAX_LABEL_BYTES, "bytes", "shorten it")?;
    within("lock's value", terms.value.len(), MAX_LOCK_VALUE_BYTES, "bytes", "shorten it")?;
    let Terms { size, permits, .. } = *terms;
    if size == 0 && permits > 0 {
        return Err(Error::invalid("permits are for a semaphore; give it a size of at least 1"));
    }
    if size > 0 && (terms.shared || !terms.owner.is_empty()) {
        return Err(Error::invalid(
            "a semaphore cannot be shared or have an owner; leave that out",
        ));
    }
    if permits > size {
        return Err(Error::invalid(format!(
            "a semaphore of size {size} can never give {permits} permits; ask for fewer"
        )));
    }
    Ok(())
}

fn condition(condition: &Condition) -> Checked {
    match &condition.test {
        None => Err(Error::invalid("a condition needs one of present, version and value")),
        Some(Test::Value(bytes)) => value(bytes),
        Some(Test::Present(_) | Test::Version(_)) => Ok(()),
    }
}

fn consistency(number: i32) -> Checked {
    Consistency::try_from(number).map(drop).map_err(|_| {
        Error::invalid(format!("{number} is not a consistency; use linearizable or local"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::{DeletePrefixRequest, Guard, PutRequest};

    fn code(operation: impl Into<Operation>) -> Option<ErrorCode> {
        operation.into().validate().err().map(|error| error.code())
    }

    fn put(key: usize, value: usize, ttl_ms: u64) -> PutRequest {
        let (key, value) = (vec![0; key].into(), vec![0; value].into());
        PutRequest { key, value, expiry: Some(Expiry::TtlMs(ttl_ms)), ..Default::default() }
    }

    #[test]
    fn each_limit_is_allowed_and_one_more_is_not() {
        let past = Some(ErrorCode::LimitExceeded);
        assert_eq!(code(put(MAX_KEY_BYTES, MAX_VALUE_BYTES, MAX_TTL_MS)), None);
        assert_eq!(code(put(MAX_KEY_BYTES + 1, 0, 1)), past);
        assert_eq!(code(put(0, MAX_VALUE_BYTES + 1, 1)), past);
        assert_eq!(code(put(0, 0, MAX_TTL_MS + 1)), past);

        let txn =
            |n, put: PutRequest| TxnRequest { success: vec![put.into(); n], ..Default::default() };
        assert_eq!(code(txn(MAX_TXN_KEYS, put(1, 1, 1))), None);
        assert_eq!(code(txn(MAX_TXN_KEYS + 1, put(1, 1, 1))), past);
        assert_eq!(code(txn(8, put(1, MAX_VALUE_BYTES, 1))), past);
    }

    #[test]
    fn malformed_requests_are_invalid() {
        let invalid = Some(ErrorCode::InvalidArgument);
        assert_eq!(code(Operation::default()), invalid);
        assert_eq!(code(put(1, 1, 0)), invalid);
        assert_eq!(code(PutRequest { namespace: "a b".into(), ..put(1, 1, 1) }), invalid);
        assert_eq!(code(DeletePrefixRequest::default()), invalid);
        let guards = vec![Guard::default()];
        assert_eq!(code(TxnRequest { guards, ..Default::default() }), invalid);
        let failure = vec![TxnRequest::default().into()];
        assert_eq!(code(TxnRequest { failure, ..Default::default() }), invalid);
    }
}
