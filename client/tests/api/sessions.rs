//! Web sessions, through `tower-sessions`' own `Session`, one for each request.

use std::sync::Arc;

use anyhow::Result;
use ringkeep_client::{Policy, Sessions};
use tower_sessions::cookie::time::Duration;
use tower_sessions::session::Id;
use tower_sessions::{Expiry, Session};

use crate::{HOUR, eventually, start};

/// A request that has loaded its session.
async fn request(store: &Sessions, id: Option<Id>) -> Result<Session> {
    let session =
        Session::new(id, Arc::new(store.clone()), Some(Expiry::OnInactivity(Duration::hours(2))));
    session.get_value("user_id").await?;
    Ok(session)
}

async fn log_in(store: &Sessions, user: u64) -> Result<Option<Id>> {
    let session = request(store, None).await?;
    session.cycle_id().await?;
    session.insert("user_id", user).await?;
    session.save().await?;
    Ok(session.id())
}

async fn user(store: &Sessions, id: Option<Id>) -> Result<Option<u64>> {
    Ok(request(store, id).await?.get("user_id").await?)
}

#[tokio::test]
async fn no_request_in_flight_undoes_a_logout() -> Result<()> {
    let (_cluster, client) = start().await;
    let (store, other_instance) = (Sessions::new(&client), Sessions::new(&client));
    for logout in ["flush", "remove", "everywhere"] {
        for in_flight in ["touch", "change", "rotate after", "rotate around", "rotate before"] {
            let id = log_in(&store, 7).await?;
            let (slow, leaving) = (request(&store, id).await?, request(&other_instance, id).await?);
            if logout == "remove" && in_flight.starts_with("rotate") {
                continue;
            }
            match in_flight {
                "change" => slow.insert("cart", 1).await?,
                "rotate around" | "rotate before" => slow.cycle_id().await?,
                _ => {}
            }
            if in_flight == "rotate before" {
                slow.save().await?;
                assert_eq!(
                    (user(&store, id).await?, user(&store, slow.id()).await?),
                    (None, Some(7))
                );
            }
            match logout {
                "flush" => leaving.flush().await?,
                "remove" => {
                    leaving.remove_value("user_id").await?;
                    leaving.save().await?;
                }
                _ => other_instance.log_out_everywhere(7).await?,
            }
            if in_flight == "rotate after" {
                slow.cycle_id().await?;
            }
            for _ in 0..2 {
                slow.save().await?;
            }
            assert_eq!(
                (user(&store, id).await?, user(&store, slow.id()).await?),
                (None, None),
                "{logout}, {in_flight}"
            );
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_logout_that_arrives_after_a_rotation_ends_the_new_id_if_it_flushes_before_it_reads()
-> Result<()> {
    let (_cluster, client) = start().await;
    let store = Sessions::new(&client);
    let id = log_in(&store, 7).await?;
    let rotating = request(&store, id).await?;
    rotating.cycle_id().await?;
    rotating.save().await?;
    assert_eq!((user(&store, id).await?, user(&store, rotating.id()).await?), (None, Some(7)));
    Session::new(id, Arc::new(store.clone()), None).flush().await?;
    assert_eq!(user(&store, rotating.id()).await?, None);
    Ok(())
}

#[tokio::test]
async fn a_session_slides_expires_and_ends_only_with_its_own_user() -> Result<()> {
    let (_cluster, client) = start().await;
    let store = Sessions::new(&client);
    let [phone, laptop, neighbour] =
        [log_in(&store, 1).await?, log_in(&store, 1).await?, log_in(&store, 2).await?];
    client.set_namespace("sessions", Policy::Store, Some(1)).await?;
    store.log_out_everywhere(1).await?;
    client.set_namespace("sessions", Policy::Store, None).await?;
    let again = log_in(&store, 1).await?;
    let mut users = Vec::new();
    for id in [phone, laptop, neighbour, again] {
        users.push(user(&store, id).await?);
    }
    assert_eq!(users, [None, None, Some(2), Some(1)]);

    // A request that changes nothing extends the session, and keeps what another wrote.
    let (reading, writing) = (request(&store, again).await?, request(&store, again).await?);
    writing.insert("cart", "🛒").await?;
    writing.save().await?;
    reading.set_expiry(Some(Expiry::OnInactivity(Duration::hours(9))));
    reading.save().await?;
    assert!(
        client.with_namespace("sessions").ttl(format!("session:{{{}}}", again.unwrap())).await?
            > Some(8 * HOUR)
    );
    assert_eq!(request(&store, again).await?.get("cart").await?, Some("🛒".to_owned()));

    reading.set_expiry(Some(Expiry::OnInactivity(Duration::milliseconds(200))));
    reading.save().await?;
    Ok(eventually(async || Ok(user(&store, again).await.unwrap().is_none())).await?)
}
