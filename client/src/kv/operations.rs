//! Builders for the single-key operations.
//!
//! One that comes from a [`Client`] method runs when awaited. One made with `new` is a plain value
//! for a batch or a transaction.

use std::time::Duration;

use futures_util::future::BoxFuture;
use ringkeep_proto::v1::{self, operation::Kind, outcome, put_request::Expiry};
use ringkeep_routing::clock::millis;

use crate::{
    Client, Condition, DeleteResult, Error, ErrorCode, Fence, IncrementResult, IntoBytes, Lease,
    Outcome, PutResult, Record, Result, SetTtlResult,
};

/// Any single-key operation, for [`Client::batch`] and [`Txn`](crate::Txn). Make one with `into`.
#[derive(Clone, Debug)]
pub struct Operation {
    kind: Kind,
    /// `None` for the client's.
    namespace: Option<String>,
}

impl Operation {
    pub(crate) fn into_wire(mut self, client: &Client) -> (v1::Operation, Expected) {
        let namespace = self.namespace.unwrap_or_else(|| client.wire_namespace());
        let needs_value = matches!(&self.kind, Kind::Get(get) if !get.omit_value);
        let (field, condition) = match &mut self.kind {
            Kind::Get(r) => (&mut r.namespace, None),
            Kind::Put(r) => (&mut r.namespace, None),
            Kind::Increment(r) => (&mut r.namespace, None),
            Kind::Delete(r) => (&mut r.namespace, r.condition.as_ref()),
            Kind::SetTtl(r) => (&mut r.namespace, r.condition.as_ref()),
            _ => unreachable!("only the builders of this module make an Operation"),
        };
        *field = namespace;
        let needs_key = condition.is_some_and(|condition| {
            use v1::condition::Test;
            !matches!(condition.test, Some(Test::Present(false) | Test::Version(0)))
        });
        (
            v1::Operation { kind: Some(self.kind), ..Default::default() },
            Expected { needs_key, needs_value },
        )
    }
}

/// What must be remembered of an operation to read its response.
#[derive(Clone, Copy)]
pub(crate) struct Expected {
    /// The condition fails on an absent key, which the response alone does not say.
    needs_key: bool,
    needs_value: bool,
}

impl Expected {
    pub fn read(self, outcome: v1::Outcome) -> Result<Outcome> {
        let record = |record: Option<v1::Record>| record.map(Record::from_wire);
        match outcome.kind.ok_or_else(mismatch)? {
            outcome::Kind::Get(r) if self.needs_value => plain(record(r.record)).map(Outcome::Get),
            outcome::Kind::Get(r) => Ok(Outcome::Get(record(r.record))),
            outcome::Kind::Put(r) if !r.applied => Err(Error::condition_failed(record(r.previous))),
            outcome::Kind::Put(r) => {
                Ok(Outcome::Put(PutResult { version: r.version, previous: record(r.previous) }))
            }
            outcome::Kind::Delete(r) if !r.deleted && (r.found || self.needs_key) => {
                Err(Error::condition_failed(record(r.previous)))
            }
            outcome::Kind::Delete(r) => {
                let previous = record(r.previous);
                Ok(Outcome::Delete(DeleteResult { deleted: r.deleted, previous }))
            }
            outcome::Kind::Increment(r) => {
                Ok(Outcome::Increment(IncrementResult { value: r.value, version: r.version }))
            }
            outcome::Kind::SetTtl(r) if r.applied => {
                Ok(Outcome::SetTtl(SetTtlResult { version: r.version }))
            }
            outcome::Kind::SetTtl(r) if r.version == 0 && !self.needs_key => {
                Err(Error::not_found())
            }
            outcome::Kind::SetTtl(_) => Err(Error::condition_failed(None)),
            outcome::Kind::Error(error) => Err(error.into()),
            _ => Err(mismatch()),
        }
    }
}

/// Refuses a collection, whose empty value would pass for a string.
pub(crate) fn plain(record: Option<Record>) -> Result<Option<Record>> {
    match record.as_ref().map(|record| record.kind) {
        None | Some(crate::Kind::String) => Ok(record),
        Some(kind) => {
            let message = format!("the key holds a {kind}; read it through the Redis port");
            Err(Error::new(ErrorCode::WrongKind, message))
        }
    }
}

pub(crate) fn mismatch() -> Error {
    let message = "the node's reply does not match the request; check that the releases agree";
    Error::new(ErrorCode::OutcomeUnknown, message)
}

macro_rules! builder {
    ($(#[$doc:meta])* $name:ident($request:ident) -> $output:ty) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[must_use = "an operation does nothing until it is awaited, or run in a batch or txn"]
        pub struct $name<C = ()> {
            client: C,
            request: v1::$request,
            namespace: Option<String>,
        }

        impl $name {
            fn of(request: v1::$request) -> Self {
                Self { client: (), request, namespace: None }
            }

            pub(crate) fn on<C>(self, client: C) -> $name<C> {
                $name { client, request: self.request, namespace: self.namespace }
            }
        }

        impl<C> $name<C> {
            /// Uses this namespace instead of the client's.
            pub fn namespace(mut self, name: impl AsRef<str>) -> Self {
                self.namespace = Some(name.as_ref().into());
                self
            }
        }

        impl From<$name> for Operation {
            fn from(builder: $name) -> Self {
                Self { kind: Kind::$name(builder.request), namespace: builder.namespace }
            }
        }

        impl<'a> IntoFuture for $name<&'a Client> {
            type Output = Result<$output>;
            type IntoFuture = BoxFuture<'a, Self::Output>;

            fn into_future(self) -> Self::IntoFuture {
                let Self { client, request, namespace } = self;
                let operation = Operation { kind: Kind::$name(request), namespace };
                let (operation, expected) = operation.into_wire(client);
                Box::pin(async move {
                    match expected.read(client.wire.start(operation).await)? {
                        Outcome::$name(output) => Ok(output),
                        _ => Err(mismatch()),
                    }
                })
            }
        }
    };
}

macro_rules! conditions {
    ($($name:ident),*) => {$(
        impl<C> $name<C> {
            /// Takes effect only if `condition` holds, and otherwise fails with
            /// [`ErrorCode::ConditionFailed`]. An operation has one condition: the last one given.
            pub fn when(mut self, condition: Condition) -> Self {
                self.request.condition = Some(condition.into_wire());
                self
            }

            /// Short for [`when`](Self::when) with [`Condition::Present`].
            pub fn if_present(self) -> Self {
                self.when(Condition::Present)
            }

            /// Short for [`when`](Self::when) with [`Condition::Version`].
            pub fn if_version(self, version: u64) -> Self {
                self.when(Condition::Version(version))
            }

            /// Short for [`when`](Self::when) with [`Condition::Value`].
            pub fn if_value(self, value: impl IntoBytes) -> Self {
                self.when(Condition::value(value))
            }
        }
    )*};
}

macro_rules! fences {
    ($($name:ident),*) => {$(
        impl<C> $name<C> {
            /// Takes effect only while the lock is held, and otherwise fails with
            /// [`ErrorCode::StaleToken`]. Pass a `&LockGuard` or a [`Fence`].
            pub fn fence(mut self, fence: impl Into<Fence>) -> Self {
                self.request.fence = fence.into().into_wire();
                self
            }
        }
    )*};
}

builder! {
    /// Reads a key. See [`Client::get`].
    Get(GetRequest) -> Option<Record>
}
builder! {
    /// Writes a key. See [`Client::put`].
    Put(PutRequest) -> PutResult
}
builder! {
    /// Deletes a key. See [`Client::delete`].
    Delete(DeleteRequest) -> DeleteResult
}
builder! {
    /// Adds to a counter. See [`Client::increment`].
    Increment(IncrementRequest) -> IncrementResult
}
builder! {
    /// Changes a key's TTL. See [`Client::set_ttl`] and [`Client::remove_ttl`].
    SetTtl(SetTtlRequest) -> SetTtlResult
}
conditions!(Put, Delete, SetTtl);
fences!(Put, Delete, Increment, SetTtl);

impl<'a> IntoFuture for Put<&'a Lease> {
    type Output = Result<PutResult>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client: lease, mut request, namespace } = self;
        Box::pin(async move {
            if request.expiry.is_some() {
                let message = "an ephemeral key lives as long as its lease; leave its TTL out";
                return Err(Error::new(ErrorCode::InvalidArgument, message));
            }
            v1::Operation::from(request.clone()).validate()?;
            request.expiry = Some(Expiry::LeaseId(lease.id_for(&request.key).await?));
            Put { client: &lease.client, request, namespace }.await
        })
    }
}

impl Get {
    /// A get for a batch or a transaction.
    pub fn new(key: impl IntoBytes) -> Self {
        Self::of(v1::GetRequest { key: key.into_bytes(), ..Default::default() })
    }
}

impl<C> Get<C> {
    /// Lets any replica answer, even without a quorum. The record may be stale, but is never past
    /// its deadline. Has no effect in a transaction.
    pub fn local(mut self) -> Self {
        self.request.set_consistency(v1::Consistency::Local);
        self
    }

    /// Returns only the version and the TTL.
    pub fn omit_value(mut self) -> Self {
        self.request.omit_value = true;
        self
    }
}

impl Put {
    /// A put for a batch or a transaction.
    pub fn new(key: impl IntoBytes, value: impl IntoBytes) -> Self {
        let (key, value) = (key.into_bytes(), value.into_bytes());
        Self::of(v1::PutRequest { key, value, ..Default::default() })
    }
}

impl<C> Put<C> {
    /// Makes the key expire after `ttl`, rounded up to a millisecond.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.request.expiry = Some(Expiry::TtlMs(millis(ttl)));
        self
    }

    /// Keeps the key's current deadline or lease, if it has one.
    pub fn keep_ttl(mut self) -> Self {
        self.request.expiry = Some(Expiry::KeepTtl(true));
        self
    }

    /// Short for [`when`](Self::when) with [`Condition::Absent`].
    pub fn if_absent(self) -> Self {
        self.when(Condition::Absent)
    }

    /// Returns the old record in [`PutResult::previous`], or in [`Error::current`] if the
    /// condition fails.
    pub fn return_previous(mut self) -> Self {
        self.request.return_previous = true;
        self
    }
}

impl Delete {
    /// A delete for a batch or a transaction.
    pub fn new(key: impl IntoBytes) -> Self {
        Self::of(v1::DeleteRequest { key: key.into_bytes(), ..Default::default() })
    }
}

impl<C> Delete<C> {
    /// Returns the old record in [`DeleteResult::previous`], or in [`Error::current`] if the
    /// condition fails.
    pub fn return_previous(mut self) -> Self {
        self.request.return_previous = true;
        self
    }
}

impl Increment {
    /// An increment for a batch or a transaction.
    pub fn new(key: impl IntoBytes, delta: i64) -> Self {
        Self::of(v1::IncrementRequest { key: key.into_bytes(), delta, ..Default::default() })
    }
}

impl<C> Increment<C> {
    /// The TTL that the counter gets if this call creates it.
    pub fn initial_ttl(mut self, ttl: Duration) -> Self {
        self.request.initial_ttl_ms = Some(millis(ttl));
        self
    }
}

impl SetTtl {
    /// Sets a TTL, in a batch or a transaction.
    pub fn new(key: impl IntoBytes, ttl: Duration) -> Self {
        let mut this = Self::remove(key);
        this.request.ttl_ms = Some(millis(ttl));
        this
    }

    /// Removes a TTL, in a batch or a transaction.
    pub fn remove(key: impl IntoBytes) -> Self {
        Self::of(v1::SetTtlRequest { key: key.into_bytes(), ..Default::default() })
    }
}
