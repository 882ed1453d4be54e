//! Bloom filters. They are those of the gRPC API, so they are apart from the keys, and do not grow.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_proto::limits::MAX_BLOOM_ITEMS;
use ringkeep_proto::v1;

use crate::call::{Answer, Call, at_least, error, unknown_option, word};
use crate::session::Session;
use ringkeep_commands::reply::{OK, Reply};

/// Of a filter that an add creates. Only the pages that have a bit set are stored.
const DEFAULT_SHAPE: (u64, f64) = (1_000_000, 0.01);

async fn add_items(
    call: &Call,
    items: &[Bytes],
    (initial_capacity, initial_error_rate): (u64, f64),
) -> Answer<v1::AddToBloomResponse> {
    let (namespace, name, items) = (call.namespace(), call.args[1].clone(), items.to_vec());
    let add = v1::AddToBloomRequest {
        namespace,
        name,
        items,
        build: 0,
        initial_capacity,
        initial_error_rate,
    };
    call.send(add).await
}

async fn test_items(call: &Call, items: &[Bytes]) -> Answer<v1::TestBloomResponse> {
    let test = v1::TestBloomRequest {
        namespace: call.namespace(),
        name: call.args[1].clone(),
        items: items.to_vec(),
    };
    call.send(test).await
}

pub fn reserve(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let rate = str::from_utf8(&call.args[2]).ok().and_then(|text| text.parse().ok());
        let (rate, capacity) = (
            rate.ok_or_else(|| error("bad error rate"))?,
            at_least(1, &call.args[3], "bad capacity")?,
        );
        if let Some(other) = call.args[4..].iter().find(|option| word(option) != b"NONSCALING") {
            return Err(unknown_option(other));
        }
        if add_items(&call, &[], (capacity, rate)).await?.created {
            Ok(OK)
        } else {
            Err(error("item exists"))
        }
    })
}

/// Whether each item was new.
async fn add_all(call: &Call) -> Answer<Vec<bool>> {
    let mut answers = Vec::new();
    for items in call.args[2..].chunks(MAX_BLOOM_ITEMS) {
        answers.extend(add_items(call, items, DEFAULT_SHAPE).await?.added);
    }
    Ok(answers)
}

/// Whether each item may be there.
async fn test_all(call: &Call) -> Answer<Vec<bool>> {
    let mut answers = Vec::new();
    for items in call.args[2..].chunks(MAX_BLOOM_ITEMS) {
        let v1::TestBloomResponse { absent, info } = test_items(call, items).await?;
        answers.extend(absent.into_iter().map(|is_absent| info.is_some() && !is_absent));
    }
    Ok(answers)
}

pub fn add(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move { Ok(add_all(&call).await?.pop().into()) })
}

pub fn madd(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move { add_all(&call).await.map(Reply::bulks) })
}

pub fn exists(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move { Ok(test_all(&call).await?.pop().into()) })
}

pub fn mexists(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move { test_all(&call).await.map(Reply::bulks) })
}

pub fn info(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let v1::BloomInfo { capacity, error_rate, items, bytes, .. } =
            test_items(&call, &[]).await?.info.ok_or_else(|| error("not found"))?;
        let fields: [(&[u8], _, Reply); _] = [
            (b"CAPACITY", "Capacity", capacity.into()),
            (b"SIZE", "Size", bytes.into()),
            (b"FILTERS", "Number of filters", 1u32.into()),
            (b"ITEMS", "Number of items inserted", items.into()),
            (b"ERROR", "Error rate", error_rate.to_string().into()),
            (b"EXPANSION", "Expansion rate", Reply::Nil),
        ];
        match &call.args[2..] {
            [] => Ok(Reply::Map(
                fields
                    .into_iter()
                    .flat_map(|(_, name, value)| [Reply::status(name), value])
                    .collect(),
            )),
            [one] => fields
                .into_iter()
                .find(|(option, ..)| **option == word(one))
                .map(|(.., value)| value)
                .ok_or_else(|| unknown_option(one)),
            _ => Err(call.wrong_arity()),
        }
    })
}

pub fn delete(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let delete =
            v1::DeleteBloomRequest { namespace: call.namespace(), name: call.args[1].clone() };
        let v1::DeleteBloomResponse { deleted } = call.send(delete).await?;
        Ok(deleted.into())
    })
}
