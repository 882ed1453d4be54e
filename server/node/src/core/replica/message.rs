//! Converts between our messages and the `raft` crate's, whose own encoding is never used. The
//! crate panics on input that no correct peer sends, so everything is checked on the way in.

use raft::eraftpb::{Entry, Message, MessageType, Snapshot};
use ringkeep_proto::checksum;
use ringkeep_shard::Command;

use crate::core::TrafficClass;
use crate::wire::{self, Kind, RaftMessage};

/// Far above any real term or index, and far enough below 2^64 that no sum overflows.
pub const MAX_NUMBER: u64 = 1 << 56;
const MAX_CONTEXT_BYTES: usize = 32;

const KINDS: [(Kind, MessageType); 10] = [
    (Kind::Append, MessageType::MsgAppend),
    (Kind::AppendResponse, MessageType::MsgAppendResponse),
    (Kind::Heartbeat, MessageType::MsgHeartbeat),
    (Kind::HeartbeatResponse, MessageType::MsgHeartbeatResponse),
    (Kind::PreVote, MessageType::MsgRequestPreVote),
    (Kind::PreVoteResponse, MessageType::MsgRequestPreVoteResponse),
    (Kind::Vote, MessageType::MsgRequestVote),
    (Kind::VoteResponse, MessageType::MsgRequestVoteResponse),
    (Kind::TimeoutNow, MessageType::MsgTimeoutNow),
    (Kind::Snapshot, MessageType::MsgSnapshot),
];

impl RaftMessage {
    pub(in crate::core) fn class(&self) -> TrafficClass {
        match self.kind() {
            // Responses too: they then share a packet with the entries going the same way.
            Kind::Append | Kind::AppendResponse => TrafficClass::Bulk,
            // The meta group's offer holds the whole map.
            Kind::Snapshot if self.group == ringkeep_proto::META_GROUP => TrafficClass::Bulk,
            _ => TrafficClass::Control,
        }
    }

    pub(in crate::core) fn is_from_leader(&self) -> bool {
        matches!(self.kind(), Kind::Append | Kind::Heartbeat | Kind::Snapshot)
    }

    pub(in crate::core) fn entry_bytes(&self) -> usize {
        self.entries.iter().map(|entry| entry.data.len()).sum()
    }

    /// Whether a correct peer could have sent this, whatever state we are in.
    pub(in crate::core) fn is_well_formed(&self) -> bool {
        let numbers =
            [self.term, self.index, self.log_term, self.commit, self.commit_term, self.reject_hint];
        let terms = self.entries.iter().map(|entry| entry.term);
        let fits_kind = match self.kind() {
            Kind::Unspecified => false,
            Kind::Append => {
                (self.index == 0) == (self.log_term == 0)
                    && [self.log_term.max(1)]
                        .into_iter()
                        .chain(terms)
                        .chain([self.term])
                        .is_sorted()
                    && self.entries.iter().all(is_intact)
            }
            Kind::Snapshot => self.offered().is_some_and(|checkpoint| {
                (1..MAX_NUMBER).contains(&checkpoint.index)
                    && (1..=self.term).contains(&checkpoint.term)
                    && checkpoint.roster.as_ref().is_some_and(wire::Roster::is_well_formed)
            }),
            _ => true,
        };
        fits_kind
            && self.term > 0
            && numbers.iter().all(|&number| number < MAX_NUMBER)
            && self.context.len() <= MAX_CONTEXT_BYTES
    }

    pub(in crate::core) fn offered(&self) -> Option<&wire::Checkpoint> {
        self.offer.as_ref()?.checkpoint.as_ref()
    }

    /// The message must be [well formed](Self::is_well_formed).
    pub(in crate::core) fn into_raft(self) -> Message {
        let (_, msg_type) = KINDS.into_iter().find(|(kind, _)| *kind == self.kind()).expect("kind");
        let entries = (self.index + 1..).zip(self.entries).map(|(i, entry)| raft_entry(i, entry));
        Message {
            msg_type,
            from: self.from,
            to: self.to,
            term: self.term,
            index: self.index,
            log_term: self.log_term,
            entries: entries.collect(),
            commit: self.commit,
            commit_term: self.commit_term,
            reject: self.reject,
            reject_hint: self.reject_hint,
            // Copied, since a slice would keep the whole batch's buffer alive.
            context: self.context.to_vec().into(),
            snapshot: self.offer.as_ref().map(|offer| raft_snapshot(offer, self.to)).into(),
            ..Default::default()
        }
    }

    /// `None` for what is never sent. A snapshot message still lacks its offer.
    pub(in crate::core) fn from_raft(group: u32, message: Message) -> Option<Self> {
        let (kind, _) = KINDS.into_iter().find(|(_, ty)| *ty == message.msg_type)?;
        Some(Self {
            group,
            kind: kind.into(),
            from: message.from,
            to: message.to,
            term: message.term,
            index: message.index,
            log_term: message.log_term,
            entries: message.entries.into_iter().map(wire_entry).collect(),
            commit: message.commit,
            commit_term: message.commit_term,
            reject: message.reject,
            reject_hint: message.reject_hint,
            context: message.context,
            offer: None,
        })
    }
}

pub fn raft_entry(index: u64, entry: wire::Entry) -> Entry {
    // Raft takes it for an ordinary entry, and leaves its context alone.
    Entry {
        index,
        term: entry.term,
        data: entry.data,
        context: entry.config_change,
        ..Default::default()
    }
}

pub fn wire_entry(entry: Entry) -> wire::Entry {
    wire::Entry { term: entry.term, data: entry.data, config_change: entry.context }
}

fn is_intact(entry: &wire::Entry) -> bool {
    let is_sound =
        |config_change: wire::ConfigChange| config_change.roster.is_none_or(|r| r.is_well_formed());
    Command::is_intact(&entry.data)
        && (entry.config_change.is_empty()
            || checksum::decode(&entry.config_change).is_some_and(is_sound))
}

/// Only the metadata: the contents are pulled separately.
pub fn raft_snapshot(offer: &wire::Offer, to: u64) -> Snapshot {
    let mut snapshot = Snapshot::default();
    if let Some(checkpoint) = &offer.checkpoint {
        let metadata = snapshot.mut_metadata();
        (metadata.index, metadata.term) = (checkpoint.index, checkpoint.term);
        metadata.set_conf_state(checkpoint.roster.clone().unwrap_or_default().conf_state(to));
    }
    snapshot
}
