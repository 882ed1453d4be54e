//! Web sessions under `axum-login`, set up as its own manual does, through HTTP requests.

use std::convert::Infallible;

use anyhow::Result;
use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Path;
use axum::http::{Request, header};
use axum::routing::get;
use axum_login::{AuthManagerLayerBuilder, AuthUser, AuthnBackend};
use ringkeep_client::Sessions;
use tower::ServiceExt;
use tower_sessions::{Session, SessionManagerLayer};

use crate::start;

#[derive(Clone, Debug)]
struct User(i64);

impl AuthUser for User {
    type Id = i64;

    fn id(&self) -> i64 {
        self.0
    }

    fn session_auth_hash(&self) -> &[u8] {
        b"the password's hash"
    }
}

#[derive(Clone)]
struct Users;

impl AuthnBackend for Users {
    type User = User;
    type Credentials = i64;
    type Error = Infallible;

    async fn authenticate(&self, id: i64) -> Result<Option<User>, Infallible> {
        Ok(Some(User(id)))
    }

    async fn get_user(&self, id: &i64) -> Result<Option<User>, Infallible> {
        Ok(Some(User(*id)))
    }
}

type AuthSession = axum_login::AuthSession<Users>;

fn application(store: Sessions, always_save: bool) -> Router {
    let log_in =
        async |auth: AuthSession, Path(id): Path<i64>| auth.login(&User(id)).await.unwrap();
    let log_out = async |auth: AuthSession, session: Session| {
        auth.logout().await.unwrap();
        session.insert("flash", "Goodbye").await.unwrap();
    };
    let sessions = SessionManagerLayer::new(store).with_always_save(always_save);
    Router::new()
        .route("/login/{id}", get(log_in))
        .route("/logout", get(log_out))
        .route("/rotate", get(async |session: Session| session.cycle_id().await.unwrap()))
        .route("/me", get(async |auth: AuthSession| format!("{:?}", auth.user().await)))
        .layer(AuthManagerLayerBuilder::new(Users, sessions).build())
}

/// The reply's body, and the cookie that a browser has after it.
async fn visit(application: &Router, path: &str, cookie: &str) -> Result<(String, String)> {
    let request = Request::get(path).header(header::COOKIE, cookie).body(Body::empty())?;
    let (head, body) = application.clone().oneshot(request).await?.into_parts();
    assert!(head.status.is_success(), "{path}: {}", head.status);
    let new_cookie =
        head.headers.get(header::SET_COOKIE).and_then(|set| set.to_str().ok()?.split(';').next());
    Ok((
        String::from_utf8(to_bytes(body, 1_024).await?.into())?,
        new_cookie.unwrap_or(cookie).into(),
    ))
}

#[tokio::test]
async fn its_users_are_logged_out_everywhere_and_through_a_rotation() -> Result<()> {
    let (_cluster, client) = start().await;
    let store = Sessions::new(&client);
    for always_save in [false, true] {
        let application = application(store.clone(), always_save);
        let cookie_after =
            async |path: &str, cookie: &str| visit(&application, path, cookie).await.unwrap().1;
        let me = async |cookie: &str| visit(&application, "/me", cookie).await.unwrap().0;
        let (phone, laptop) =
            (cookie_after("/login/1", "").await, cookie_after("/login/1", "").await);
        let neighbour = cookie_after("/login/2", "").await;
        assert_eq!([me(&phone).await, me(&laptop).await], ["Some(User(1))"; 2]);
        store.log_out_everywhere(1).await?;
        let again = cookie_after("/login/1", &phone).await;
        assert_eq!([me(&phone).await, me(&laptop).await], ["None"; 2]);
        assert_eq!([me(&again).await, me(&neighbour).await], ["Some(User(1))", "Some(User(2))"]);

        let rotated = cookie_after("/rotate", &again).await;
        assert_eq!([me(&again).await, me(&rotated).await], ["None", "Some(User(1))"]);
        let after_logout = cookie_after("/logout", &again).await;
        assert!(after_logout != again && after_logout != rotated);
        assert_eq!([me(&again).await, me(&after_logout).await], ["None"; 2]);
        assert_eq!(me(&rotated).await, "None");
    }
    Ok(())
}
