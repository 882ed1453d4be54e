//! The settings of a PostgreSQL server, and what is amiss with them.

use anyhow::Result;
use serde::Deserialize;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::publication::Publication;
use crate::Problem;

const SETTINGS: &str = "
    SELECT json_build_object(
        'version', current_setting('server_version_num')::int,
        'wal_level', current_setting('wal_level'),
        'is_standby', pg_is_in_recovery(),
        'is_rds', to_regrole('rds_replication') IS NOT NULL,
        'standbys', current_setting('synchronous_standby_names'),
        'senders', current_setting('max_wal_senders')::int,
        'slots', current_setting('max_replication_slots')::int,
        'other_slots', (SELECT count(*) FROM pg_replication_slots WHERE slot_name <> $1),
        'is_slot_active', EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1 AND active),
        'is_slot_foreign', EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1
            AND (database, plugin) IS DISTINCT FROM (current_database(), 'pgoutput')),
        'publication', (SELECT json_build_object(
                'has_all_kinds', pubinsert AND pubupdate AND pubdelete AND pubtruncate,
                'is_via_root', pubviaroot,
                'has_generated', coalesce(to_jsonb(p) ->> 'pubgencols' = 's', false))
            FROM pg_publication p WHERE pubname = $1)
    )::text";

#[derive(Deserialize)]
pub struct Settings {
    pub version: u32,
    wal_level: String,
    is_standby: bool,
    /// Amazon RDS has a role for replication, and no `ALTER SYSTEM`.
    pub is_rds: bool,
    standbys: String,
    pub senders: u32,
    slots: u32,
    other_slots: u32,
    pub is_slot_active: bool,
    is_slot_foreign: bool,
    pub publication: Option<Publication>,
}

impl Settings {
    /// `name` is that of the follower's slot and publication.
    pub async fn read(client: &Client, name: &str) -> Result<Self> {
        let row = client.query_typed_one(SETTINGS, &[(&name, Type::NAME)]).await?;
        Ok(serde_json::from_str(row.try_get(0)?)?)
    }

    /// The advice to change a setting that the server reads only at its start.
    pub fn change(&self, setting: &str, value: impl std::fmt::Display) -> String {
        if self.is_rds {
            format!("-- set {setting} = {value} in the parameter group, and reboot")
        } else {
            format!("ALTER SYSTEM SET {setting} = {value}; -- and restart PostgreSQL")
        }
    }

    pub fn problems(&self, name: &str) -> Vec<Problem> {
        let found = [
            (self.version < 140_000).then(|| Problem::error("PostgreSQL is older than version 14")),
            self.is_standby.then(|| Problem::error("the server is a standby; follow its primary")),
            (self.wal_level != "logical").then(|| {
                Problem::error(format!("wal_level is {}", self.wal_level)).fix(match self.is_rds {
                    true => self.change("rds.logical_replication", 1),
                    false => self.change("wal_level", "logical"),
                })
            }),
            (self.other_slots >= self.slots).then(|| {
                Problem::error("no replication slot is free")
                    .fix(self.change("max_replication_slots", self.slots + 4))
            }),
            self.is_slot_foreign.then(|| {
                Problem::error(format!(
                    "the slot {name} is of another database or program; give the follower another name"
                ))
            }),
            self.standbys.contains('*').then(|| {
                Problem::error(
                    "synchronous_standby_names has *, so commits could wait for the follower while it \
                     waits for them; name the standbys",
                )
            }),
        ];
        found.into_iter().flatten().collect()
    }
}
