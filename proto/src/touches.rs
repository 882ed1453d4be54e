//! Which records an operation reads and writes: what a transaction pins, and what waits for a pin.

use bytes::Bytes;

use crate::v1::{Operation, Pin, TxnRequest, invalidate_request::Target, operation::Kind};

static EVERY_KEY: Bytes = Bytes::new();

#[derive(Clone, Copy, Debug)]
pub struct Touch<'a> {
    pub namespace: &'a str,
    pub key: &'a Bytes,
    pub is_prefix: bool,
    pub writes: bool,
}

impl Touch<'_> {
    pub fn to_pin(self) -> Pin {
        let (namespace, key) = (self.namespace.into(), self.key.clone());
        Pin { namespace, key, prefix: self.is_prefix, exclusive: self.writes }
    }
}

impl Pin {
    pub fn touch(&self) -> Touch<'_> {
        let Self { namespace, key, prefix, exclusive } = self;
        Touch { namespace, key, is_prefix: *prefix, writes: *exclusive }
    }
}

impl Operation {
    /// The transaction, or the part of one, that this holds.
    pub fn part(&self) -> Option<&TxnRequest> {
        match self.kind.as_ref()? {
            Kind::Txn(txn) => Some(txn),
            Kind::Peek(r) => r.part.as_ref(),
            Kind::Prepare(r) => r.part.as_ref(),
            Kind::Decide(r) => r.part.as_ref(),
            _ => None,
        }
    }

    /// What it touches itself, its part aside.
    pub fn touch(&self) -> Option<Touch<'_>> {
        let (namespace, key, is_prefix): (&str, _, _) = match self.kind.as_ref()? {
            Kind::ScanShard(r) => (&r.namespace, &r.prefix, true),
            Kind::DeletePrefix(r) => (&r.namespace, &r.prefix, true),
            Kind::Invalidate(r) => match r.target.as_ref()? {
                Target::Key(key) => (&r.namespace, key, false),
                Target::Prefix(prefix) => (&r.namespace, prefix, true),
                Target::Tag(_) | Target::WholeNamespace(_) => (&r.namespace, &EVERY_KEY, true),
            },
            // Its others are known only once it runs.
            Kind::Unit(r) => (&r.namespace, &r.key, false),
            Kind::Lookup(r) => (&r.namespace, &r.key, false),
            Kind::TakeTicket(r) => (&r.namespace, &r.key, false),
            Kind::Fill(r) => (&r.namespace, &r.key, false),
            Kind::Hold(r) => (&r.namespace, &r.key, false),
            Kind::ReleaseHold(r) => (&r.namespace, &r.key, false),
            _ => self.key().map(|(namespace, key)| (namespace, key, false))?,
        };
        Some(Touch { namespace, key, is_prefix, writes: self.read_consistency().is_none() })
    }

    pub fn touches(&self) -> impl Iterator<Item = Touch<'_>> {
        let pins = match &self.kind {
            Some(Kind::Prepare(prepare)) => &prepare.pins[..],
            _ => &[],
        };
        let of_part = self.part().into_iter().flat_map(TxnRequest::touches);
        let many = self.many_keys().map(|(namespace, key)| Touch {
            namespace,
            key,
            is_prefix: false,
            writes: false,
        });
        self.touch().into_iter().chain(of_part).chain(pins.iter().map(Pin::touch)).chain(many)
    }

    /// How many keys and elements it names, and at least 1.
    pub fn weight(&self) -> usize {
        let within = self.part().into_iter().flat_map(TxnRequest::operations);
        within.map(Self::weight).sum::<usize>().max(1) + self.elements()
    }

    /// Whether it has so many parts that a task which serves others should not be the one to free them.
    pub fn is_slow_to_free(&self) -> bool {
        self.weight() >= crate::limits::MIN_HUGE_ITEMS
    }

    pub(crate) fn elements(&self) -> usize {
        match &self.kind {
            Some(Kind::GetElements(get)) => get.names.len(),
            Some(Kind::PutElements(put)) => put.elements.len(),
            _ => 0,
        }
    }
}

impl TxnRequest {
    /// Those of both branches.
    pub fn operations(&self) -> impl Iterator<Item = &Operation> + Clone {
        self.success.iter().chain(&self.failure)
    }

    pub fn touches(&self) -> impl Iterator<Item = Touch<'_>> {
        let keys = self.guards.iter().map(|guard| (&guard.namespace, &guard.key, false));
        let ranges = self.range_guards.iter().map(|guard| (&guard.namespace, &guard.prefix, true));
        let read = |(namespace, key, is_prefix)| Touch {
            namespace: String::as_str(namespace),
            key,
            is_prefix,
            writes: false,
        };
        keys.chain(ranges).map(read).chain(self.operations().filter_map(Operation::touch))
    }

    /// A fence is no read, since it must go on holding until the commit.
    pub fn only_reads(&self) -> bool {
        self.fence.is_none() && self.operations().all(|op| op.read_consistency().is_some())
    }
}
