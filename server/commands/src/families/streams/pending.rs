//! Entries that a group has delivered and that are not acknowledged: listing, claiming and ending them.

use std::ops::RangeInclusive;

use bytes::Bytes;

use super::id::Id;
use super::stream::{ALL_IDS, Consumer, Delivery, Group, Stream, no_group, show_entry};
use super::{load, parse_ids};
use crate::call::{
    Answer, Call, error, integer, parse_integer, syntax_error, unknown_option, word,
};
use crate::draft::Draft;
use crate::reply::Reply;

const DEFAULT_CLAIMS: u64 = 100;
/// `XAUTOCLAIM` looks at this many for each that it may claim.
const TRIES_PER_CLAIM: u64 = 10;
const MAX_CLAIMS: i64 = i64::MAX / 16;
const FIRST_LISTED: u64 = 128;

fn load_group(draft: &mut Draft, call: &Call) -> Answer<(Stream, Group)> {
    let stream = load(draft, call)?;
    let group =
        stream.group(draft, &call.args[2])?.ok_or_else(|| no_group(stream.key(), &call.args[2]))?;
    Ok((stream, group))
}

fn parse_ms(text: &[u8]) -> Answer<u64> {
    parse_integer(text).map(|ms| ms.max(0) as u64)
}

pub fn xack(draft: &mut Draft, call: &Call) -> Answer {
    let mut stream = load(draft, call)?;
    let Some(group) = stream.group(draft, &call.args[2])? else { return Ok(0u64.into()) };
    let (ids, mut count) = (parse_ids(&call.args[3..])?, 0);
    stream.deliveries(draft, &group, &ids)?;
    for id in ids {
        count += u64::from(stream.set_delivery(draft, &group, id, None)?);
    }
    stream.save(draft).map(|()| count.into())
}

pub fn xpending(draft: &mut Draft, call: &Call) -> Answer {
    let (min_idle_ms, rest) = match &call.args[3..] {
        [] => {
            return load_group(draft, call)
                .and_then(|(stream, group)| summary(draft, &stream, &group));
        }
        [option, ms, rest @ ..] if word(option) == b"IDLE" => (parse_ms(ms)?, rest),
        rest => (0, rest),
    };
    let ([start, end, count, names @ ..], ..=9) = (rest, call.args.len()) else {
        return Err(syntax_error());
    };
    let (count, ids) = (parse_ms(count)?, Id::parse_start(start)?..=Id::parse_end(end)?);
    let (stream, group) = load_group(draft, call)?;
    let consumer =
        match names.first().map(|name| stream.consumer(draft, &group, name)).transpose()? {
            Some(None) => return Ok(Reply::Array(Vec::new())),
            found => found.flatten(),
        };
    let (now_ms, mut listed) =
        (draft.now_ms(), if min_idle_ms == 0 { count } else { FIRST_LISTED });
    let idle_ms = |delivery: &Delivery| now_ms.saturating_sub(delivery.at_ms);
    // It reads more and more, until enough are idle.
    let found = loop {
        let mut found = stream.pending(draft, &group, consumer.as_ref(), ids.clone(), listed)?;
        let has_all = (found.len() as u64) < listed;
        found.retain(|(_, delivery)| idle_ms(delivery) >= min_idle_ms);
        if has_all || found.len() as u64 >= count {
            break found;
        }
        listed = listed.saturating_mul(4);
    };
    Ok(Reply::bulks(found.into_iter().take(count as usize).map(|(id, delivery)| {
        let idle_ms = idle_ms(&delivery).into();
        Reply::Array(vec![id.into(), delivery.consumer.into(), idle_ms, delivery.count.into()])
    })))
}

fn summary(draft: &mut Draft, stream: &Stream, group: &Group) -> Answer {
    let first = stream.pending(draft, group, None, ALL_IDS, 1)?.pop().map(|(id, _)| id);
    let mut owners = Vec::new();
    for (name, consumer) in stream.consumers(draft, group)? {
        let count = stream.pending_count(draft, group, Some(&consumer))?;
        owners
            .extend((count > 0).then(|| Reply::Array(vec![name.into(), count.to_string().into()])));
    }
    Ok(Reply::Array(vec![
        stream.pending_count(draft, group, None)?.into(),
        first.into(),
        stream.last_pending_id(draft, group)?.into(),
        if owners.is_empty() { Reply::NilArray } else { Reply::Array(owners) },
    ]))
}

/// One consumer takes entries over.
struct Claiming<'a> {
    stream: Stream,
    group: Group,
    name: &'a Bytes,
    consumer: Consumer,
    min_idle_ms: u64,
    delivered_at_ms: u64,
    count: Option<u64>,
    gives_only_ids: bool,
    claimed: Vec<Reply>,
}

impl<'a> Claiming<'a> {
    fn new(draft: &mut Draft, call: &'a Call) -> Answer<Self> {
        let ((mut stream, group), name, now_ms) =
            (load_group(draft, call)?, &call.args[3], draft.now_ms());
        let mut consumer =
            stream.consumer(draft, &group, name)?.unwrap_or_else(|| stream.new_consumer(draft));
        consumer.seen_ms = now_ms;
        let (min_idle_ms, count, gives_only_ids, claimed) =
            (parse_ms(&call.args[4])?, None, false, Vec::new());
        Ok(Self {
            stream,
            group,
            name,
            consumer,
            min_idle_ms,
            delivered_at_ms: now_ms,
            count,
            gives_only_ids,
            claimed,
        })
    }

    /// `old` is `None` for an entry that was not pending. One that has been deleted is pending no longer.
    fn claim(
        &mut self,
        draft: &mut Draft,
        id: Id,
        entry: Option<Bytes>,
        old: Option<Delivery>,
    ) -> Answer<()> {
        let Some(packed) = entry else {
            return self.stream.set_delivery(draft, &self.group, id, None).map(drop);
        };
        if old
            .as_ref()
            .is_some_and(|old| draft.now_ms().saturating_sub(old.at_ms) < self.min_idle_ms)
        {
            return Ok(());
        }
        let count = old.map_or(1, |old| old.count).saturating_add((!self.gives_only_ids).into());
        let delivery = Delivery::to(
            self.name,
            &self.consumer,
            self.delivered_at_ms,
            self.count.unwrap_or(count),
        );
        self.stream.set_delivery(draft, &self.group, id, Some(&delivery))?;
        self.consumer.active_ms = Some(draft.now_ms());
        self.claimed.push(if self.gives_only_ids { id.into() } else { show_entry((id, packed)) });
        Ok(())
    }

    fn finish(mut self, draft: &mut Draft) -> Answer {
        self.stream.put_consumer(draft, &self.group, self.name, &self.consumer)?;
        self.stream.save(draft).map(|()| Reply::Array(self.claimed))
    }
}

pub fn xclaim(draft: &mut Draft, call: &Call) -> Answer {
    let mut claiming = Claiming::new(draft, call)?;
    let ids: Vec<_> = call.args[5..].iter().map_while(|text| Id::parse(text).ok()).collect();
    let (mut args, now_ms) = (call.args[5 + ids.len()..].iter(), draft.now_ms() as i64);
    let (mut is_forced, mut at_ms, mut last_id) = (false, now_ms, Id::MIN);
    while let Some(option) = args.next() {
        let mut value = || args.next().ok_or_else(|| unknown_option(option));
        match &word(option)[..] {
            b"FORCE" => is_forced = true,
            b"JUSTID" => claiming.gives_only_ids = true,
            b"IDLE" => at_ms = now_ms.wrapping_sub(parse_integer(value()?)?),
            b"TIME" => at_ms = parse_integer(value()?)?,
            b"RETRYCOUNT" => claiming.count = parse_integer(value()?)?.try_into().ok(),
            b"LASTID" => last_id = Id::parse(value()?)?,
            _ => return Err(unknown_option(option)),
        }
    }
    claiming.delivered_at_ms = if (0..now_ms).contains(&at_ms) { at_ms } else { now_ms } as u64;
    if last_id > claiming.group.last_id() {
        claiming.group.set_last_id(last_id);
        claiming.stream.put_group(draft, &call.args[2], &claiming.group)?;
    }
    claiming.stream.deliveries(draft, &claiming.group, &ids)?;
    for (&id, entry) in ids.iter().zip(claiming.stream.entries_by_id(draft, &ids)?) {
        // Read again, since an id may be named twice.
        let old = claiming.stream.deliveries(draft, &claiming.group, &[id])?.pop().flatten();
        if old.is_some() || is_forced {
            claiming.claim(draft, id, entry, old)?;
        }
    }
    claiming.finish(draft)
}

pub fn xautoclaim(draft: &mut Draft, call: &Call) -> Answer {
    parse_ms(&call.args[4])?;
    let ids: RangeInclusive<Id> = Id::parse_start(&call.args[5])?..=Id::MAX;
    let (mut most, mut gives_only_ids, mut args) = (DEFAULT_CLAIMS, false, call.args[6..].iter());
    while let Some(option) = args.next() {
        match &word(option)[..] {
            b"JUSTID" => gives_only_ids = true,
            b"COUNT" => {
                let count = integer(args.next().ok_or_else(syntax_error)?)
                    .filter(|n| (1..=MAX_CLAIMS).contains(n));
                most = count.ok_or_else(|| error("COUNT must be > 0"))? as u64;
            }
            _ => return Err(unknown_option(option)),
        }
    }
    let mut claiming = Claiming { gives_only_ids, ..Claiming::new(draft, call)? };
    let tries = most * TRIES_PER_CLAIM;
    let pending = claiming.stream.pending(draft, &claiming.group, None, ids, tries + 1)?;
    let (now_ms, min_idle_ms) = (draft.now_ms(), claiming.min_idle_ms);
    // It gets no further than where enough are idle.
    let mut idle = 0;
    let is_reached = |(_, old): &&(Id, Delivery)| {
        let is_reached = idle < most;
        idle += u64::from(now_ms.saturating_sub(old.at_ms) >= min_idle_ms);
        is_reached
    };
    let reached: Vec<_> =
        pending.iter().take(tries as usize).take_while(is_reached).map(|(id, _)| *id).collect();
    claiming.stream.deliveries(draft, &claiming.group, &reached)?;
    let (mut pending, mut deleted) = (pending.into_iter(), Vec::new());
    for entry in claiming.stream.entries_by_id(draft, &reached)? {
        let has_room = ((claiming.claimed.len() + deleted.len()) as u64) < most;
        let Some((id, old)) = has_room.then(|| pending.next()).flatten() else { break };
        deleted.extend(entry.is_none().then_some(id));
        claiming.claim(draft, id, entry, Some(old))?;
    }
    let next = pending.next().map_or(Id::MIN, |(id, _)| id);
    Ok(Reply::Array(vec![next.into(), claiming.finish(draft)?, Reply::bulks(deleted)]))
}
