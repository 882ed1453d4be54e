//! `user`: who may do what.

use std::io::{self, IsTerminal};

use base64::prelude::*;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::{self, User, put_user_request::Secret, users_client::UsersClient};
use serde_json::{Value, json};

use crate::args::{Caution, SetUser, Users};
use crate::cluster::admin::{Admin, CALL_TIMEOUT, Found};
use crate::confirm::{confirm, dry_run};
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, json_line, print, table};
use crate::settings::read_password;
use crate::target::Target;

pub async fn run(command: Users, target: &Target, out: Output) -> Result<Exit> {
    let admin = target.admin()?;
    let found = admin.find(target.timeout_or(CALL_TIMEOUT)).await?;
    let all = list(&admin, &found, false).await?;
    let named = |name: &str| all.iter().find(|user| user.name == name);
    match command {
        Users::List if out.json => {
            print(&all.iter().flat_map(|user| json_line(&show(user))).collect::<Vec<_>>())?
        }
        Users::List => {
            let rows = all.iter().map(|user| vec![user.name.clone(), rights_of(user).join(",")]);
            print(format!("{}\n", table(&["NAME", "RIGHTS"], rows)).as_bytes())?;
        }
        Users::Set(args) => set(named(&args.name), args, &admin, &found, out).await?,
        Users::Delete { name, caution } => {
            return delete(named(&name), &name, caution, &admin, &found, out).await;
        }
    }
    Ok(Exit::Done)
}

async fn delete(
    old: Option<&User>,
    name: &str,
    caution: Caution,
    admin: &Admin,
    found: &Found,
    out: Output,
) -> Result<Exit> {
    let exit = Exit::done_if(old.is_some());
    let plan = match old {
        Some(user) => format!(
            "Plan: delete the user {name}, who has {}. Its open connections stop working.",
            rights_in_words(user)
        ),
        None => format!("There is no user {name}."),
    };
    if caution.dry_run {
        return dry_run(json!({ "name": name, "plan": old.map(show) }), &plan, out).map(|_| exit);
    }
    if old.is_some() && caution.asks() {
        confirm(caution, &plan, "Delete it?", out)?;
    }
    // Asked for either way, since this node's list may be a moment behind.
    let request = v1::DeleteUserRequest { name: name.into() };
    admin.ask(found, true, async |c| UsersClient::new(c).delete(request).await).await?;
    let text = if old.is_some() { format!("Deleted the user {name}.") } else { plan };
    out.result(&json!({ "name": name, "deleted": old.is_some() }), text).map(|()| exit)
}

async fn set(
    old: Option<&User>,
    args: SetUser,
    admin: &Admin,
    found: &Found,
    out: Output,
) -> Result<()> {
    for taken in args.right.iter().filter(|right| right.level() == v1::Level::None) {
        let (name, namespaces) = (&args.name, &taken.namespaces);
        if old.is_some_and(|old| old.rights.iter().all(|right| right.namespaces != *namespaces)) {
            let message = format!("{name} has no right on exactly {namespaces} to take away");
            out.warning(&Failure::refused("invalid_argument", message));
        }
    }
    if args.password_stdin && io::stdin().is_terminal() {
        return Err(Failure::usage(
            "a typed password would show; pipe it in, or use --new-password",
        ));
    }
    let is_drawn = args.new_password || (old.is_none() && !args.password_stdin);
    let password = match is_drawn {
        true => Some(draw_password()?),
        false => args.password_stdin.then(|| read_password(io::stdin())).transpose().map_err(
            |error| Failure::usage(format!("cannot read a password from standard input: {error}")),
        )?,
    };
    let request = v1::PutUserRequest {
        name: args.name,
        secret: password.clone().map(Secret::Password),
        rights: args.right,
        default_namespace: args.default_namespace.unwrap_or_default(),
    };
    let user = put(admin, found, request).await?;
    let mut json = show(&user);
    let mut text = format!("User {} has {}.", user.name, rights_in_words(&user));
    if !user.default_namespace.is_empty() {
        text += &format!(" Its Redis database 0 is the namespace {}.", user.default_namespace);
    }
    if let Some(password) = password.filter(|_| is_drawn) {
        text += &format!("\nIts password, which is not shown again: {password}");
        json["password"] = password.into();
    }
    out.result(&json, text)
}

fn draw_password() -> Result<String> {
    let mut bytes = [0; 18];
    getrandom::fill(&mut bytes)
        .map_err(|error| Failure::other(format!("cannot draw a password: {error}")))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

fn rights_of(user: &User) -> Vec<String> {
    user.rights
        .iter()
        .map(|right| format!("{}:{}", right.level().word(), right.namespaces))
        .collect()
}

fn rights_in_words(user: &User) -> String {
    if user.rights.is_empty() { "no rights".into() } else { rights_of(user).join(", ") }
}

fn show(user: &User) -> Value {
    let mut json = json!({ "name": user.name, "rights": rights_of(user) });
    if !user.default_namespace.is_empty() {
        json["default_namespace"] = user.default_namespace.clone().into();
    }
    json
}

pub async fn list(admin: &Admin, found: &Found, with_password_hashes: bool) -> Result<Vec<User>> {
    let rpc = async |connection| {
        let mut users = UsersClient::new(connection).max_decoding_message_size(MAX_MESSAGE_BYTES);
        users.list(v1::ListUsersRequest { with_password_hashes }).await
    };
    Ok(admin.ask(found, false, rpc).await?.users)
}

pub async fn put(admin: &Admin, found: &Found, request: v1::PutUserRequest) -> Result<User> {
    request.validate()?;
    let rpc = async |connection| UsersClient::new(connection).put(request).await;
    Ok(admin.ask(found, true, rpc).await?.user.unwrap_or_default())
}
