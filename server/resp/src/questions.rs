//! What one node's port asks of the others. A question is a word and its arguments, and one that a
//! release does not know gets an empty answer.

use std::sync::Weak;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_commands::glob::Glob;
use ringkeep_node::Receiver;
use ringkeep_node::wire::Publication;
use ringkeep_proto::v1::CommandStats;

use crate::call::integer;
use crate::commands::client::list::{self, Action};
use crate::commands::sentinel;
use crate::hub::By;
use crate::{Shared, notifications};

/// A node that takes a second to answer is taken for down.
const PLACE_TIMEOUT: Duration = Duration::from_millis(300);

const KINDS: [(By, &str); 3] =
    [(By::Channel, "channel"), (By::Pattern, "pattern"), (By::Shard, "shard")];

const ACTIONS: [(Action, &str); 4] = [
    (Action::List, "list"),
    (Action::Kill, "kill"),
    (Action::Unblock, "unblock"),
    (Action::UnblockWithError, "unblock-with-error"),
];

pub enum Question {
    /// Those with subscribers that match a pattern.
    Names(By, Bytes),
    /// How many each has, in decimal.
    Subscribers(By, Vec<Bytes>),
    /// The script with this SHA-1, if the node has it.
    Script(Bytes),
    KeepScript(Bytes),
    ForgetScripts,
    /// Takes `notify-keyspace-events` at this version, and answers once its subscribers will hear.
    Notify(u64, Bytes),
    /// With the filters of `CLIENT LIST`.
    Clients(Action, Vec<Bytes>),
    /// The node's id and Redis address, if it wants clients.
    Address,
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
            Self::Notify(version, text) => vec!["notify".into(), version.to_string().into(), text],
            Self::Clients(action, filters) => {
                [vec!["clients".into(), ACTIONS[action as usize].1.into()], filters].concat()
            }
            Self::Address => vec!["address".into()],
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
            (b"notify", [version, text]) => Self::Notify(integer(version)? as u64, text.clone()),
            (b"clients", [action, filters @ ..]) => {
                Self::Clients(ACTIONS.iter().find(|(_, word)| action == word)?.0, filters.into())
            }
            (b"address", []) => Self::Address,
            _ => return None,
        })
    }

    async fn answer(self, shared @ Shared { hub, scripts, .. }: &Shared) -> Vec<Bytes> {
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
            Self::Notify(version, text) => {
                if version > 0 {
                    notifications::adopt(shared, version, &text);
                }
                shared.changes.until_placed_within(PLACE_TIMEOUT).await;
            }
            Self::Clients(action, filters) => return list::act(shared, action, &filters),
            Self::Address => return sentinel::own_address(shared).await,
        }
        Vec::new()
    }
}

impl Receiver for Answering {
    fn deliver(&self, publication: &Publication) -> u64 {
        self.0.upgrade().map_or(0, |shared| shared.hub.deliver(&shared.host, publication))
    }

    fn answer(&self, question: &[Bytes]) -> BoxFuture<'static, Vec<Bytes>> {
        let both = Question::decode(question).zip(self.0.upgrade());
        Box::pin(async move {
            let Some((question, shared)) = both else { return Vec::new() };
            question.answer(&shared).await
        })
    }

    fn command_stats(&self) -> Vec<CommandStats> {
        self.0.upgrade().map(|shared| shared.stats.commands()).unwrap_or_default()
    }
}
