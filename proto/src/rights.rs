//! Which right each request needs, and whether a user has it. Every port decides by this.

use crate::v1::{self, Error, ErrorCode, Level, Operation, User, operation::Kind};
use crate::{PROBE_NAMESPACE, namespace_or_default};

/// The pattern that matches every namespace, and stands for the cluster.
pub const EVERYTHING: &str = "*";

/// A request whose needs depend on what it names.
pub trait Guarded {
    fn check(&self, user: &User) -> Result<(), Error>;
}

/// A right in a namespace, for a port whose requests are not operations.
pub struct Needs<'a>(pub Level, pub &'a str);

impl Guarded for Needs<'_> {
    fn check(&self, user: &User) -> Result<(), Error> {
        if self.0 == Level::None { Ok(()) } else { user.needs(self.0, self.1) }
    }
}

impl Level {
    /// As people write it.
    pub fn word(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Read => "read",
            Self::Write => "write",
            Self::Admin => "admin",
        }
    }
}

impl User {
    /// `namespace` may be [`EVERYTHING`], which only that very pattern matches.
    pub fn needs(&self, level: Level, namespace: &str) -> Result<(), Error> {
        let namespace = namespace_or_default(namespace);
        let covers = |right: &v1::Right| match right.namespaces.strip_suffix('*') {
            Some(start) => namespace.starts_with(start),
            None => right.namespaces == namespace,
        };
        if self.rights.iter().any(|right| right.level() >= level && covers(right)) {
            return Ok(());
        }
        let (name, level) = (&self.name, level.word());
        // Rights are checked before the request is validated, so it may be any text.
        let namespace: String = namespace.chars().take(128).flat_map(char::escape_debug).collect();
        Err(denied(format!(
            "the user {name} lacks the right {level}:{namespace}; an administrator can give it \
             with `ringkeep user set {name} --right '{level}:{namespace}'`"
        )))
    }

    /// A lease is of no namespace. The shard lets only its own user act on it.
    fn needs_to_write_somewhere(&self) -> Result<(), Error> {
        match self.rights.iter().any(|right| right.level() >= Level::Write) {
            true => Ok(()),
            false => {
                Err(denied(format!("the user {} may write nowhere, so holds no leases", self.name)))
            }
        }
    }
}

fn denied(message: String) -> Error {
    Error::new(ErrorCode::PermissionDenied, message)
}

impl Guarded for Operation {
    fn check(&self, user: &User) -> Result<(), Error> {
        use Level::{Admin, Read, Write};
        self.fence().map_or(Ok(()), |fence| user.needs(Read, &fence.namespace))?;
        self.key_events.as_ref().map_or(Ok(()), |_| user.needs(Admin, EVERYTHING))?;
        // Validation refuses it.
        let Some(kind) = &self.kind else { return Ok(()) };
        match kind {
            Kind::Get(r) if r.omit_value && r.namespace == PROBE_NAMESPACE => Ok(()),
            Kind::Get(r) => user.needs(Read, &r.namespace),
            Kind::ScanShard(r) => user.needs(Read, &r.namespace),
            Kind::DescribeLock(r) => user.needs(Read, &r.namespace),
            Kind::ListLocks(r) => r.check(user),
            Kind::Lookup(r) => user.needs(Read, &r.namespace),
            Kind::TestBloom(r) => user.needs(Read, &r.namespace),
            Kind::ReadChanges(r) => {
                r.filters.iter().try_for_each(|f| user.needs(Read, &f.namespace))
            }
            Kind::ReadUsage(_) => user.needs(Read, EVERYTHING),

            Kind::GetElements(r) => user.needs(Read, &r.namespace),

            Kind::Decide(r) if !r.replies.is_empty() => user.needs(Admin, EVERYTHING),
            Kind::Txn(_) | Kind::Peek(_) | Kind::Prepare(_) | Kind::Decide(_) => {
                let level = |writes| if writes { Write } else { Read };
                self.touches().try_for_each(|t| user.needs(level(t.writes), t.namespace))?;
                self.with_nested().skip(1).try_for_each(|operation| operation.check(user))
            }
            // A shard keeps each user's attempts apart.
            Kind::CheckFence(_) | Kind::Finish(_) | Kind::Forget(_) => Ok(()),
            Kind::PutElements(r) => user.needs(Write, &r.namespace),
            Kind::Put(r) => user.needs(Write, &r.namespace),
            Kind::Delete(r) => user.needs(Write, &r.namespace),
            Kind::Increment(r) => user.needs(Write, &r.namespace),
            Kind::SetTtl(r) => user.needs(Write, &r.namespace),
            Kind::DeletePrefix(r) => r.check(user),
            Kind::Claim(r) => user.needs(Write, &r.namespace),
            Kind::TakeTicket(r) => user.needs(Write, &r.namespace),
            Kind::Fill(r) => user.needs(Write, &r.namespace),
            Kind::Extend(r) => user.needs(Write, &r.namespace),
            Kind::Hold(r) => user.needs(Write, &r.namespace),
            Kind::ReleaseHold(r) => user.needs(Write, &r.namespace),
            Kind::Invalidate(r) => r.check(user),
            Kind::StartBloomBuild(r) => user.needs(Write, &r.namespace),
            Kind::AddToBloom(r) => user.needs(Write, &r.namespace),
            Kind::LoadBloom(r) => user.needs(Write, &r.namespace),
            Kind::FinishBloomBuild(r) => user.needs(Write, &r.namespace),
            Kind::VouchForBloom(r) => user.needs(Write, &r.namespace),
            Kind::DeleteBloom(r) => user.needs(Write, &r.namespace),
            Kind::GrantLease(_)
            | Kind::RenewLease(_)
            | Kind::RevokeLease(_)
            | Kind::Release(_)
            | Kind::AwaitGrants(_) => user.needs_to_write_somewhere(),

            Kind::BreakLock(r) => user.needs(Admin, &r.namespace),
            Kind::SetNamespace(r) => r.check(user),
            Kind::SetShare(_)
            | Kind::RaiseRevision(_)
            | Kind::Inquire(_)
            | Kind::ListOverdue(_)
            | Kind::Unit(_)
            | Kind::GetMany(_)
            | Kind::AwaitKeys(_)
            | Kind::Cut(_) => user.needs(Admin, EVERYTHING),
        }
    }
}

macro_rules! in_its_namespace {
    ($($request:ident: $level:ident,)*) => {$(
        impl Guarded for v1::$request {
            fn check(&self, user: &User) -> Result<(), Error> {
                user.needs(Level::$level, &self.namespace)
            }
        }
    )*};
}

in_its_namespace! {
    ScanRequest: Read,
    ListLocksRequest: Read,
    Filter: Read,
    DeletePrefixRequest: Write,
    InvalidateRequest: Write,
    AcquireRequest: Write,
    SetNamespaceRequest: Admin,
}

impl Guarded for v1::WatchRequest {
    fn check(&self, user: &User) -> Result<(), Error> {
        self.filter.clone().unwrap_or_default().check(user)
    }
}

impl Guarded for v1::BatchRequest {
    fn check(&self, user: &User) -> Result<(), Error> {
        self.calls.iter().flat_map(|call| &call.operation).try_for_each(|op| op.check(user))
    }
}

impl Guarded for v1::ListNamespacesRequest {
    fn check(&self, user: &User) -> Result<(), Error> {
        user.needs(Level::Read, EVERYTHING)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_right_covers_its_namespaces_and_the_levels_below_it() {
        let right = |namespaces: &str, level: Level| v1::Right {
            namespaces: namespaces.into(),
            level: level.into(),
        };
        let rights = vec![right("shop*", Level::Write), right("default", Level::Read)];
        let user = User { name: "app".into(), rights, ..Default::default() };
        for (level, namespace, allowed) in [
            (Level::Write, "shop.cache", true),
            (Level::Read, "shop", true),
            (Level::Admin, "shop", false),
            (Level::Read, "", true),
            (Level::Write, "", false),
            (Level::Read, "default.cache", false),
            (Level::Read, EVERYTHING, false),
        ] {
            assert_eq!(user.needs(level, namespace).is_ok(), allowed, "{level:?} {namespace}");
        }

        let put = v1::PutRequest { namespace: "shop".into(), ..Default::default() };
        let other = v1::GetRequest { namespace: "bank".into(), ..Default::default() };
        let guard = v1::Guard { namespace: "bank".into(), ..Default::default() };
        let fence = v1::Fence { namespace: "bank".into(), ..Default::default() };
        let txn = v1::TxnRequest { success: vec![put.into()], ..Default::default() };
        assert!(Operation::from(txn.clone()).check(&user).is_ok());
        for reaching_out in [
            v1::TxnRequest { failure: vec![other.into()], ..txn.clone() },
            v1::TxnRequest { guards: vec![guard], ..txn.clone() },
            v1::TxnRequest { fence: Some(fence.into()), ..txn },
        ] {
            assert!(Operation::from(reaching_out).check(&user).is_err());
        }
    }
}
