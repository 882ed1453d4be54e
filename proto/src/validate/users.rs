//! The checks on users and their rights.

use std::fmt;

use super::{Checked, namespace, within};
use crate::limits::{MAX_RIGHTS, MAX_USER_NAME_BYTES, PASSWORD_BYTES};
use crate::v1::{Error, Level, PutUserRequest, Right, put_user_request::Secret};

impl PutUserRequest {
    pub fn validate(&self) -> Checked {
        let name = &self.name;
        within("user's name", name.len(), MAX_USER_NAME_BYTES, "bytes", "shorten it")?;
        if name.is_empty()
            || !name.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-@".contains(&b))
        {
            return Err(Error::invalid(format!(
                "{name:?} is not a user's name; use only A-Z, a-z, 0-9, '.', '_', '-' and '@'"
            )));
        }
        if matches!(&self.secret, Some(Secret::Password(text)) if !PASSWORD_BYTES.contains(&text.len()))
        {
            return Err(Error::invalid("a password must have from 8 to 1,024 bytes"));
        }
        namespace(&self.default_namespace)?;
        within("request", self.rights.len(), MAX_RIGHTS, "rights", "use a * pattern")?;
        self.rights.iter().try_for_each(Right::validate)
    }
}

impl Right {
    pub fn validate(&self) -> Checked {
        if self.namespaces.is_empty() || Level::try_from(self.level).is_err() {
            return Err(Error::invalid("a right needs a namespace, and read, write or admin"));
        }
        namespace(self.namespaces.strip_suffix('*').unwrap_or(&self.namespaces))
    }
}

/// Leaves the secret out.
impl fmt::Debug for PutUserRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PutUserRequest").field("name", &self.name).finish_non_exhaustive()
    }
}
