//! Items go through lists, sorted sets and a stream, to clients that block.
//!
//! Each is popped once or is still there, unless a pop's outcome is unknown. A stream's ids rise, and
//! its group gives each entry to one consumer. Once the faults are over, blocked clients of several
//! nodes are woken at once, and in the order that they came.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use ringkeep_routing::commit::Shards;

use super::blocked::Node;
use super::connection::{Connection, Form};
use super::value::Value;
use crate::history::ledger::Fate;
use crate::sim::{Checked, ms};

const LISTS: [&str; 2] = ["queue/a", "queue/b"];
const SORTED_SET: &str = "queue/z";
const STREAM: &str = "queue/x";
/// Of an item, so that a few dozen fill several pages.
const DIGITS: usize = 100;
const MAX_ITEMS: usize = 300;
/// A change of leader upsets the order of those who wait, so one trial proves nothing.
const TRIALS: usize = 4;

#[derive(Default)]
pub struct Queues {
    /// By number: its fate, and whether it is for the stream.
    pushed: Vec<(Fate, bool)>,
    popped: BTreeSet<usize>,
    /// Each may have taken an item.
    unknown_pops: usize,
    /// The consumer of each entry, by id.
    delivered: BTreeMap<String, String>,
    highest_id: (u64, u64),
    failed_trials: usize,
    has_passed_trial: bool,
    pub is_checked: bool,
}

/// The texts of a reply, in order.
fn texts(value: &Value) -> Vec<&str> {
    match value {
        Value::Text(text) => vec![text],
        Value::Array(all) => all.iter().flat_map(texts).collect(),
        Value::Nil | Value::Error(_) => Vec::new(),
    }
}

fn items(value: &Value) -> impl Iterator<Item = usize> {
    texts(value).into_iter().filter(|text| text.len() == DIGITS).flat_map(str::parse)
}

pub async fn work(connection: Connection) {
    let process = &connection.process;
    if connection.shared.borrow().queues.pushed.len() >= MAX_ITEMS {
        return;
    }
    if process.below(3) > 0 {
        for _ in 0..=process.below(3) {
            push(&connection).await;
        }
        return;
    }
    let (node, kind) = (Node::new(&connection), process.below(3));
    let client = |_| Box::pin(consume(&connection, &node, kind)) as _;
    node.serve((0..=process.below(2)).map(client).collect()).await;
}

async fn push(connection: &Connection) {
    let (kind, queues) = (connection.process.below(4), || connection.shared.borrow_mut());
    let (number, highest_id) = {
        let queues = &mut queues().queues;
        queues.pushed.push((Fate::Unknown, kind == 3));
        (queues.pushed.len() - 1, queues.highest_id)
    };
    let command = match kind {
        0 | 1 => format!("RPUSH {} {number:0DIGITS$}", LISTS[kind]),
        2 => format!("ZADD {SORTED_SET} {} {number:0DIGITS$}", number % 7),
        _ => format!("XADD {STREAM} * item {number:0DIGITS$}"),
    };
    let (fate, replies) = connection.run_one(connection.any_form(1), vec![command]).await;
    queues().queues.pushed[number].0 = fate;
    if let (3, [Value::Text(id)]) = (kind, &replies[..]) {
        let (ms, sequence) = id.split_once('-').expect("an id");
        let id = (ms.parse().expect("an id"), sequence.parse().expect("an id"));
        if id <= highest_id {
            connection.fail(format!("Redis: XADD gave {id:?} after {highest_id:?}"));
        }
        let queues = &mut queues().queues;
        queues.highest_id = id.max(queues.highest_id);
    }
}

async fn consume(connection: &Connection, node: &Node<'_>, kind: usize) {
    let command = match kind {
        0 => format!("BLPOP {} 0.3", LISTS.join(" ")),
        1 => format!("BZPOPMIN {SORTED_SET} 0.3"),
        _ => return read_in_group(connection, node).await,
    };
    // It stays counted if its client dies.
    connection.shared.borrow_mut().queues.unknown_pops += 1;
    let (fate, replies) = node.block(command).await.ended;
    connection.shared.borrow_mut().queues.unknown_pops -= usize::from(fate != Fate::Unknown);
    for item in replies.iter().flat_map(items) {
        if !connection.shared.borrow_mut().queues.popped.insert(item) {
            connection.fail(format!("Redis: item {item} was popped twice"));
        }
    }
}

async fn read_in_group(connection: &Connection, node: &Node<'_>) {
    let consumer = format!("c{}", connection.process.below(4));
    let read = format!("XREADGROUP GROUP g {consumer} COUNT 1 BLOCK 300 STREAMS {STREAM} >");
    let (fate, replies) = node.block(read).await.ended;
    if fate == Fate::Refused {
        connection
            .run_one(Form::Single, vec![format!("XGROUP CREATE {STREAM} g 0 MKSTREAM")])
            .await;
    }
    if let [_, id, ..] = Vec::from_iter(replies.iter().flat_map(texts))[..] {
        connection.process.count_path("entries_delivered");
        let other = connection.shared.borrow_mut().queues.delivered.insert(id.into(), consumer);
        other.inspect(|other| connection.fail(format!("Redis: entry {id} went to {other} too")));
    }
}

/// Takes the next step toward [`Queues::is_checked`].
pub async fn settle(connection: Connection) {
    if connection.shared.borrow().queues.has_passed_trial {
        return read_last(&connection).await;
    }
    let verdict = trial(&connection).await;
    let failed_trials = {
        let queues = &mut connection.shared.borrow_mut().queues;
        queues.failed_trials += usize::from(matches!(verdict, Some(Err(_))));
        queues.has_passed_trial = verdict == Some(Ok(()));
        queues.failed_trials
    };
    match verdict {
        Some(Ok(())) => connection.process.count_path("waiters_served_in_order"),
        Some(Err(violation)) if failed_trials >= TRIALS => connection.fail(violation),
        _ => {}
    }
}

/// Three nodes' clients wait for one list, which then gets an item at a time. `None` if a push failed.
async fn trial(connection: &Connection) -> Option<Checked> {
    let (process, served) = (&connection.process, &RefCell::new(BTreeMap::new()));
    let key = &format!("queue/{:x}", process.random());
    let nodes = [(); 3].map(|()| Node::new(connection));
    let waiting = nodes.iter().zip(0..).map(|(node, place)| {
        node.serve(vec![Box::pin(async move {
            process.sleep(ms(40 * place)).await;
            let own = node.block(format!("BLPOP {key} 4")).await;
            served.borrow_mut().insert(place as usize, own);
        })])
    });
    let pushing = async {
        let mut bounds = Vec::new();
        process.sleep(ms(400)).await;
        for item in 0..nodes.len() {
            let (began, push) = (process.now(), format!("RPUSH {key} {item:0DIGITS$}"));
            let (Fate::Committed { by }, _) = connection.run_one(Form::Single, vec![push]).await
            else {
                return None;
            };
            // Long before a poll would be made anew.
            bounds.push(by + ms(100) + 2 * (by - began));
            process.sleep(ms(150) + 4 * (by - began)).await;
        }
        Some(bounds)
    };
    let (bounds, _) =
        futures_util::future::join(pushing, futures_util::future::join_all(waiting)).await;
    let judge = |(place, bound)| {
        let own = &served.borrow()[&place];
        match (Vec::from_iter(own.ended.1.iter().flat_map(items)), own.woken_at) {
            (got, _) if got != [place] => Err(format!("Redis: waiter {place} got items {got:?}")),
            (_, Some(at)) if at > bound => Err(format!("Redis: waiter {place} was woken late")),
            _ => Ok(()),
        }
    };
    Some(bounds?.into_iter().enumerate().try_for_each(judge))
}

async fn read_last(connection: &Connection) {
    let mut reads = Vec::from(LISTS.map(|list| format!("LRANGE {list} 0 -1")));
    reads.extend([format!("ZRANGE {SORTED_SET} 0 -1"), format!("XRANGE {STREAM} - +")]);
    let has_group = !connection.shared.borrow().queues.delivered.is_empty();
    reads.extend(has_group.then(|| format!("XPENDING {STREAM} g - + {}", 2 * MAX_ITEMS)));
    if let (Fate::Committed { .. }, last) = connection.run_one(Form::Exec(Vec::new()), reads).await
    {
        let verdict = connection.shared.borrow().queues.check(&last);
        verdict.unwrap_or_else(|violation| connection.fail(format!("Redis: {violation}")));
        connection.shared.borrow_mut().queues.is_checked = true;
    }
}

impl Queues {
    fn check(&self, last: &[Value]) -> Checked {
        let mut counts = vec![0; self.pushed.len()];
        let left = last[..4].iter().flat_map(items);
        self.popped.iter().copied().chain(left).for_each(|item| counts[item] += 1);
        let mut lost = Vec::new();
        for (item, (&(fate, is_entry), count)) in self.pushed.iter().zip(counts).enumerate() {
            match (fate, count) {
                (Fate::Committed { .. }, 0) if !is_entry => lost.push(item),
                (Fate::Committed { .. }, 1) | (Fate::Refused, 0) | (Fate::Unknown, 0 | 1) => {}
                _ => return Err(format!("item {item}, {fate:?}, was found {count} times")),
            }
        }
        if lost.len() > self.unknown_pops {
            return Err(format!(
                "items {lost:?} are lost, with {} unknown pops",
                self.unknown_pops
            ));
        }
        let pending = last.get(4).map(texts).unwrap_or_default();
        for (id, consumer) in &self.delivered {
            if !pending.chunks(4).any(|own| own[0] == id && own[1] == consumer && own[3] == "1") {
                return Err(format!("entry {id} is not pending once, for {consumer}"));
            }
        }
        Ok(())
    }
}
