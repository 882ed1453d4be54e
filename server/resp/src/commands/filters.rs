//! The `BF.` commands, outside `MULTI` and scripts. A filter of the gRPC API comes before a key of its
//! name. Those are apart from the keys, and do not grow. At feature level 1 there is no other kind.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_commands::Unit;
use ringkeep_commands::families::filters::{Facts, parse_error_rate};
use ringkeep_commands::reply::{OK, Reply};
use ringkeep_proto::limits::MAX_BLOOM_ITEMS;
use ringkeep_proto::v1;
use ringkeep_routing::router::Patience;

use crate::call::{Answer, Call, at_least, error, parse_id, unknown_option, word};
use crate::context::ClientContext;
use crate::units;

/// Of a filter that an add creates at level 1. Only the pages that have a bit set are stored.
const DEFAULT_SHAPE: (u64, f64) = (1_000_000, 0.01);

/// Runs `named` if the command is for a filter of the gRPC API, with what is known of that.
async fn route(
    context: &ClientContext,
    call: &Call,
    named: impl AsyncFnOnce(Option<v1::BloomInfo>) -> Answer,
) -> Answer {
    let (shared, info) = (&call.origin.shared, test_items(call, &[]).await?.info);
    if info.is_some() || shared.host.feature_level() < 2 {
        return named(info).await;
    }
    let (units, patience) = (vec![Unit::Single(call.bare.clone())], call.patience.clone());
    let patience = patience.unwrap_or_else(Patience::endless);
    Ok(units::run(shared, units, context.is_resp3, &patience).await.replies.swap_remove(0))
}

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

pub fn reserve(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        route(context, &call, async |_| {
            let rate = parse_error_rate(&call.args[2])?;
            let capacity = at_least(1, &call.args[3], "bad capacity")?;
            if let Some(other) = call.args[4..].iter().find(|one| word(one) != b"NONSCALING") {
                return Err(unknown_option(other));
            }
            let is_new = add_items(&call, &[], (capacity, rate)).await?.created;
            if is_new { Ok(OK) } else { Err(error("item exists")) }
        })
        .await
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

pub fn add(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        route(context, &call, async |_| Ok(add_all(&call).await?.pop().into())).await
    })
}

pub fn madd(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        route(context, &call, async |_| add_all(&call).await.map(Reply::bulks)).await
    })
}

pub fn exists(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        route(context, &call, async |_| Ok(test_all(&call).await?.pop().into())).await
    })
}

pub fn mexists(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        route(context, &call, async |_| test_all(&call).await.map(Reply::bulks)).await
    })
}

pub fn card(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        route(context, &call, async |info| Ok(info.map_or(0, |info| info.items).into())).await
    })
}

pub fn info(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        route(context, &call, async |info| {
            let v1::BloomInfo { capacity, error_rate, items, bytes, .. } =
                info.ok_or_else(|| error("not found"))?;
            Facts { capacity, bytes, layers: 1, items, error_rate, expansion: None }.reply_to(&call)
        })
        .await
    })
}

pub fn delete(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        route(context, &call, async |_| {
            let (namespace, name) = (call.namespace(), call.args[1].clone());
            let v1::DeleteBloomResponse { deleted } =
                call.send(v1::DeleteBloomRequest { namespace, name }).await?;
            Ok(deleted.into())
        })
        .await
    })
}

/// `RK.FILTER`: a filter of the gRPC API that guards a database. It calls nothing absent until it is built.
pub fn guard(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let (namespace, name) = (call.namespace(), call.args[2].clone());
        let build_of = |text: &[u8]| {
            parse_id(text, "that is no build; give the first item of the reply to START")
        };
        match (&word(&call.args[1])[..], &call.args[3..]) {
            (b"START", [capacity, rate]) => {
                let (capacity, error_rate) =
                    (at_least(1, capacity, "bad capacity")?, parse_error_rate(rate)?);
                let start = v1::StartBloomBuildRequest {
                    namespace,
                    name,
                    capacity,
                    error_rate,
                    needs_vouching: false,
                };
                let v1::StartBloomBuildResponse { build, quiet_ms } = call.send(start).await?;
                let quiet_ms = quiet_ms.min(u32::MAX.into());
                Ok(Reply::Array(vec![build.to_string().into(), quiet_ms.into()]))
            }
            (b"ADD", [build, items @ ..]) => {
                let (build, items) = (build_of(build)?, items.to_vec());
                let add =
                    v1::AddToBloomRequest { namespace, name, items, build, ..Default::default() };
                call.send::<v1::AddToBloomResponse>(add).await.map(|_| OK)
            }
            (b"FINISH", [build]) => {
                let finish =
                    v1::FinishBloomBuildRequest { namespace, name, build: build_of(build)? };
                call.send::<v1::FinishBloomBuildResponse>(finish).await.map(|_| OK)
            }
            (b"TEST", items @ [_]) => {
                let test = v1::TestBloomRequest { namespace, name, items: items.to_vec() };
                Ok((call.send::<v1::TestBloomResponse>(test).await?.absent != [true]).into())
            }
            _ => Err(call.unknown_subcommand()),
        }
    })
}
