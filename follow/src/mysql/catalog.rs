//! What MySQL or MariaDB says of its settings and the rules' tables, and what is amiss there.

use std::collections::HashMap;

use anyhow::Result;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};

use super::{Server, is_denied};
use crate::Problem;
use crate::database::Inspection;
use crate::rules::Rule;
use crate::value::Spelling;

const VARIABLES: &str = "SHOW GLOBAL VARIABLES WHERE variable_name IN ('log_bin', 'binlog_format', \
    'binlog_row_image', 'binlog_row_metadata', 'gtid_mode', 'enforce_gtid_consistency', 'log_bin_compress', \
    'binlog_transaction_compression', 'log_slave_updates', 'log_replica_updates', 'gtid_slave_pos')";
const COLUMNS: &str = "SELECT column_name, CONCAT(data_type), character_set_name, character_octet_length, privileges \
    FROM information_schema.columns WHERE table_schema = ? AND table_name = ? ORDER BY ordinal_position";
const ENGINE: &str =
    "SELECT engine FROM information_schema.tables WHERE table_schema = ? AND table_name = ?";
const PARENTS: &str = "SELECT k.referenced_table_schema, k.referenced_table_name, k.referenced_column_name, \
        r.delete_rule NOT IN ('RESTRICT', 'NO ACTION'), r.update_rule NOT IN ('RESTRICT', 'NO ACTION') \
    FROM information_schema.referential_constraints r JOIN information_schema.key_column_usage k USING (constraint_name) \
    WHERE r.constraint_schema = ? AND r.table_name = ? AND k.table_schema = ? AND k.table_name = ? \
        AND k.referenced_table_name IS NOT NULL";
/// Their rows are kept in other tables or servers, whose changes are not logged under this name.
const PROXY_ENGINES: [&str; 6] =
    ["CONNECT", "FEDERATED", "MRG_MYISAM", "OQGRAPH", "SPHINX", "SPIDER"];

pub struct Table {
    /// Unset for a view.
    engine: Option<String>,
    columns: Vec<Column>,
}

pub struct Column {
    pub name: String,
    pub type_name: String,
    pub charset: Option<String>,
    max_bytes: Option<u64>,
    privileges: String,
}

/// A column whose changes reach a rule's table through foreign keys.
#[derive(PartialEq)]
pub struct Cascade {
    pub schema: String,
    pub table: String,
    pub column: String,
    pub on_delete: bool,
    pub on_update: bool,
}

pub fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn table_name(rule: &Rule) -> String {
    format!("{}.{}", quoted(&rule.schema), quoted(&rule.table))
}

fn grant_on(schema: &str, user: &str) -> String {
    format!("GRANT SELECT, REFERENCES ON {}.* TO {user};", quoted(schema))
}

impl Column {
    pub fn is_number(&self) -> bool {
        matches!(
            &self.type_name[..],
            "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "decimal" | "year"
        )
    }

    pub fn spelling(&self) -> Spelling {
        match &self.type_name[..] {
            "char" | "varchar" | "binary" | "varbinary" | "enum" | "date" | "uuid" => {
                Spelling::AsIs
            }
            name if self.is_number() || name.ends_with("text") || name.ends_with("blob") => {
                Spelling::AsIs
            }
            "datetime" | "timestamp" => Spelling::Timestamp,
            _ => Spelling::None,
        }
    }

    /// 0 unless all its values have one length.
    pub fn fixed_bytes(&self) -> usize {
        match &self.type_name[..] {
            "uuid" => 16,
            "binary" => self.max_bytes.unwrap_or(0) as usize,
            _ => 0,
        }
    }
}

impl Table {
    /// One that is absent, or hidden from the user, has no columns.
    pub async fn read(conn: &mut Conn, schema: &str, name: &str) -> Result<Self> {
        let column = |(name, type_name, charset, max_bytes, privileges)| Column {
            name,
            type_name,
            charset,
            max_bytes,
            privileges,
        };
        let columns = conn.exec_map(COLUMNS, (schema, name), column).await?;
        let engine: Option<Option<String>> = conn.exec_first(ENGINE, (schema, name)).await?;
        Ok(Self { engine: engine.flatten(), columns })
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name.eq_ignore_ascii_case(name))
    }

    /// MariaDB shows foreign keys only to a user with some right other than SELECT.
    fn is_open(&self) -> bool {
        let has =
            |right| self.columns.first().is_some_and(|first| first.privileges.contains(right));
        has("select") && has("references")
    }

    fn problems(&self, rule: &Rule, user: &str) -> Vec<Problem> {
        let (table, mut problems) = (table_name(rule), Vec::new());
        let grant = grant_on(&rule.schema, user);
        if self.columns.is_empty() {
            return vec![
                Problem::error(format!("there is no table {table}, or the user may not see it"))
                    .fix(grant),
            ];
        }
        let Some(engine) = &self.engine else {
            return vec![Problem::error(format!("{table} is a view; follow the tables behind it"))];
        };
        if PROXY_ENGINES.iter().any(|proxy| proxy.eq_ignore_ascii_case(engine)) {
            problems.push(Problem::error(format!(
                "{table} has the engine {engine}, which keeps its rows elsewhere; follow the tables behind it"
            )));
        }
        if !self.is_open() {
            problems.push(
                Problem::error(format!("the user may not read {table} and its foreign keys"))
                    .fix(grant),
            );
        }
        let columns = self.columns.iter().map(|c| (&c.name[..], &c.type_name[..], c.spelling()));
        problems.extend(Problem::of_columns(
            rule,
            &Vec::from_iter(columns),
            str::eq_ignore_ascii_case,
        ));
        problems
    }
}

impl Cascade {
    pub async fn all_into(conn: &mut Conn, rule: &Rule) -> Result<Vec<Self>> {
        let (mut all, mut children) = (Vec::new(), vec![(rule.schema.clone(), rule.table.clone())]);
        while let Some((schema, table)) = children.pop() {
            let cascade = |(schema, table, column, on_delete, on_update)| Self {
                schema,
                table,
                column,
                on_delete,
                on_update,
            };
            for parent in
                conn.exec_map(PARENTS, (&schema, &table, &schema, &table), cascade).await?
            {
                if (parent.on_delete || parent.on_update) && !all.contains(&parent) {
                    children.push((parent.schema.clone(), parent.table.clone()));
                    all.push(parent);
                }
            }
        }
        Ok(all)
    }
}

/// The connection's account, as a `GRANT` names it.
pub async fn account(conn: &mut Conn) -> Result<String> {
    let account: String = conn.query_first("SELECT CURRENT_USER()").await?.unwrap_or_default();
    let (name, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
    Ok(format!("{}@{}", quoted(name), quoted(host)))
}

pub fn no_replication(user: &str) -> Problem {
    Problem::error("the user may not read the binlog")
        .fix(format!("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user};"))
}

pub async fn inspect(server: &Server, conn: &mut Conn) -> Result<Inspection> {
    let user = account(conn).await?;
    let variables: HashMap<String, String> = conn.query(VARIABLES).await?.into_iter().collect();
    let mut problems = setting_problems(&variables, server.is_mariadb);

    let status = match server.binlog_status(conn).await {
        Err(error) if is_denied(&error) => {
            problems.push(no_replication(&user));
            None
        }
        status => status?,
    };
    for (index, rule) in server.rules.all.iter().enumerate() {
        let mut own = Table::read(conn, &rule.schema, &rule.table).await?.problems(rule, &user);
        if status.as_ref().is_some_and(|status| !is_logged(status, &rule.schema)) {
            let fix =
                "-- change binlog_do_db or binlog_ignore_db in my.cnf, and restart the server";
            own.push(Problem::error(format!("the binlog leaves out {}", rule.schema)).fix(fix));
        }
        let cascades = Cascade::all_into(conn, rule).await?;
        for Cascade { schema, table, .. } in &cascades {
            if !Table::read(conn, schema, table).await?.is_open() {
                let message = format!(
                    "the user may not see what cascades into {schema}.{table}, and from there into {}",
                    rule.table
                );
                own.push(Problem::error(message).fix(grant_on(schema, &user)));
            }
        }
        own.extend(cascades.first().map(|parent| {
            Problem::warning(format!(
                "the binlog leaves out what a foreign key's cascade does to {}, so a delete from {}, or a \
                 change of its key, invalidates all that the rule covers",
                rule.table, parent.table
            ))
        }));
        problems.extend(own.into_iter().map(|problem| problem.of(index, rule)));
    }
    // The binlog tells of every change to a schema.
    Ok(Inspection { problems, shapes: vec![String::new(); server.rules.all.len()] })
}

fn is_logged(status: &Row, schema: &str) -> bool {
    let [only, ignored] = ["Binlog_Do_DB", "Binlog_Ignore_DB"]
        .map(|name| status.get::<String, _>(name).unwrap_or_default());
    let has = |list: &str| list.split(',').any(|name| name == schema);
    if only.is_empty() { !has(&ignored) } else { has(&only) }
}

fn setting_problems(variables: &HashMap<String, String>, is_mariadb: bool) -> Vec<Problem> {
    let set = |name: &str, value: &str| match is_mariadb {
        true => format!("SET GLOBAL {name} = {value}; -- and put {name} = {value} in my.cnf"),
        false => format!("SET PERSIST {name} = {value};"),
    };
    let differs =
        |name: &str, wanted: &str| variables.get(name).is_some_and(|value| value != wanted);
    let mut problems = Vec::new();
    if !variables.contains_key("binlog_row_metadata") {
        problems.push(Problem::error("the server is older than MySQL 8.0 or MariaDB 10.5"));
    }
    if differs("log_bin", "ON") {
        let fix =
            "-- put log_bin and server_id = 1 in my.cnf, under [mysqld], and restart the server";
        problems.push(Problem::error("the binlog is off").fix(fix));
    }
    // GTIDs make the server refuse some statements. WARN only logs those, so it comes first.
    if variables.get("enforce_gtid_consistency").is_some_and(|value| value == "OFF") {
        let message = "gtid_mode is not ON, and only a GTID tells when a commit is visible; first have \
                       the server log the statements that GTIDs forbid, let the application run, and check again";
        problems.push(Problem::error(message).fix(set("enforce_gtid_consistency", "WARN")));
    } else if differs("gtid_mode", "ON") {
        let modes = ["OFF", "OFF_PERMISSIVE", "ON_PERMISSIVE", "ON"].into_iter();
        let steps = modes
            .skip_while(|mode| differs("gtid_mode", mode))
            .skip(1)
            .map(|mode| set("gtid_mode", mode));
        let fix = Vec::from_iter([set("enforce_gtid_consistency", "ON")].into_iter().chain(steps))
            .join("\n");
        let message = "gtid_mode is not ON, and only a GTID tells when a commit is visible; go on only if \
                       the error log has no statement that violates GTID consistency, since those would \
                       fail. With replicas, take each step on every server before the next";
        problems.push(Problem::error(message).fix(fix));
    }
    // MariaDB has it off unless told, and shows whether it has ever been a replica.
    let may_be_replica = !is_mariadb || differs("gtid_slave_pos", "");
    let mut names = ["log_replica_updates", "log_slave_updates"].into_iter();
    if let Some(name) = names.find(|name| may_be_replica && differs(name, "ON")) {
        let fix = format!("-- put {name} = ON in my.cnf, under [mysqld], and restart the server");
        problems.push(
            Problem::error("the binlog leaves out what the server takes from a primary").fix(fix),
        );
    }
    let coarse = "changes invalidate all that their rules cover";
    for (name, wanted, harm) in [
        ("binlog_format", "ROW", coarse),
        ("binlog_row_metadata", "FULL", coarse),
        ("binlog_row_image", "FULL", coarse),
        ("log_bin_compress", "OFF", coarse),
        ("binlog_transaction_compression", "OFF", "a transaction is unpacked whole in memory"),
    ] {
        if differs(name, wanted) {
            problems.push(
                Problem::warning(format!("{name} is not {wanted}, so {harm}"))
                    .fix(set(name, wanted)),
            );
        }
    }
    problems
}
