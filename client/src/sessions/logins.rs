//! Ending all of a user's sessions without knowing their ids.
//!
//! A session that gains a user stores a [`Login`]: the version of that user's key. Deleting the key
//! ends every such session, and a later login makes the key again with another version.
//!
//! A session can also have a user and no login, if the instance that stored it did not see the user:
//! it had another user field, or was built on 0.1.0, which does not look into nested fields. Nothing
//! says when such a session began, so it has ended if its user was ever logged out everywhere.

use std::fmt::Display;

use tower_sessions_core::session::Id;
use tower_sessions_core::session_store;

use super::owner::{Owner, explain_unusable, field_holding};
use super::record::{Login, Stored};
use super::{SESSION_PREFIX, Sessions, backend, id_in, session_key};
use crate::{Error, ErrorCode, Result};

const USER_PREFIX: &str = "user:";

fn user_key(user: &str) -> String {
    format!("{USER_PREFIX}{user}")
}

fn logged_out_key(user: &str) -> String {
    format!("logged-out:{user}")
}

impl Sessions {
    /// Ends every session of `user`, on all devices. The user can log in again at once.
    ///
    /// It fails with `InvalidArgument` if no session has a user in the [user field](Self::user_field),
    /// while one has this user in another field.
    pub async fn log_out_everywhere(&self, user: impl Display) -> Result<()> {
        let user = user.to_string();
        let had_logins = self.client.delete(user_key(&user)).await?.deleted;
        match self.client.put(logged_out_key(&user), "").await {
            Err(error) if error.code() == ErrorCode::NamespaceFull => {
                self.end_sessions_without_login(&user).await?
            }
            noted => drop(noted?),
        }
        if had_logins { Ok(()) } else { self.check_user_field(&user).await }
    }

    /// The slow way, which needs no room.
    async fn end_sessions_without_login(&self, user: &str) -> Result<()> {
        let mut sessions = self.client.scan(SESSION_PREFIX).items();
        while let Some(item) = sessions.try_next().await? {
            if let (Some(id), Ok(stored)) = (id_in(&item.key), Stored::decode(&item.record.value))
                && self.user_without_login(&stored).as_deref() == Some(user)
            {
                self.end(id).await?;
            }
        }
        Ok(())
    }

    /// Sessions are searched only while no user at all has a login, as when the field is wrong.
    async fn check_user_field(&self, user: &str) -> Result<()> {
        if self.client.scan(USER_PREFIX).page_size(1).items().try_next().await?.is_some() {
            return Ok(());
        }
        let mut sessions = self.client.scan(SESSION_PREFIX).items();
        let mut mistake = None;
        while let Some(item) = sessions.try_next().await? {
            let Ok(Stored { data, login, .. }) = Stored::decode(&item.record.value) else {
                continue;
            };
            match self.user_field.owner(&data) {
                Owner::User(_) => return Ok(()),
                Owner::Unusable { field, .. } => mistake = Some(explain_unusable(&field)),
                // The instance that stored it has a user field that works.
                Owner::Nobody if login.is_some() => return Ok(()),
                Owner::Nobody => {
                    mistake = mistake.or_else(|| {
                        let (own, other) = (self.user_field.name(), field_holding(&data, user)?);
                        Some(format!(
                            "no session has a user in its field {own:?}, and one has this user in \
                             {other:?}; give `Sessions::user_field` the field that names the user"
                        ))
                    })
                }
            }
        }
        mistake.map_or(Ok(()), |mistake| {
            Err(Error::new(ErrorCode::InvalidArgument, format!("no one was logged out: {mistake}")))
        })
    }

    /// The login for a session that has just gained this owner.
    pub(super) async fn log_in(&self, owner: &Owner) -> session_store::Result<Option<Login>> {
        let user = match owner {
            Owner::User(user) => user.clone(),
            Owner::Unusable { field, .. } if field == self.user_field.name() => {
                return Err(session_store::Error::Encode(explain_unusable(field)));
            }
            // `axum-login` allows ids of any shape, so there only `log_out_everywhere` fails.
            Owner::Unusable { .. } | Owner::Nobody => return Ok(None),
        };
        let version = match self.client.put(user_key(&user), "").if_absent().return_previous().await
        {
            Ok(made) => made.version,
            Err(error) => {
                error.current().map(|known| known.version).ok_or_else(|| backend(error))?
            }
        };
        Ok(Some(Login { user, version }))
    }

    /// Whether `log_out_everywhere` has ended the session.
    pub(super) async fn is_logged_out(&self, id: &Id, stored: &Stored) -> Result<bool> {
        if let Some(login) = &stored.login {
            let key = self.client.get(user_key(&login.user)).await?;
            if key.is_none_or(|key| key.version != login.version) {
                return Ok(true);
            }
        }
        let Some(user) = self.user_without_login(stored) else { return Ok(false) };
        let is_logged_out = self.client.get(logged_out_key(&user)).await?.is_some();
        if is_logged_out {
            // Otherwise the instances that do not see its user would go on serving it.
            self.client.delete(session_key(id)).await?;
        }
        Ok(is_logged_out)
    }

    fn user_without_login(&self, stored: &Stored) -> Option<String> {
        let Owner::User(user) = self.user_field.owner(&stored.data) else { return None };
        stored.login.as_ref().is_none_or(|login| login.user != user).then_some(user)
    }
}
