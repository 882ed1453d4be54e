//! Turns a draft into one transaction: a guard for all that it read, and its writes.

use ringkeep_node::wire::Publication;
use ringkeep_proto::v1::{self, Error, Operation, condition::Test, put_request};

use super::{Draft, Expiry, Key, Reads, Written};

impl Draft {
    /// Fails with a conflict if something that was read has changed.
    pub async fn commit(&mut self) -> Result<(), Error> {
        let mut request = v1::TxnRequest::default();
        let (pass, writes) = (&mut self.pass, &mut request.success);
        writes.extend(
            pass.fences
                .drain(..)
                .map(|fence| v1::CheckFenceRequest { fence: Some(fence.into()) }.into()),
        );
        writes.extend(pass.cleared.iter().map(|namespace| {
            v1::DeletePrefixRequest {
                namespace: namespace.to_string(),
                whole_namespace: true,
                ..Default::default()
            }
            .into()
        }));
        for (key, written) in std::mem::take(&mut pass.written) {
            let was_absent = self.reads.known.get(&key).is_some_and(|known| known.version == 0);
            push_writes(writes, key, written, was_absent);
        }
        let Reads { known, listed, is_snapshot, .. } = std::mem::take(&mut self.reads);
        if writes.is_empty() && (is_snapshot || (known.is_empty() && listed.is_empty())) {
            return Ok(());
        }
        request.guards.extend(known.into_iter().map(|(key, known)| v1::Guard {
            namespace: key.namespace.to_string(),
            key: key.name,
            condition: Some(v1::Condition { test: Some(Test::Version(known.version)) }),
        }));
        request.range_guards.extend(listed.into_iter().map(|(prefix, keys)| v1::RangeGuard {
            namespace: prefix.namespace.to_string(),
            prefix: prefix.name,
            keys,
        }));
        request.validate()?;
        self.coordinator.commit(request).await.map(drop)
    }

    /// After a conflict.
    pub async fn start_again(&mut self) -> Result<(), Error> {
        let Reads { known, .. } = std::mem::take(&mut self.reads);
        self.coordinator.note(known.keys().map(Key::touch));
        self.coordinator.retry().await
    }

    /// Returns what to publish.
    pub async fn end(&mut self, has_committed: bool) -> Vec<Publication> {
        self.coordinator.release().await;
        if has_committed { std::mem::take(&mut self.pass.publications) } else { Vec::new() }
    }
}

impl Key {
    fn touch(&self) -> ringkeep_proto::Touch<'_> {
        ringkeep_proto::Touch {
            namespace: &self.namespace,
            key: &self.name,
            is_prefix: false,
            writes: false,
        }
    }
}

fn push_writes(writes: &mut Vec<Operation>, key: Key, written: Written, was_absent: bool) {
    let Written { head, value, elements, is_fresh, has_new_expiry, .. } = written;
    let (namespace, name) = (|| key.namespace.to_string(), || key.name.clone());
    let delete =
        || v1::DeleteRequest { namespace: namespace(), key: name(), ..Default::default() }.into();
    let Some(head) = head else { return writes.push(delete()) };
    let (ttl_ms, deadline_us) = match head.expiry {
        None => (None, 0),
        Some(Expiry { is_relative: true, left_ms, .. }) => (Some(left_ms), 0),
        Some(Expiry { deadline_us, .. }) => (None, deadline_us),
    };
    if let Some(value) = value {
        let expiry = match (has_new_expiry, ttl_ms, deadline_us) {
            (false, ..) => Some(put_request::Expiry::KeepTtl(true)),
            (_, Some(ms), _) => Some(put_request::Expiry::TtlMs(ms)),
            (_, None, 0) => None,
            (_, None, at_us) => Some(put_request::Expiry::DeadlineUs(at_us)),
        };
        let put = v1::PutRequest {
            namespace: namespace(),
            key: name(),
            value,
            expiry,
            cache_info: head.cache_info,
            ..Default::default()
        };
        return writes.push(put.into());
    }
    if let Some(v1::Collection { kind, runs, .. }) =
        head.collection.filter(|_| !elements.is_empty() || !has_new_expiry)
    {
        writes.extend((is_fresh && !was_absent).then(delete));
        let elements =
            elements.into_iter().map(|((_, name), value)| v1::Element { name, value }).collect();
        writes.push(
            v1::PutElementsRequest {
                namespace: namespace(),
                key: name(),
                kind,
                elements,
                runs,
                fence: None,
            }
            .into(),
        );
    }
    if has_new_expiry && (head.expiry.is_some() || !is_fresh) {
        writes.push(
            v1::SetTtlRequest {
                namespace: namespace(),
                key: name(),
                ttl_ms,
                deadline_us,
                ..Default::default()
            }
            .into(),
        );
    }
}
