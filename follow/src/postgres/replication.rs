//! Opens replication connections, and explains why the server refuses one.

use std::borrow::Cow;
use std::time::Duration;

use pgwire_replication::{
    IdentifySystem, Lsn, PgWireError, ReplicationClient, ReplicationConfig, TlsConfig,
};

use super::OPTIONS;
use super::catalog::quoted;
use super::settings::Settings;
use crate::Problem;
use crate::server::Server;

/// Rows that have been read and not decoded, each of which may be large.
const BUFFERED_MESSAGES: usize = 128;
const INVALID_PASSWORD: &str = "28P01";
const INSUFFICIENT_PRIVILEGE: &str = "42501";
const TOO_MANY_CONNECTIONS: &str = "53300";

/// The library gives the code only as the end of its text.
fn has_code(error: &PgWireError, code: &str) -> bool {
    matches!(error, PgWireError::Server(text) if text.ends_with(&format!("(SQLSTATE {code})")))
}

/// Logs in. Once it is started, the client streams the slot and publication `name` from `start`.
pub async fn connect(
    server: &Server,
    name: &str,
    start: u64,
) -> Result<(ReplicationClient, IdentifySystem), PgWireError> {
    let Server { host, port, user, password, database, uses_tls, tls_ca, .. } = server;
    let log_in = async |password: &str| {
        let tls = TlsConfig::verify_full(tls_ca.clone()).with_sni_hostname(host);
        let config = ReplicationConfig::new(host, user, password, database, name, name)
            .with_port(*port)
            .with_tls(if *uses_tls { tls } else { TlsConfig::disabled() })
            .with_options(OPTIONS)
            .with_application_name("ringkeep")
            .with_start_lsn(Lsn(start))
            .with_status_interval(Duration::from_secs(1))
            .with_buffer_size(BUFFERED_MESSAGES);
        let mut client = ReplicationClient::connect_gated(config).await?;
        let system = client.identify_system().await?;
        Ok((client, system))
    };
    // SCRAM hashes the password as SASLprep normalizes it, which the library leaves out. The
    // other methods take it as it is, and the library does not tell which one the server chose.
    let normalized = stringprep::saslprep(password).unwrap_or(Cow::Borrowed(password));
    match log_in(&normalized).await {
        Err(error) if normalized != **password && has_code(&error, INVALID_PASSWORD) => {
            log_in(password).await
        }
        result => result,
    }
}

/// `None` if the refusal does not keep a follower from running.
pub fn explain(error: &PgWireError, settings: &Settings, user: &str) -> Option<Problem> {
    let user = quoted(user);
    if has_code(error, INSUFFICIENT_PRIVILEGE) {
        let fix = match settings.is_rds {
            true => format!("GRANT rds_replication TO {user};"),
            false => format!("ALTER ROLE {user} REPLICATION;"),
        };
        Some(Problem::error(format!("the role {user} may not replicate")).fix(fix))
    } else if has_code(error, TOO_MANY_CONNECTIONS) {
        // A copy that takes over ends the present leader's connection, and has its place.
        (!settings.is_slot_active).then(|| {
            let message = format!(
                "no replication connection is free ({error}); raise max_wal_senders on any \
                 standby first, which stops if its own is lower"
            );
            Problem::error(message).fix(settings.change("max_wal_senders", settings.senders + 4))
        })
    } else {
        Some(Problem::error(format!("a replication connection fails: {error}")))
    }
}
