//! Says why a call ran out of time, and what to do about it.

use ringkeep_proto::v1::{Error, ErrorCode};

use super::Router;
use super::call::{Call, Kind};
use super::node::Fault;

/// How the message of an unknown outcome begins.
const MAY_HAVE_APPLIED: &str = "the write may or may not have taken effect: ";

/// Turns a refusal that followed an ambiguous attempt into what the caller may conclude.
pub(super) fn unknown(cause: &Error) -> Error {
    Error::new(ErrorCode::OutcomeUnknown, format!("{MAY_HAVE_APPLIED}{cause}"))
}

/// The reverse, for a caller whose write has no lasting effect even if it applied.
pub fn as_refusal(error: Error) -> Error {
    if !error.code().is_ambiguous() {
        return error;
    }
    Error::new(ErrorCode::Unavailable, error.message.trim_start_matches(MAY_HAVE_APPLIED))
}

impl<T> Router<T> {
    pub(super) fn timed_out(&self, call: &Call<T>) -> Error {
        let (code, cause) = self.cause(call);
        let error = Error::new(code, format!("timed out: {cause}"));
        if call.may_have_applied() { unknown(&error) } else { error }
    }

    fn cause(&self, call: &Call<T>) -> (ErrorCode, String) {
        let (number, shard) = (call.shard, &self.shards[call.shard]);
        let faults = shard.replicas.iter().filter_map(|&node| self.describe_fault(node));
        let faults: Vec<_> = faults.collect();
        let leader = shard.leader.filter(|&leader| self.is_usable(leader));
        let is_write = matches!(call.kind, Kind::Write { .. });
        let last = call.last_setback.as_deref();
        let last_code = last.map(|last| last.error.code());

        let cause = if faults.len() == shard.replicas.len() {
            format!(
                "no reachable node holds shard {number}; tried {}; check that the nodes are \
                 running and can be reached from here, or else go through a proxy",
                faults.join(", ")
            )
        } else if let Some(last) = last.filter(|_| last_code == Some(ErrorCode::Busy)) {
            let (address, detail) = (self.address(last.node), &last.error);
            let cause = format!("{address} is busy ({detail}); send less at once, or retry later");
            return (ErrorCode::Busy, cause);
        } else if let Some(last) = last.filter(|_| last_code == Some(ErrorCode::Pinned)) {
            return (ErrorCode::Busy, format!("{}; see `ringkeep cluster status`", last.error));
        } else if !matches!(call.kind, Kind::LocalRead) && leader.is_none() {
            let is_silent =
                |node: &u64| self.nodes.get(node).is_some_and(|n| n.fault == Some(Fault::Silent));
            let tried: String = faults.iter().map(|fault| format!("; tried {fault}")).collect();
            match shard.leader.filter(is_silent) {
                _ if 2 * faults.len() >= shard.replicas.len()
                    && !shard.replicas.iter().any(is_silent) =>
                {
                    format!(
                        "shard {number} has no leader, and a majority of its replicas is down or cut \
                     off{tried}; see `ringkeep cluster status` and start the missing nodes"
                    )
                }
                _ if 2 * faults.len() >= shard.replicas.len() => format!(
                    "shard {number} has no leader that answers, nor does a majority of its replicas: \
                     they are overloaded, paused or cut off{tried}; see `ringkeep cluster status`"
                ),
                Some(leader) => format!(
                    "{} leads shard {number}, and has stopped answering; it is overloaded, paused or \
                     cut off; send less at once, or see `ringkeep cluster status`",
                    self.address(leader)
                ),
                None => format!(
                    "shard {number} has no leader just now, though most of its replicas answer{tried}; \
                     if that lasts, they are overloaded or cannot reach each other; see `ringkeep \
                     cluster status`"
                ),
            }
        } else if is_write && self.clock.is_none() {
            "no node knows the cluster time yet, so a majority is probably down; see \
             `ringkeep cluster status` and start the missing nodes"
                .to_owned()
        } else if let Some(attempt) = call.attempts.last() {
            format!(
                "{} did not answer for shard {number}; it may be overloaded or have lost its \
                 majority; allow more time, or see `ringkeep cluster status`",
                self.address(attempt.node)
            )
        } else if let Some(last) = last {
            let (address, detail) = (self.address(last.node), &last.error);
            format!(
                "{address} cannot serve shard {number} ({detail}); see `ringkeep cluster status`"
            )
        } else {
            let cause = format!(
                "the call was still waiting for its turn on shard {number}; allow more time, or \
                 send less at once"
            );
            return (ErrorCode::Busy, cause);
        };
        (ErrorCode::Unavailable, cause)
    }

    fn describe_fault(&self, node: u64) -> Option<String> {
        let reason = match self.nodes.get(&node)?.fault.as_ref()? {
            Fault::Silent => "it does not answer",
            Fault::Disconnected(reason) => reason,
            Fault::WrongNode => {
                "the node there is of another cluster, or was wiped; if the cluster was made anew, \
                 connect again"
            }
        };
        Some(format!("{} ({reason})", self.address(node)))
    }

    fn address(&self, node: u64) -> String {
        let address = self.map.member(node).map_or("a former member", |member| &member.address);
        address.escape_debug().to_string()
    }
}
