//! What one node's port asks of the others. A question is a word and its arguments, and one that a
//! release does not know gets an empty answer.

use std::sync::Weak;

use bytes::Bytes;
use ringkeep_commands::glob::Glob;
use ringkeep_node::Receiver;
use ringkeep_node::wire::Publication;

use crate::Shared;
use crate::hub::By;

const KINDS: [(By, &str); 3] =
    [(By::Channel, "channel"), (By::Pattern, "pattern"), (By::Shard, "shard")];

pub enum Question {
    /// Those with subscribers that match a pattern.
    Names(By, Bytes),
    /// How many each has, in decimal.
    Subscribers(By, Vec<Bytes>),
    /// The script with this SHA-1, if the node has it.
    Script(Bytes),
    KeepScript(Bytes),
    ForgetScripts,
}

/// Takes messages and questions for the port.
pub struct Answering(pub Weak<Shared>);

impl Question {
    pub fn encode(self) -> Vec<Bytes> {
        let kind = |by: By| Bytes::from(KINDS[by as usize].1);
        match self {
            Self::Names(by, pattern) => vec!["names".into(), kind(by), pattern],
            Self::Subscribers(by, names) => [vec!["subscribers".into(), kind(by)], names].concat(),
            Self::Script(sha) => vec!["script".into(), sha],
            Self::KeepScript(source) => vec!["keep-script".into(), source],
            Self::ForgetScripts => vec!["forget-scripts".into()],
        }
    }

    fn decode(words: &[Bytes]) -> Option<Self> {
        let by = |kind: &Bytes| KINDS.iter().find(|(_, word)| kind == word).map(|&(by, _)| by);
        Some(match (&words.first()?[..], &words[1..]) {
            (b"names", [kind, pattern]) => Self::Names(by(kind)?, pattern.clone()),
            (b"subscribers", [kind, names @ ..]) => Self::Subscribers(by(kind)?, names.into()),
            (b"script", [sha]) => Self::Script(sha.clone()),
            (b"keep-script", [source]) => Self::KeepScript(source.clone()),
            (b"forget-scripts", []) => Self::ForgetScripts,
            _ => return None,
        })
    }

    fn answer(self, Shared { hub, scripts, .. }: &Shared) -> Vec<Bytes> {
        match self {
            Self::Names(by, pattern) => return hub.names(by, &Glob(pattern)),
            Self::Subscribers(by, names) => {
                return names
                    .iter()
                    .map(|name| hub.subscribers(by, name).to_string().into())
                    .collect();
            }
            Self::Script(sha) => return Vec::from_iter(scripts.get(&sha)),
            Self::KeepScript(source) => scripts.insert(&source),
            Self::ForgetScripts => scripts.clear(),
        }
        Vec::new()
    }
}

impl Receiver for Answering {
    fn deliver(&self, publication: &Publication) -> u64 {
        self.0.upgrade().map_or(0, |shared| shared.hub.deliver(&shared.host, publication))
    }

    fn answer(&self, question: &[Bytes]) -> Vec<Bytes> {
        let both = Question::decode(question).zip(self.0.upgrade());
        both.map(|(question, shared)| question.answer(&shared)).unwrap_or_default()
    }
}
