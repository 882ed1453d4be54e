//! A key's keyspace events are in its shard's changes exactly if its commands have taken effect: once,
//! and in order. The keys are fresh, so no one else has events for them.

use ringkeep_commands::events::Classes;
use ringkeep_proto::v1::{Filter, ReadChangesRequest, ReadChangesResponse};
use ringkeep_routing::commit::Shards;

use super::NAMESPACE;
use super::connection::Connection;
use crate::history::ledger::Fate;

const EVENTS: &str = "new rpush expire";

async fn read_changes(
    connection: &Connection,
    key: &str,
    after_position: Option<u64>,
) -> Option<ReadChangesResponse> {
    let filters =
        vec![Filter { namespace: NAMESPACE.into(), key: key.to_owned().into(), prefix: false }];
    let request = ReadChangesRequest { filters, after_position, for_near_cache: true };
    connection.call_directly(key, request.into()).await.1?.try_into().ok()
}

/// `None` if the shard cannot say.
async fn events_since(connection: &Connection, key: &str, mut position: u64) -> Option<String> {
    let (end, mut names) = (read_changes(connection, key, None).await?.latest_position, Vec::new());
    while position < end {
        let response = read_changes(connection, key, Some(position)).await?;
        if response.position < response.dropped_position {
            return None;
        }
        position = response.position;
        names.extend(
            response.changes.into_iter().filter_map(|change| Some(change.key_events?.names)),
        );
    }
    Some(names.join(" "))
}

pub async fn work(mut connection: Connection) {
    connection.classes = Classes::parse(b"KAn").expect("these are classes");
    let (mut keys, mut commands) = (Vec::new(), Vec::new());
    for _ in 0..=connection.process.below(2) {
        let key = format!("event/{:x}", connection.process.random());
        let Some(start) = read_changes(&connection, &key, None).await else { return };
        commands.extend([format!("RPUSH {key} 1"), format!("PEXPIRE {key} 3000")]);
        keys.push((key, start.latest_position));
    }
    let (fate, _) = connection.run_one(connection.any_form(commands.len()), commands).await;
    for (key, start) in keys {
        // A read waits for a transaction that has committed, and is not yet applied here.
        let read = connection.run_one(connection.any_form(1), vec![format!("LLEN {key}")]).await;
        let (Fate::Committed { .. }, Some(events)) =
            (read.0, events_since(&connection, &key, start).await)
        else {
            continue;
        };
        let is_right = match fate {
            Fate::Committed { .. } => events == EVENTS,
            Fate::Refused => events.is_empty(),
            _ => events.is_empty() || events == EVENTS,
        };
        connection.process.count_path("redis_events_checked");
        if !is_right {
            connection.fail(format!(
                "Redis: commands that were {fate:?} gave {key} the events {events:?}"
            ));
        }
    }
}
