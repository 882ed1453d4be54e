//! Finding a session's user among the application's data. No I/O.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::record::Data;

const DEFAULT_FIELD: &str = "user_id";
/// Unless told otherwise, `axum-login` keeps `{"user_id": …, "auth_hash": …}` in this field.
const AXUM_LOGIN_FIELD: &str = "axum-login.data";

/// Whose a session is.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Owner {
    Nobody,
    /// As `log_out_everywhere` displays its argument.
    User(String),
    /// The field has this JSON, which `log_out_everywhere` could never be given.
    Unusable {
        field: String,
        json: String,
    },
}

/// Where sessions keep their user. `None` for the default places.
#[derive(Clone, Debug, Default)]
pub struct UserField(Option<Arc<str>>);

impl UserField {
    pub fn named(name: &str) -> Self {
        Self(Some(name.into()))
    }

    pub fn name(&self) -> &str {
        self.0.as_deref().unwrap_or(DEFAULT_FIELD)
    }

    pub fn owner(&self, data: &Data) -> Owner {
        match owner_in(data, self.name()) {
            Owner::Nobody if self.0.is_none() => owner_in(data, AXUM_LOGIN_FIELD),
            owner => owner,
        }
    }
}

fn owner_in(data: &Data, field: &str) -> Owner {
    let value = find(data, field).map(|value| match value.get("user_id") {
        Some(user) if value.get("auth_hash").is_some() => user,
        _ => value,
    });
    match value {
        None | Some(Value::Null) => Owner::Nobody,
        Some(value) => user_name(value).map_or_else(
            || Owner::Unusable { field: field.into(), json: value.to_string() },
            Owner::User,
        ),
    }
}

/// Dots lead into nested fields, but may also be part of a field's own name.
fn find<'a>(data: &'a Data, path: &str) -> Option<&'a Value> {
    data.get(path).or_else(|| {
        path.match_indices('.')
            .find_map(|(at, _)| find(data.get(&path[..at])?.as_object()?, &path[at + 1..]))
    })
}

fn user_name(value: &Value) -> Option<String> {
    match value {
        Value::String(name) => Some(name.clone()),
        // JSON has `7.0` for the float that displays as `7`.
        Value::Number(number) if number.is_f64() => number.as_f64().map(|float| float.to_string()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

/// The path of a field that holds `user`, to tell an application which one it may have meant.
pub fn field_holding(data: &Data, user: &str) -> Option<String> {
    data.iter().find_map(|(name, value)| match value {
        Value::Object(nested) => Some(format!("{name}.{}", field_holding(nested, user)?)),
        value => (user_name(value)? == user).then(|| name.clone()),
    })
}

pub fn explain_unusable(field: &str) -> String {
    format!(
        "the session's field {field:?} is neither a string nor a number, so it names no user; \
         give `Sessions::user_field` one that does, such as \"account.id\" for a nested one"
    )
}
