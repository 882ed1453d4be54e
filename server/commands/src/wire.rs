//! How units travel to a leader, and their replies back. A reply is logged with its unit's effects,
//! so its tags are never changed or reused.

use bytes::{Bytes, BytesMut};
use prost::Message;
use ringkeep_proto::internal::UnitRequest;

use crate::call::Call;
use crate::draft::Key;
use crate::events::Classes;
use crate::reply::Reply;
use crate::table::{Named, Run};
use crate::{Unit, Watched};

#[derive(Message)]
struct Units {
    #[prost(message, repeated, tag = "1")]
    units: Vec<WireUnit>,
    #[prost(bool, tag = "2")]
    is_resp3: bool,
    /// Each once, and only those that are no argument. The leader may not have them.
    #[prost(bytes = "bytes", repeated, tag = "3")]
    scripts: Vec<Bytes>,
}

#[derive(Message)]
struct WireUnit {
    #[prost(message, repeated, tag = "1")]
    calls: Vec<WireCall>,
    #[prost(bool, tag = "2")]
    is_exec: bool,
    #[prost(message, repeated, tag = "3")]
    watched: Vec<WireWatched>,
}

#[derive(Message)]
struct WireCall {
    #[prost(string, tag = "1")]
    namespace: String,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    args: Vec<Bytes>,
    /// Its place among the scripts.
    #[prost(uint32, optional, tag = "3")]
    script: Option<u32>,
    #[prost(uint32, tag = "4")]
    classes: u32,
}

#[derive(Message)]
struct WireWatched {
    #[prost(string, tag = "1")]
    namespace: String,
    #[prost(bytes = "bytes", tag = "2")]
    key: Bytes,
    #[prost(uint64, tag = "3")]
    version: u64,
}

/// None at all means that the leader has not run the units.
#[derive(Message)]
struct Replies {
    #[prost(message, repeated, tag = "1")]
    replies: Vec<WireReply>,
}

#[derive(Message)]
struct WireReply {
    /// In RESP.
    #[prost(bytes = "bytes", repeated, tag = "1")]
    parts: Vec<Bytes>,
    /// The parts are the replies of an `EXEC`, among which the port may put others.
    #[prost(bool, tag = "2")]
    is_exec: bool,
}

/// `key` is one of theirs.
pub fn encode_units(units: &[Unit], key: Key, is_resp3: bool) -> UnitRequest {
    let mut scripts = Vec::<Bytes>::new();
    let mut call = |call: &Call| {
        let is_argument = matches!(call.command.run, Run::Script(Named::Source));
        let script = call.script.as_ref().filter(|_| !is_argument).map(|script| {
            let known = scripts.iter().position(|known| std::ptr::eq(&known[..], &script[..]));
            scripts.extend(known.is_none().then(|| script.clone()));
            known.unwrap_or(scripts.len() - 1) as u32
        });
        WireCall {
            namespace: call.namespace(),
            args: call.args.clone(),
            script,
            classes: call.classes.0,
        }
    };
    let watched = |Watched { key, version, .. }: &Watched| WireWatched {
        namespace: key.namespace.to_string(),
        key: key.name.clone(),
        version: *version,
    };
    let unit = |unit: &Unit| WireUnit {
        calls: unit.calls().iter().map(&mut call).collect(),
        is_exec: matches!(unit, Unit::Exec { .. }),
        watched: unit.watched().iter().map(watched).collect(),
    };
    let wire_units = units.iter().map(unit).collect();
    UnitRequest {
        namespace: key.namespace.to_string(),
        key: key.name,
        body: Units { units: wire_units, is_resp3, scripts }.encode_to_vec().into(),
        only_reads: units.iter().all(Unit::only_reads),
        is_repeat: false,
    }
}

/// The units, and whether their replies are for RESP3. `None` if this release cannot run them.
pub fn decode_units(body: Bytes) -> Option<(Vec<Unit>, bool)> {
    let Units { units, is_resp3, scripts } = Units::decode(body).ok()?;
    let call = |WireCall { namespace, args, script, classes }| {
        let mut call = Call::new(args, namespace.into(), None).ok()?;
        call.classes = Classes(classes);
        call.script = match call.command.run {
            Run::Script(Named::Source) => Some(call.args[1].clone()),
            _ => script.and_then(|at| scripts.get(at as usize).cloned()),
        };
        Some(call)
    };
    let watched = |WireWatched { namespace, key, version }| {
        Watched::new(Key { namespace: namespace.into(), name: key }, version, None)
    };
    let unit = |unit: WireUnit| {
        let mut calls = unit.calls.into_iter().map(call);
        Some(match unit.is_exec {
            true => Unit::Exec {
                calls: calls.collect::<Option<_>>()?,
                watched: unit.watched.into_iter().map(watched).collect(),
            },
            false => Unit::Single(calls.next()??),
        })
    };
    Some((units.into_iter().map(unit).collect::<Option<_>>()?, is_resp3))
}

pub fn encode_replies(units: &[Unit], replies: &[Reply], is_resp3: bool) -> Bytes {
    let mut buffer = BytesMut::with_capacity(replies.iter().map(Reply::size).sum());
    let mut encode = |reply: &Reply| {
        reply.encode(&mut buffer, is_resp3);
        buffer.split().freeze()
    };
    let reply = |(unit, reply): (&Unit, &Reply)| match (unit, reply) {
        (Unit::Exec { .. }, Reply::Array(all)) => {
            WireReply { parts: all.iter().map(&mut encode).collect(), is_exec: true }
        }
        _ => WireReply { parts: vec![encode(reply)], is_exec: false },
    };
    Replies { replies: units.iter().zip(replies).map(reply).collect() }.encode_to_vec().into()
}

pub fn decode_replies(body: Bytes) -> Option<Vec<Reply>> {
    let reply = |WireReply { parts, is_exec }| {
        let mut parts = parts.into_iter().map(Reply::Encoded);
        if is_exec { Some(Reply::Array(parts.collect())) } else { parts.next() }
    };
    Replies::decode(body).ok()?.replies.into_iter().map(reply).collect()
}
