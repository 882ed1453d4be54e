//! Turns a draft into one transaction: a guard for all that it read, and its writes.

use std::collections::BTreeMap;

use ringkeep_proto::collection::unpack;
use ringkeep_proto::internal::{KeyEvents, Splice};
use ringkeep_proto::v1::{self, Collection, Element, Operation, put_request};

use super::{
    Draft, Expiry, Key, Known, MAX_ORDERED_ELEMENTS, Position, Publication, Reads, Written,
    WrittenElement,
};

impl Draft {
    /// Whether there is nothing to write, and all that was read is of one moment.
    pub fn is_settled(&self) -> bool {
        let (pass, reads) = (&self.pass, &self.reads);
        let writes =
            !(pass.written.is_empty() && pass.cleared.is_empty() && pass.fences.is_empty());
        !writes && (reads.is_snapshot || (reads.known.is_empty() && reads.listed.is_empty()))
    }

    /// Leaves the draft with nothing read or written.
    pub fn take_transaction(&mut self) -> v1::TxnRequest {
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
        for (key, mut written) in std::mem::take(&mut pass.written) {
            let (names, before) = (written.key_events.take(), writes.len());
            let is_present = written.head.is_some();
            push_writes(writes, &key, written, self.reads.known.get(&key));
            let implied: &[_] = if is_present { &["set"] } else { &["del", ""] };
            let names = names.filter(|names| !implied.contains(&&names[..]));
            if let Some((last, names)) = writes[before..].last_mut().zip(names) {
                last.key_events = Some(Box::new(KeyEvents { names }));
            }
        }
        let Reads { known, listed, .. } = std::mem::take(&mut self.reads);
        request.guards.reserve(known.len());
        for (key, known) in known {
            request.guard_key(key.namespace.to_string(), key.name, known.version);
        }
        for (prefix, keys) in listed {
            request.guard_prefix(prefix.namespace.to_string(), prefix.name, keys);
        }
        request
    }

    /// They go out after the commit.
    pub fn take_publications(&mut self) -> Vec<Publication> {
        std::mem::take(&mut self.pass.publications)
    }
}

impl Key {
    /// Tells which keys are busy. Two names that share one only wait for each other needlessly.
    pub fn hash_of(name: &[u8]) -> u32 {
        crc32fast::hash(name)
    }

    pub(crate) fn touch(&self) -> ringkeep_proto::Touch<'_> {
        ringkeep_proto::Touch {
            namespace: &self.namespace,
            key: &self.name,
            is_prefix: false,
            writes: false,
        }
    }
}

fn push_writes(writes: &mut Vec<Operation>, key: &Key, written: Written, known: Option<&Known>) {
    let was_absent = known.is_some_and(|known| known.version == 0);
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
    if let Some(collection) = head.collection.filter(|_| !elements.is_empty() || !has_new_expiry) {
        writes.extend((is_fresh && !was_absent).then(delete));
        let elements = to_elements(&collection, elements, known.filter(|_| !is_fresh));
        let Collection { kind, runs, .. } = collection;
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

fn to_elements(
    collection: &Collection,
    written: BTreeMap<Position, WrittenElement>,
    known: Option<&Known>,
) -> Vec<Element> {
    let (mut written, mut elements) = (Vec::from_iter(written), Vec::new());
    let is_ordered = collection.length <= MAX_ORDERED_ELEMENTS;
    if is_ordered {
        written.sort_unstable_by_key(|(_, element)| element.number);
    }
    for (position, WrittenElement { value, deadline_us, is_moved, .. }) in written {
        let old =
            known.filter(|_| collection.kind().is_paged()).and_then(|known| match &known.packed {
                Some(packed) => {
                    unpack(packed).find(|(name, _)| *name == position.1).map(|(_, old)| old)
                }
                None => known.elements.get(&position)?.as_deref(),
            });
        let name = position.1;
        match (old, value) {
            // Most of a page stays as it was, and the log need not carry that.
            (Some(old), Some(new)) => {
                let (splice, middle) = Splice::between(old, &new);
                elements.push(Element { splice: Some(splice), ..Element::new(name, Some(middle)) });
            }
            (_, None) if known.is_none() => {}
            (_, value) => {
                let is_moved = is_moved && is_ordered && known.is_some();
                elements.extend(is_moved.then(|| Element::new(name.clone(), None)));
                elements.push(Element { deadline_us, ..Element::new(name, value) });
            }
        }
    }
    elements
}
