//! The `Users` service.

use ringkeep_proto::v1::{put_user_request::Secret, users_server::Users, *};
use ringkeep_routing::dial::Dialer;
use tonic::{Request, Response};

use crate::core::Edit;
use crate::server::auth::audit::Actor;
use crate::server::auth::passwords;
use crate::server::driver::Handle;
use crate::server::forwarder::Answer;
use crate::server::peer::edits;

pub struct UsersService {
    pub node: Handle,
    pub dialer: Dialer,
}

fn without_hash(user: &User) -> User {
    User { password_hash: String::new(), ..user.clone() }
}

#[tonic::async_trait]
impl Users for UsersService {
    async fn put(&self, request: Request<PutUserRequest>) -> Answer<PutUserResponse> {
        request.get_ref().validate()?;
        let actor = Actor::of(&request);
        let PutUserRequest { name, secret, rights, default_namespace } = request.into_inner();
        let changes = (secret.iter().map(|_| "password".to_owned()))
            .chain(rights.iter().map(|r| format!("{}:{}", r.level().word(), r.namespaces)));
        actor.audit("set_user", format_args!("{name} {}", Vec::from_iter(changes).join(" ")));
        let password_hash = match secret {
            Some(Secret::Password(_)) if self.dialer.tls.is_none() => {
                let message = "this cluster runs without TLS, so it checks no passwords; start its \
                               nodes with --tls-dir first";
                return Err(Error::invalid(message).into());
            }
            Some(Secret::Password(password)) => {
                let known =
                    self.node.member_of()?.user(&name).map(|user| user.password_hash.clone());
                passwords::hash(password, known).await?
            }
            Some(Secret::PasswordHash(hash)) => passwords::validate_hash(&hash).map(|()| hash)?,
            None => String::new(),
        };
        let user = User { name: name.clone(), rights, password_hash, default_namespace };
        let meta = edits::edit(&self.node, &self.dialer, Edit::PutUser(user)).await?;
        self.node.catch_up_with(&meta).await;
        Ok(Response::new(PutUserResponse { user: meta.user(&name).map(without_hash) }))
    }

    async fn delete(&self, request: Request<DeleteUserRequest>) -> Answer<DeleteUserResponse> {
        let (actor, name) = (Actor::of(&request), request.into_inner().name);
        PutUserRequest { name: name.clone(), ..Default::default() }.validate()?;
        actor.audit("delete_user", &name);
        let meta = edits::edit(&self.node, &self.dialer, Edit::DeleteUser(name.clone())).await?;
        self.node.catch_up_with(&meta).await;
        Ok(Response::new(DeleteUserResponse {}))
    }

    async fn list(&self, request: Request<ListUsersRequest>) -> Answer<ListUsersResponse> {
        let show = if request.get_ref().with_password_hashes { User::clone } else { without_hash };
        let users = self.node.member_of()?.users.iter().map(show).collect();
        Ok(Response::new(ListUsersResponse { users }))
    }
}
