//! `XREAD` and `XREADGROUP`, and what they wait for.

use std::ops::Range;

use bytes::Bytes;

use super::id::Id;
use super::progress::Progress;
use super::stream::{Consumer, Delivery, Group, Stream, no_group, show_entry};
use crate::call::{
    Answer, Call, error, every, integer, parse_integer, syntax_error, unknown_option, word,
};
use crate::dispatch::waiters::{Blocking, Line};
use crate::draft::Draft;
use crate::families::blocking::timeout_of_ms;
use crate::reply::Reply;

/// A read that finds nothing notes its consumer as seen only this often. Any such note is a change of
/// the key, which wakes the consumers that wait.
const SEEN_PRECISION_MS: u64 = 1_000;

#[derive(Default)]
struct Request<'a> {
    /// And the consumer.
    group: Option<(&'a Bytes, &'a Bytes)>,
    /// 0 for all.
    count: u64,
    block_ms: Option<i64>,
    needs_no_ack: bool,
    /// Where they are among the arguments. As many ids follow.
    keys: Range<usize>,
}

/// What is wanted of one stream.
enum Wanted {
    After(Id),
    New(Group),
    /// The consumer's own pending entries.
    PendingAfter(Group, Id),
}

/// None, unless the arguments are well formed.
pub fn keys(args: &[Bytes]) -> Range<usize> {
    Request::parse(args).map_or(0..0, |request| request.keys)
}

impl<'a> Request<'a> {
    fn parse(all: &'a [Bytes]) -> Answer<Self> {
        let (mut request, mut args) = (Self::default(), &all[1..]);
        while let [option, rest @ ..] = args {
            let mut taken = 1;
            match (&word(option)[..], rest) {
                (b"COUNT", [count, ..]) => request.count = parse_integer(count)?.max(0) as u64,
                (b"BLOCK", [ms, ..]) => {
                    let ms = integer(ms)
                        .ok_or_else(|| error("timeout is not an integer or out of range"))?;
                    request.block_ms = timeout_of_ms(ms as f64).map(|_| Some(ms))?;
                }
                (b"GROUP", [group, consumer, ..]) => {
                    (request.group, taken) = (Some((group, consumer)), 2)
                }
                (b"NOACK", _) => (request.needs_no_ack, taken) = (true, 0),
                (b"STREAMS", [_, ..]) if rest.len().is_multiple_of(2) => {
                    request.keys = all.len() - rest.len()..all.len() - rest.len() / 2;
                    return Ok(request);
                }
                (b"STREAMS", [_, ..]) => {
                    return Err(error("Unbalanced list of streams: each key needs an ID"));
                }
                _ => return Err(unknown_option(option)),
            }
            args = &rest[taken..];
        }
        Err(syntax_error())
    }

    fn of(call: &'a Call, has_group: bool) -> Answer<Self> {
        match Self::parse(&call.args)? {
            Self { group: None, .. } if has_group => {
                Err(error("Missing GROUP option for XREADGROUP"))
            }
            Self { group: Some(_), .. } | Self { needs_no_ack: true, .. } if !has_group => {
                Err(error(
                    "GROUP and NOACK are only supported by XREADGROUP. You called XREAD instead.",
                ))
            }
            request => Ok(request),
        }
    }

    fn wanted(&self, draft: &mut Draft, stream: &Stream, id: &[u8]) -> Answer<Wanted> {
        let group = |(name, _): (&Bytes, _)| {
            stream.group(draft, name)?.ok_or_else(|| no_group(stream.key(), name))
        };
        Ok(match (self.group.map(group).transpose()?, id) {
            (None, b"$") => Wanted::After(stream.summary.last_id()),
            // As in Valkey, there is none if the last that was added has been deleted.
            (None, b"+") => Wanted::After(Id(stream.summary.last_id().0.saturating_sub(1))),
            (None, b">") => {
                return Err(error("The > ID can be specified only when calling XREADGROUP"));
            }
            (None, _) => Wanted::After(Id::parse(id)?),
            (Some(_), b"$" | b"+") => {
                return Err(error("The $ and + IDs are meaningless in the context of XREADGROUP"));
            }
            (Some(group), b">") => Wanted::New(group),
            (Some(group), _) => Wanted::PendingAfter(group, Id::parse(id)?),
        })
    }

    fn most(&self) -> u64 {
        if self.count == 0 { u64::MAX } else { self.count }
    }

    fn after(&self, draft: &mut Draft, stream: &Stream, id: Id) -> Answer<Vec<(Id, Bytes)>> {
        id.next()
            .map_or(Ok(Vec::new()), |next| stream.first_entries(draft, next..=Id::MAX, self.most()))
    }

    /// `None` if the stream has nothing for the reply.
    fn serve(
        &self,
        draft: &mut Draft,
        stream: &mut Stream,
        id: &[u8],
    ) -> Answer<Option<Vec<Reply>>> {
        let entries = match self.wanted(draft, stream, id)? {
            Wanted::After(id) => self.after(draft, stream, id)?,
            Wanted::New(group) => self.deliver(draft, stream, group)?,
            Wanted::PendingAfter(group, id) => {
                return self.deliver_again(draft, stream, &group, id).map(Some);
            }
        };
        Ok((!entries.is_empty()).then(|| entries.into_iter().map(show_entry).collect()))
    }

    /// Creates the consumer if it is new.
    fn visit(
        &self,
        draft: &mut Draft,
        stream: &mut Stream,
        group: &Group,
        is_active: bool,
    ) -> Answer<Consumer> {
        let (name, now_ms) = (self.group.map_or(&[][..], |(_, name)| name), draft.now_ms());
        match stream.consumer(draft, group, name)? {
            Some(known)
                if !is_active && now_ms < known.seen_ms.saturating_add(SEEN_PRECISION_MS) =>
            {
                Ok(known)
            }
            known => {
                let mut consumer = known.unwrap_or_else(|| stream.new_consumer(draft));
                consumer.seen_ms = now_ms;
                consumer.active_ms = if is_active { Some(now_ms) } else { consumer.active_ms };
                stream.put_consumer(draft, group, name, &consumer).map(|()| consumer)
            }
        }
    }

    fn deliver(
        &self,
        draft: &mut Draft,
        stream: &mut Stream,
        mut group: Group,
    ) -> Answer<Vec<(Id, Bytes)>> {
        let entries = self.after(draft, stream, group.last_id())?;
        let consumer =
            self.visit(draft, stream, &group, !entries.is_empty() && !self.needs_no_ack)?;
        let Some((group_name, name)) = self.group.filter(|_| !entries.is_empty()) else {
            return Ok(entries);
        };
        let (progress, delivery) =
            (Progress::of(draft, stream)?, Delivery::to(name, &consumer, draft.now_ms(), 1));
        for &(id, _) in &entries {
            progress.advance(&mut group, id);
            if !self.needs_no_ack {
                stream.set_delivery(draft, &group, id, Some(&delivery))?;
            }
        }
        stream.put_group(draft, group_name, &group).map(|()| entries)
    }

    fn deliver_again(
        &self,
        draft: &mut Draft,
        stream: &mut Stream,
        group: &Group,
        after: Id,
    ) -> Answer<Vec<Reply>> {
        let consumer = self.visit(draft, stream, group, false)?;
        let Some(next) = after.next() else { return Ok(Vec::new()) };
        let pending = stream.pending(draft, group, Some(&consumer), next..=Id::MAX, self.most())?;
        let entries =
            stream.entries_by_id(draft, &Vec::from_iter(pending.iter().map(|(id, _)| *id)))?;
        let again = |((id, mut delivery), entry): ((Id, Delivery), _)| {
            let Some(packed) = entry else {
                return Ok(Reply::Array(vec![id.into(), Reply::NilArray]));
            };
            (delivery.at_ms, delivery.count) = (draft.now_ms(), delivery.count.saturating_add(1));
            stream.set_delivery(draft, group, id, Some(&delivery)).map(|_| show_entry((id, packed)))
        };
        pending.into_iter().zip(entries).map(again).collect()
    }
}

pub fn read(draft: &mut Draft, call: &Call, has_group: bool) -> Answer {
    let request = Request::of(call, has_group)?;
    every(request.keys.clone().map(|at| draft.head(&call.key(at))))?;
    // One may be named twice.
    let (mut streams, mut found) = (std::collections::BTreeMap::new(), Vec::new());
    for at in request.keys.clone() {
        let name = &call.args[at];
        let mut stream =
            streams.remove(name).map_or_else(|| Stream::load(draft, call.key(at)), Ok)?;
        if let Some(entries) =
            request.serve(draft, &mut stream, &call.args[at + request.keys.len()])?
        {
            found.extend([name.clone().into(), Reply::Array(entries)]);
        }
        streams.insert(name, stream);
    }
    // Loading has read the way to its summary, so no save can miss after another has written.
    streams.into_values().filter(Stream::exists).try_for_each(|stream| stream.save(draft))?;
    Ok(if found.is_empty() { Reply::NilArray } else { Reply::Keyed(found) })
}

pub fn blocks(call: &Call) -> Answer<Option<Blocking>> {
    let Request { group, block_ms: Some(ms), keys, .. } = Request::parse(&call.args)? else {
        return Ok(None);
    };
    let name = group.map(|(name, _)| [b"group ", &name[..]].concat().into());
    let ids = keys.clone().map(|at| (at, at + keys.len()));
    Ok(Some(Blocking {
        timeout: timeout_of_ms(ms as f64)?,
        lines: keys.clone().map(|at| Line { key: call.key(at), name: name.clone() }).collect(),
        latest_ids: ids.filter(|&(_, at)| group.is_none() && call.args[at] == "$").collect(),
        awaited_type: group.is_none().then_some("stream"),
    }))
}
