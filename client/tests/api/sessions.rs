//! Web sessions, through `tower-sessions`' own `Session`, one for each request.

use std::sync::Arc;

use anyhow::Result;
use ringkeep_client::{ErrorCode, Policy, Sessions};
use serde_json::{Value, json};
use tower_sessions::cookie::time::Duration;
use tower_sessions::session::Id;
use tower_sessions::{Expiry, Session, SessionStore};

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

async fn rotate(store: &Sessions, id: Option<Id>) -> Result<Option<Id>> {
    let session = request(store, id).await?;
    session.cycle_id().await?;
    session.save().await?;
    Ok(session.id())
}

/// The application's fields, as a request with this id sees them.
async fn fields(store: &Sessions, id: Option<Id>) -> Result<Value> {
    let mut data = store.load(&id.unwrap()).await?.map(|record| record.data).unwrap_or_default();
    data.remove("ringkeep.origin");
    Ok(Value::from_iter(data))
}

#[tokio::test]
async fn no_request_in_flight_undoes_a_logout() -> Result<()> {
    let (_cluster, client) = start().await;
    let (store, other_instance) = (Sessions::new(&client), Sessions::new(&client));
    let mut cases = Vec::new();
    for logout in ["everywhere", "flush", "remove"] {
        for in_flight in ["touch", "change", "rotate after", "rotate around", "rotate before"] {
            // Each has its own user, whom no other case logs out.
            let own_user = cases.len() as u64;
            let id = log_in(&store, own_user).await?;
            let (slow, leaving) = (request(&store, id).await?, request(&other_instance, id).await?);
            match in_flight {
                "change" => slow.insert("cart", 1).await?,
                "rotate around" | "rotate before" => slow.cycle_id().await?,
                _ => {}
            }
            if in_flight == "rotate before" {
                slow.save().await?;
                assert_eq!(
                    (user(&store, id).await?, user(&store, slow.id()).await?),
                    (None, Some(own_user))
                );
            }
            match logout {
                "flush" => leaving.flush().await?,
                "remove" => {
                    leaving.remove_value("user_id").await?;
                    leaving.save().await?;
                }
                _ => other_instance.log_out_everywhere(own_user).await?,
            }
            if in_flight == "rotate after" {
                slow.cycle_id().await?;
            }
            for _ in 0..2 {
                slow.save().await?;
            }
            cases.push((logout, in_flight, id, slow.id()));
        }
    }
    // Together at the end, since a load waits a while on an id that has just been deleted.
    for (logout, in_flight, old, new) in cases {
        let users = (user(&store, old).await?, user(&store, new).await?);
        assert_eq!(users, (None, None), "{logout}, {in_flight}");
    }
    Ok(())
}

#[tokio::test]
async fn an_id_stays_ended_when_its_logout_leaves_a_message() -> Result<()> {
    let (_cluster, client) = start().await;
    let store = Sessions::new(&client);
    for has_read in [true, false] {
        let id = log_in(&store, 7).await?;
        let (saving, rotating) = (request(&store, id).await?, request(&store, id).await?);
        let leaving = match has_read {
            true => request(&store, id).await?,
            false => Session::new(id, Arc::new(store.clone()), None),
        };
        leaving.flush().await?;
        leaving.insert("flash", "Goodbye").await?;
        leaving.save().await?;
        saving.insert("cart", 1).await?;
        saving.save().await?;
        rotating.cycle_id().await?;
        rotating.save().await?;
        assert_eq!(
            (store.load(&id.unwrap()).await?, user(&store, rotating.id()).await?),
            (None, None)
        );
        assert_eq!(fields(&store, leaving.id()).await?, json!({"flash": "Goodbye"}));
    }

    // Nor does a request bring an id back by taking away the user who was logged out.
    let id = log_in(&store, 7).await?;
    let slow = request(&store, id).await?;
    store.log_out_everywhere(7).await?;
    slow.remove_value("user_id").await?;
    slow.save().await?;
    assert_eq!(store.load(&id.unwrap()).await?, None);
    Ok(())
}

#[tokio::test]
async fn a_logout_that_arrives_after_a_rotation_ends_the_new_id() -> Result<()> {
    let (_cluster, client) = start().await;
    let store = Sessions::new(&client);
    for (has_read, rotations) in [(false, 1), (true, 1), (true, 3)] {
        let old = log_in(&store, 7).await?;
        let mut new = old;
        for _ in 0..rotations {
            new = rotate(&store, new).await?;
        }
        // Other requests with the old id see nothing, and change nothing.
        let late = request(&store, old).await?;
        late.insert("user_id", 8).await?;
        late.save().await?;
        late.cycle_id().await?;
        late.save().await?;
        assert_eq!(fields(&store, old).await?, json!({}));
        assert_eq!((user(&store, new).await?, user(&store, late.id()).await?), (Some(7), Some(8)));

        match has_read {
            true => request(&store, old).await?.flush().await?,
            false => Session::new(old, Arc::new(store.clone()), None).flush().await?,
        }
        assert_eq!(store.load(&old.unwrap()).await?, None);
        assert_eq!(user(&store, new).await?, None);
    }

    // The logout arrives before the rotation is saved, and that is soon, or only after it.
    for is_saved_soon in [true, false] {
        let old = log_in(&store, 7).await?;
        let rotating = request(&store, old).await?;
        rotating.cycle_id().await?;
        let log_out = async { anyhow::Ok(request(&store, old).await?.flush().await?) };
        if is_saved_soon {
            tokio::try_join!(log_out, async { Ok(rotating.save().await?) })?;
        } else {
            log_out.await?;
            rotating.save().await?;
        }
        assert_eq!(user(&store, rotating.id()).await?, None);
    }
    Ok(())
}

#[tokio::test]
async fn requests_that_overlap_keep_each_others_fields_and_a_login_may_be_sent_twice() -> Result<()>
{
    let (_cluster, client) = start().await;
    let store = Sessions::new(&client);
    let visitor = request(&store, None).await?;
    visitor.insert("token", 1).await?;
    visitor.insert("flash", "Hello").await?;
    visitor.save().await?;
    let id = visitor.id();

    let (first, second) = (request(&store, id).await?, request(&store, id).await?);
    first.insert("cart", 2).await?;
    first.remove_value("flash").await?;
    first.save().await?;
    second.insert("theme", "dark").await?;
    for _ in 0..2 {
        second.save().await?;
    }
    assert_eq!(fields(&store, id).await?, json!({"token": 1, "cart": 2, "theme": "dark"}));

    // A request can take back what it has saved.
    let undoing = request(&store, id).await?;
    for cart in [3, 2] {
        undoing.insert("cart", cart).await?;
        undoing.save().await?;
    }
    assert_eq!(fields(&store, id).await?["cart"], 2);

    let clicks = [request(&store, id).await?, request(&store, id).await?];
    for click in &clicks {
        click.cycle_id().await?;
        click.insert("user_id", 7).await?;
        click.save().await?;
    }
    let id = clicks[1].id();
    assert_eq!(user(&store, id).await?, Some(7));

    // What was meant for one user does not reach the next.
    let (before, switching, after) =
        (request(&store, id).await?, request(&store, id).await?, request(&store, id).await?);
    for (session, field) in [(&before, "role"), (&switching, "user_id"), (&after, "level")] {
        session.insert(field, 8).await?;
        session.save().await?;
    }
    assert_eq!(
        fields(&store, id).await?,
        json!({"token": 1, "cart": 2, "theme": "dark", "user_id": 8})
    );
    assert_eq!(user(&store, rotate(&store, id).await?).await?, Some(8));
    Ok(())
}

#[tokio::test]
async fn a_user_may_be_nested_and_a_user_field_that_cannot_work_is_an_error() -> Result<()> {
    let (_cluster, client) = start().await;
    let save = async |store: &Sessions, field: &str, value: Value| {
        let session = request(store, None).await?;
        session.insert(field, value).await?;
        session.save().await?;
        anyhow::Ok(session.id())
    };
    let store = Sessions::new(&client);
    store.log_out_everywhere("no one has logged in").await?;
    let unseen = save(&store, "account", json!({"id": 7})).await?;
    store.log_out_everywhere(8).await?;
    let error = store.log_out_everywhere(7).await.unwrap_err();
    assert!(
        error.code() == ErrorCode::InvalidArgument && error.to_string().contains("\"account.id\""),
        "{error}"
    );
    assert_eq!(fields(&store.clone().user_field("account.id"), unseen).await?, json!({}));

    save(&store, "axum-login.data", json!({"user_id": {"Local": 7}, "auth_hash": [1]})).await?;
    let error = store.log_out_everywhere("local-7").await.unwrap_err();
    assert!(error.to_string().contains("neither a string nor a number"), "{error}");
    for value in [json!({"id": 7}), json!([7]), json!(true)] {
        let error = save(&store, "user_id", value).await.unwrap_err();
        assert!(error.to_string().contains("neither a string nor a number"), "{error}");
    }
    let too_deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    assert!(save(&store, "tree", too_deep).await.is_err());

    for (user_field, field, value) in [
        ("account.id", "account", json!({"id": 7})),
        ("my.app.user.id", "my.app", json!({"user": {"id": "7"}})),
        ("admins", "admins", json!({"user_id": 7, "auth_hash": [1]})),
        ("number", "number", json!(7.0)),
    ] {
        let store = store.clone().user_field(user_field);
        let id = save(&store, field, value).await?;
        assert!(store.load(&id.unwrap()).await?.is_some(), "{user_field}");
        store.log_out_everywhere(7).await?;
        assert_eq!(store.load(&id.unwrap()).await?, None, "{user_field}");
    }
    Ok(())
}

#[tokio::test]
async fn what_release_0_1_0_stored_is_read_and_can_be_ended() -> Result<()> {
    let (_cluster, client) = start().await;
    let (store, raw) = (Sessions::new(&client), client.with_namespace("sessions"));
    let put = async |id: Id, data: &Value, login: Value| {
        let stored = json!({"data": data, "login": login, "writer": 5});
        raw.put(format!("session:{{{id}}}"), stored.to_string()).ttl(HOUR).await.map(|_| Some(id))
    };
    let version = raw.put("user:1", "").await?.version;
    let (flat, login) = (json!({"user_id": 1}), json!({"user": "1", "version": version}));
    let id = put(Id::default(), &flat, login.clone()).await?;
    let id = rotate(&store, id).await?.unwrap();
    let stored: Value =
        serde_json::from_slice(&raw.get(format!("session:{{{id}}}")).await?.unwrap().value)?;
    assert!(
        stored["data"] == flat && stored["login"] == login && stored["writer"].is_u64(),
        "{stored}"
    );

    // It makes an id again to leave a message after a logout.
    let rotating = request(&store, Some(id)).await?;
    store.delete(&id).await?;
    put(id, &json!({"flash": "Goodbye"}), Value::Null).await?;
    rotating.cycle_id().await?;
    rotating.save().await?;
    assert_eq!(user(&store, rotating.id()).await?, None);

    // It gives `axum-login`'s sessions no login.
    let nested = |user: u64| json!({"axum-login.data": {"user_id": user, "auth_hash": [1]}});
    let neighbour = put(Id::default(), &nested(9), Value::Null).await?;
    for (user, budget) in [(2, None), (3, Some(1))] {
        let idle = put(Id::default(), &nested(user), Value::Null).await?;
        let rotated = rotate(&store, put(Id::default(), &nested(user), Value::Null).await?).await?;
        assert_eq!(fields(&store, rotated).await?, nested(user));
        let slow = request(&store, rotated).await?;
        client.set_namespace("sessions", Policy::Store, budget).await?;
        store.log_out_everywhere(user).await?;
        client.set_namespace("sessions", Policy::Store, None).await?;
        slow.cycle_id().await?;
        slow.save().await?;
        for id in [idle, slow.id()].map(Option::unwrap) {
            assert_eq!(store.load(&id).await?, None);
            assert_eq!(raw.get(format!("session:{{{id}}}")).await?, None);
        }
    }
    assert_eq!(fields(&store, neighbour).await?, nested(9));
    Ok(())
}

#[tokio::test]
async fn a_session_slides_expires_and_ends_only_with_its_own_user() -> Result<()> {
    let (_cluster, client) = start().await;
    let store = Sessions::new(&client);
    let [phone, laptop, neighbour] =
        [log_in(&store, 1).await?, log_in(&store, 1).await?, log_in(&store, 2).await?];
    let [flushed, removed] = [log_in(&store, 3).await?, log_in(&store, 3).await?];
    // Each kind of logout works while the namespace is full.
    client.set_namespace("sessions", Policy::Store, Some(1)).await?;
    store.log_out_everywhere(1).await?;
    request(&store, flushed).await?.flush().await?;
    let leaving = request(&store, removed).await?;
    leaving.remove_value("user_id").await?;
    leaving.save().await?;
    client.set_namespace("sessions", Policy::Store, None).await?;
    let again = log_in(&store, 1).await?;
    let mut users = Vec::new();
    for id in [phone, laptop, neighbour, again, flushed, removed] {
        users.push(user(&store, id).await?);
    }
    assert_eq!(users, [None, None, Some(2), Some(1), None, None]);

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
