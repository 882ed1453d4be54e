//! What must hold between releases: old entries keep their meaning, and new ones are never mistaken.

use bytes::{Buf, Bytes};
use prost::Message;
use ringkeep_proto::FEATURE_LEVEL;
use ringkeep_proto::v1::*;

use super::{Replica, latest};
use crate::format::layout::CLIENTS;
use crate::{Command, Fault};

/// Random entries of every feature, as release 0.1.0 applied them. Each is its length (u32), its
/// data, and the CRC-32 of the table and the outcomes that it left there.
const LEVEL_1_LOG: &[u8] = include_bytes!("level-1.log");

#[test]
fn entries_of_level_1_store_and_answer_byte_for_byte_what_the_first_release_did() {
    let (mut log, mut replica, mut index) = (Bytes::from(LEVEL_1_LOG), Replica::default(), 0);
    while log.has_remaining() {
        let length = log.get_u32_le() as usize;
        let entry = log.split_to(length);
        let command = Command::from_entry(entry.clone()).unwrap();
        assert_eq!(command.to_entry(), entry);
        let (outcomes, mut crc) = (replica.apply(&command), crc32fast::Hasher::new());
        replica.save().iter().flat_map(<[_; 2]>::from).for_each(|bytes| crc.update(bytes));
        outcomes.iter().for_each(|outcome| crc.update(&outcome.encode_to_vec()));
        assert_eq!(crc.finalize(), log.get_u32_le(), "entry {index}: {command:?}");
        index += 1;
    }
    assert!(index > 600);
}

#[test]
fn an_entry_of_a_later_level_is_neither_applied_nor_taken_for_damage() {
    let entry = Command { feature_level: FEATURE_LEVEL + 1, ..Default::default() }.to_entry();
    assert!(Command::is_intact(&entry));
    let fault = Command::from_entry(entry.into()).unwrap_err();
    assert!(
        matches!(fault, Fault::NewerLevel(_)) && fault.to_string().contains("upgrade this node")
    );

    let entry = latest().to_entry();
    let passes_in_first_release = entry[..4] == crc32fast::hash(&entry[4..]).to_le_bytes();
    assert!(!passes_in_first_release);
}

#[test]
fn a_refusal_is_stored_without_its_words_once_the_level_has_risen() {
    let mut replica = Replica::default();
    replica.write(&Command::default(), PutRequest { value: "x".into(), ..Default::default() });
    // The level stays, though a new leader may not have heard of it yet.
    for (command, keeps_words) in
        [(Command::default(), true), (latest(), false), (Command::default(), false)]
    {
        let first = replica.write(&command, IncrementRequest::default());
        replica.restart();
        let stored = replica.tagged(CLIENTS).next().unwrap().1;
        assert_eq!(stored.windows(7).any(|word| word == b"integer"), keeps_words);
        let again = replica.repeat(&command, IncrementRequest::default());
        for refusal in [first, again].map(|outcome| outcome.error().cloned().unwrap()) {
            assert_eq!(refusal.code(), ErrorCode::NotAnInteger);
            assert!(refusal.message.contains("not a 64-bit integer"));
        }
    }
}
