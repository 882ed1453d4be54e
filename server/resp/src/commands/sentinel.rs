//! `SENTINEL`: every port names the same healthy node as the master, whatever name it is asked for.
//!
//! Any node serves any key, so a client with an old answer loses nothing. The answer is one key in the
//! cluster, which is how nodes agree. It changes only when its node is gone, frozen or draining, and
//! nothing runs while no client asks or listens.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_commands::reply::{OK, Reply};
use ringkeep_proto::v1::{self, Error, ErrorCode, Level};
use tokio::time::sleep;

use super::client::name;
use super::cluster::{long_id, split_address};
use crate::call::{Answer, Call, error, integer, word};
use crate::context::ClientContext;
use crate::hub::By;
use crate::questions::Question;
use crate::{OWN_NAMESPACE, Shared, lock};

const MASTER_KEY: &str = "sentinel-master";
/// Its value is the names that `SENTINEL MONITOR` has added, with spaces between.
const NAMES_KEY: &str = "sentinel-names";
/// Some clients ask for all masters and pick theirs, so a name must be known to be found.
const USUAL_NAMES: [&str; 2] = ["mymaster", "ringkeep"];
const MAX_NAMES: usize = 64;
const SWITCH_CHANNEL: &str = "+switch-master";
/// For a view, and between the looks for subscribers.
const FRESH_FOR: Duration = Duration::from_millis(200);
/// Longer than an election.
const KEY_TIMEOUT: Duration = Duration::from_millis(1_500);

#[derive(Default)]
pub struct Sentinel {
    latest: tokio::sync::Mutex<Option<(Instant, Arc<View>)>>,
    /// Those that this node has been asked for.
    names: Mutex<BTreeSet<Bytes>>,
}

struct View {
    master: Node,
    epoch: u64,
    /// Those that want clients.
    nodes: Vec<Node>,
}

#[derive(Clone, PartialEq)]
struct Node {
    id: Bytes,
    host: String,
    port: u32,
}

/// This node's answer to [`Question::Address`].
pub async fn own_address(shared: &Shared) -> Vec<Bytes> {
    let host = &shared.host;
    let own = [long_id(host.node_id()), host.resp_address().into()].map(Bytes::from);
    if host.wants_clients().await { own.into() } else { Vec::new() }
}

/// Prefers another node to this one. If only the link between this node and the old master has
/// failed, both can then reach the new one, and do not take turns in replacing each other.
fn successor<'a>(nodes: &'a [Node], own_id: &[u8]) -> Option<&'a Node> {
    nodes.iter().min_by_key(|node| (node.id == own_id, &node.id))
}

async fn look(shared: &Shared, last: Option<&Node>) -> Result<View, Error> {
    let own_id = long_id(shared.host.node_id());
    let asked = shared.host.ask(Question::Address.encode());
    let (answers, stored) = tokio::join!(asked, shared.read_own(MASTER_KEY, KEY_TIMEOUT));
    let node = |answer: Vec<Bytes>| {
        let [id, address] = &answer[..] else { return None };
        let (host, port) = split_address(str::from_utf8(address).ok()?)?;
        Some(Node { id: id.clone(), host, port })
    };
    let nodes: Vec<_> = answers?.into_iter().filter_map(node).collect();
    let unavailable =
        || Error::new(ErrorCode::Unavailable, "no node that is ready can be reached from here");
    let next = successor(&nodes, own_id.as_bytes()).ok_or_else(unavailable)?;
    let find = |id: &Bytes| nodes.iter().find(|node| node.id == id);
    let chosen = match stored {
        Ok(record) if find(&record.value).is_none() => replace(shared, record, next).await.ok(),
        stored => stored.ok(),
    };
    let (master, epoch) = match chosen {
        Some(record) => (find(&record.value), record.version),
        // The key's shard is down, and others may serve. Nodes that reach each other still agree.
        None => {
            let first = || nodes.iter().min_by_key(|node| &node.id);
            (last.and_then(|last| find(&last.id)).or_else(first), 0)
        }
    };
    Ok(View { master: master.ok_or_else(unavailable)?.clone(), epoch, nodes })
}

/// Returns the key as this node, or one that was quicker, has left it.
async fn replace(shared: &Shared, old: v1::Record, next: &Node) -> Result<v1::Record, Error> {
    let put = v1::PutRequest {
        return_previous: true,
        ..put_own(MASTER_KEY, next.id.clone(), old.version)
    };
    let outcome = shared.host.client()?.with_timeout(KEY_TIMEOUT).forward(put.into()).await;
    let v1::PutResponse { applied, version, previous } = outcome.try_into()?;
    let own = v1::Record { value: next.id.clone(), version, ..Default::default() };
    Ok(previous.filter(|_| !applied).unwrap_or(own))
}

fn put_own(key: &'static str, value: Bytes, old_version: u64) -> v1::PutRequest {
    let (namespace, key) = (OWN_NAMESPACE.into(), key.into());
    let condition = Some(v1::Condition::version(old_version));
    v1::PutRequest { namespace, key, value, condition, ..Default::default() }
}

async fn view(shared: &Shared) -> Result<Arc<View>, Error> {
    let mut latest = shared.sentinel.latest.lock().await;
    if let Some((_, view)) = latest.as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
        return Ok(view.clone());
    }
    let last = latest.as_ref().map(|(_, view)| view.master.clone());
    let view = Arc::new(look(shared, last.as_ref()).await?);
    if let Some(old) = last.filter(|old| *old != view.master) {
        announce(shared, &old, &view.master);
    }
    Ok(latest.insert((Instant::now(), view)).1.clone())
}

fn announce(shared: &Shared, old: &Node, new: &Node) {
    let mut names = Vec::from_iter(lock(&shared.sentinel.names).iter().cloned());
    names.extend(names.is_empty().then(|| USUAL_NAMES[0].into()));
    for name in names.iter().map(|name| String::from_utf8_lossy(name)) {
        let old = format!("{name} {} {}", old.host, old.port);
        let switch = format!("{old} {} {}", new.host, new.port);
        for (channel, text) in [("+sdown", format!("master {old}")), (SWITCH_CHANNEL, switch)] {
            shared.hub.send((&channel.into(), &text.into()), false, |_| true);
        }
    }
}

/// Looks for a new master while a Sentinel's client listens. It never ends.
pub async fn keep_watching(shared: &Shared) {
    let (hub, [switch, down]) = (&shared.hub, [SWITCH_CHANNEL, "+sdown"].map(Bytes::from));
    loop {
        // A pattern that matches by chance is no Sentinel's client.
        let was_asked = !lock(&shared.sentinel.names).is_empty();
        if hub.subscribers(By::Channel, &switch) > 0
            || was_asked && hub.receivers(&switch, false) + hub.receivers(&down, false) > 0
        {
            let _ = view(shared).await;
        }
        sleep(FRESH_FOR).await;
    }
}

fn fields(node: &Node, name: &Bytes, flags: &str, more: Vec<(&'static str, String)>) -> Reply {
    let own = [
        ("name", name.clone().into()),
        ("ip", node.host.as_str().into()),
        ("port", node.port.to_string().into()),
        ("runid", node.id.clone().into()),
        ("flags", flags.into()),
    ];
    Reply::map(own.into_iter().chain(more.into_iter().map(|(name, text)| (name, text.into()))))
}

impl View {
    fn others(&self, shared: &Shared) -> impl Iterator<Item = &Node> {
        let own_id = long_id(shared.host.node_id());
        self.nodes.iter().filter(move |node| node.id != own_id)
    }

    fn master(&self, shared: &Shared, name: &Bytes) -> Reply {
        let more = vec![
            ("role-reported", "master".into()),
            ("config-epoch", self.epoch.to_string()),
            ("num-slaves", "0".into()),
            ("num-other-sentinels", self.others(shared).count().to_string()),
        ];
        fields(&self.master, name, "master", more)
    }
}

fn split_names(value: &Bytes) -> BTreeSet<Bytes> {
    let all = value.split(|&byte| byte == b' ').filter(|name| !name.is_empty());
    all.map(|name| value.slice_ref(name)).collect()
}

async fn edit_names(call: &Call, edit: impl Fn(&mut BTreeSet<Bytes>)) -> Answer {
    call.origin.permit(Level::Write, OWN_NAMESPACE)?;
    loop {
        let old = call.origin.shared.read_own(NAMES_KEY, KEY_TIMEOUT).await?;
        let mut names = split_names(&old.value);
        edit(&mut names);
        if names.len() > MAX_NAMES {
            return Err(error("there are 64 masters' names, which is the limit"));
        }
        let put = put_own(NAMES_KEY, Vec::from_iter(names).join(&b' ').into(), old.version);
        if call.send::<v1::PutResponse>(put).await?.applied {
            return Ok(OK);
        }
    }
}

pub fn sentinel(_: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let shared = &*call.origin.shared;
        let view_for = async |given: &Bytes| {
            let own = name("A master's name", given)?;
            {
                let mut names = lock(&shared.sentinel.names);
                if names.len() < MAX_NAMES {
                    names.insert(own);
                }
            }
            Answer::Ok(view(shared).await?)
        };
        match (&word(&call.args[1])[..], &call.args[2..]) {
            (b"GET-MASTER-ADDR-BY-NAME" | b"GET-PRIMARY-ADDR-BY-NAME", [name]) => {
                let Node { host, port, .. } = &view_for(name).await?.master;
                Ok(Reply::bulks([host.clone(), port.to_string()]))
            }
            (b"MASTER" | b"PRIMARY", [name]) => Ok(view_for(name).await?.master(shared, name)),
            (b"MASTERS" | b"PRIMARIES", []) => {
                let (view, added) =
                    tokio::join!(view(shared), shared.read_own(NAMES_KEY, KEY_TIMEOUT));
                let (view, mut names) = (view?, split_names(&added.unwrap_or_default().value));
                names.extend(USUAL_NAMES.map(Bytes::from));
                Ok(Reply::bulks(names.iter().map(|name| view.master(shared, name))))
            }
            // Clients then read from the master, whose reads are never stale.
            (b"REPLICAS" | b"SLAVES", [_]) => Ok(Reply::Array(Vec::new())),
            (b"SENTINELS", [name]) => {
                let show = |node: &Node| fields(node, &node.id, "sentinel", Vec::new());
                Ok(Reply::bulks(view_for(name).await?.others(shared).map(show)))
            }
            (b"MYID", []) => Ok(long_id(shared.host.node_id()).into()),
            (b"MONITOR", [given, rest @ ..])
                if matches!(rest, [] | [_, _, _])
                    && rest.iter().skip(1).all(|n| integer(n).is_some()) =>
            {
                let new = name("A master's name", given)?;
                edit_names(&call, |names| _ = names.insert(new.clone())).await
            }
            (b"REMOVE", [old]) => edit_names(&call, |names| _ = names.remove(old)).await,
            _ => Err(call.unknown_subcommand()),
        }
    })
}

/// Every node takes writes, and none has a stream of replication to give an offset in.
pub fn role(_: &mut ClientContext, _: &Call) -> Answer {
    Ok(Reply::Array(vec!["master".into(), 0u32.into(), Reply::Array(Vec::new())]))
}
