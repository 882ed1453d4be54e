//! `XINFO`.

use bytes::Bytes;

use super::progress::Progress;
use super::stream::{ALL_IDS, Consumer, Group, Stream, no_group, show_entry};
use crate::call::{Answer, Call, error, every, parse_integer, word};
use crate::draft::Draft;
use crate::reply::Reply;

const DEFAULT_COUNT: u64 = 10;

pub fn xinfo(draft: &mut Draft, call: &Call) -> Answer {
    let stream = Some(Stream::load(draft, call.key(2))?).filter(Stream::exists);
    let stream = &stream.ok_or_else(|| error("no such key"))?;
    let count = match (&word(&call.args[1])[..], &call.args[3..]) {
        (b"GROUPS", _) => return groups(draft, stream),
        (b"CONSUMERS", [name]) => return consumers(draft, stream, name),
        (_, []) => None,
        (_, [full]) if word(full) == b"FULL" => Some(DEFAULT_COUNT),
        (_, [full, option, count]) if word(full) == b"FULL" && word(option) == b"COUNT" => {
            Some(match parse_integer(count)? {
                ..0 => DEFAULT_COUNT,
                0 => u64::MAX,
                count => count as u64,
            })
        }
        _ => return Err(call.unknown_subcommand()),
    };
    let (summary, groups) = (&stream.summary, stream.groups(draft)?);
    // Clients expect the two counts of Valkey's tree. Ours has pages.
    let mut fields = vec![
        ("length", stream.len(draft)?.into()),
        ("radix-tree-keys", stream.page_count().into()),
        ("radix-tree-nodes", stream.page_count().into()),
        ("last-generated-id", summary.last_id().into()),
        ("max-deleted-entry-id", summary.max_deleted_id().into()),
        ("entries-added", summary.entries_added.into()),
        ("recorded-first-entry-id", stream.first_id(draft)?.unwrap_or_default().into()),
    ];
    let mut entries =
        stream.first_entries(draft, ALL_IDS, count.unwrap_or(1))?.into_iter().map(show_entry);
    match count {
        None => fields.extend([
            ("groups", groups.len().into()),
            ("first-entry", entries.next().into()),
            ("last-entry", stream.last_entry(draft)?.map(show_entry).into()),
        ]),
        Some(count) => {
            let groups =
                every(groups.into_iter().map(|group| full_group(draft, stream, group, count)))?;
            fields.extend([("entries", Reply::bulks(entries)), ("groups", Reply::Array(groups))]);
        }
    }
    Ok(Reply::map(fields))
}

fn progress_of(
    draft: &mut Draft,
    stream: &Stream,
    group: &Group,
) -> Answer<[(&'static str, Reply); 3]> {
    Ok([
        ("last-delivered-id", group.last_id().into()),
        ("entries-read", group.entries_read.into()),
        ("lag", Progress::of(draft, stream)?.lag(group).into()),
    ])
}

fn groups(draft: &mut Draft, stream: &Stream) -> Answer {
    let all = stream.groups(draft)?.into_iter().map(|(name, group)| {
        let counts = [
            ("name", name.into()),
            ("consumers", stream.consumers(draft, &group)?.len().into()),
            ("pending", stream.pending_count(draft, &group, None)?.into()),
        ];
        Ok(Reply::map(counts.into_iter().chain(progress_of(draft, stream, &group)?)))
    });
    every(all).map(Reply::Array)
}

fn consumers(draft: &mut Draft, stream: &Stream, name: &Bytes) -> Answer {
    let (group, now_ms) =
        (stream.group(draft, name)?.ok_or_else(|| no_group(stream.key(), name))?, draft.now_ms());
    let all = stream.consumers(draft, &group)?.into_iter().map(|(name, consumer)| {
        Ok(Reply::map([
            ("name", name.into()),
            ("pending", stream.pending_count(draft, &group, Some(&consumer))?.into()),
            ("idle", now_ms.saturating_sub(consumer.seen_ms).into()),
            (
                "inactive",
                consumer.active_ms.map_or(-1, |at_ms| now_ms.saturating_sub(at_ms) as i64).into(),
            ),
        ]))
    });
    every(all).map(Reply::Array)
}

fn full_group(
    draft: &mut Draft,
    stream: &Stream,
    (name, group): (Bytes, Group),
    count: u64,
) -> Answer {
    let pending = |draft: &mut Draft, of: Option<&Consumer>| {
        let all =
            stream.pending(draft, &group, of, ALL_IDS, count)?.into_iter().map(|(id, delivery)| {
                let owner = of.is_none().then(|| delivery.consumer.into());
                Reply::bulks(
                    [id.into()]
                        .into_iter()
                        .chain(owner)
                        .chain::<[Reply; 2]>([delivery.at_ms.into(), delivery.count.into()]),
                )
            });
        Answer::Ok([
            ("pel-count", stream.pending_count(draft, &group, of)?.into()),
            ("pending", Reply::bulks(all)),
        ])
    };
    let consumers = every(stream.consumers(draft, &group)?.into_iter().map(|(name, consumer)| {
        let times = [
            ("name", name.into()),
            ("seen-time", consumer.seen_ms.into()),
            ("active-time", consumer.active_ms.map_or(-1, |at_ms| at_ms as i64).into()),
        ];
        Ok(Reply::map(times.into_iter().chain(pending(draft, Some(&consumer))?)))
    }))?;
    let fields = [("name", name.into())].into_iter().chain(progress_of(draft, stream, &group)?);
    Ok(Reply::map(
        fields.chain(pending(draft, None)?).chain([("consumers", Reply::Array(consumers))]),
    ))
}
