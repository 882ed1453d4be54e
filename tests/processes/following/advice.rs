//! What `follow --check` advises never makes a write fail. The server itself is the judge.

use std::collections::BTreeSet;

use serde_json::Value;

use super::database::Sql;
use super::{Product, Rig};

/// The tables on which the server refuses an update or a delete.
const FAILING: &str = "
    CREATE FUNCTION failing() RETURNS text LANGUAGE plpgsql AS $$
    DECLARE t text; found text := '';
    BEGIN
        FOR t IN SELECT relname FROM pg_class WHERE relnamespace = 'app'::regnamespace
            AND relkind IN ('r', 'p') AND NOT relispartition
        LOOP
            BEGIN
                EXECUTE format('UPDATE app.%1$I SET n = 1; DELETE FROM app.%1$I WHERE id < 0', t);
            EXCEPTION WHEN invalid_column_reference OR object_not_in_prerequisite_state THEN
                found := found || ' ' || t;
            END;
        END LOOP;
        RETURN found;
    END $$";

async fn failing(sql: &mut Sql) -> BTreeSet<String> {
    sql.run("SELECT failing()").await.unwrap().split_whitespace().map(String::from).collect()
}

/// Runs a fix statement by statement. None may add to the tables that fail.
async fn apply(sql: &mut Sql, fix: &str) {
    let mut before = failing(sql).await;
    for statement in fix.lines() {
        sql.run(statement).await;
        let after = failing(sql).await;
        assert!(after.is_subset(&before), "{statement} breaks {:?} in:\n{fix}", &after - &before);
        before = after;
    }
}

/// A table for each mix of traits, with the statements that make it. Its name lists the traits.
fn tables(product: Product) -> Vec<(String, String)> {
    let mut columns = vec![("plain", ""), ("stored", ", g INT GENERATED ALWAYS AS (n) STORED")];
    if product == Product::Postgres18 {
        columns.push(("virtual", ", g INT GENERATED ALWAYS AS (n) VIRTUAL"));
    }
    let mut tables = Vec::new();
    for (generated, column) in columns {
        for identity in ["key", "full", "keyless"] {
            for (layout, other) in [
                ("whole", "alone"),
                ("whole", "shared"),
                ("whole", "listed"),
                ("parted", "alone"),
                ("parted", "listed"),
            ] {
                let name = format!("{generated}_{identity}_{layout}_{other}");
                let key = if identity == "keyless" { "" } else { "PRIMARY KEY" };
                let mut text =
                    format!("CREATE TABLE app.{name} (id INT {key}, n INT, m INT{column})");
                let mut parts = vec![name.clone()];
                if layout == "parted" {
                    text += &format!(
                        " PARTITION BY RANGE (id); CREATE TABLE app.{name}_1 PARTITION OF app.{name} DEFAULT"
                    );
                    parts.push(format!("{name}_1"));
                }
                text += &format!("; INSERT INTO app.{name} VALUES (1, 0, 0)");
                for part in parts.iter().filter(|_| identity == "full") {
                    text += &format!("; ALTER TABLE app.{part} REPLICA IDENTITY FULL");
                }
                if other != "alone" {
                    let list = if other == "listed" { "(id, n)" } else { "" };
                    text += &format!("; ALTER PUBLICATION other ADD TABLE app.{name} {list}");
                }
                tables.push((name, text));
            }
        }
    }
    tables
}

on_products!(no_advice_breaks_a_write: postgres postgres18);
async fn no_advice_breaks_a_write(product: Product) {
    let (mut rig, tables) = (Rig::new(product, "", "").await, tables(product));
    rig.sql.try_ask(FAILING).await.unwrap();
    rig.sql.run("SET synchronous_commit = off").await;
    let rule =
        |(name, _): &(String, _)| format!("[[rule]]\ntable = 'app.{name}'\nkeys = ['t:{{n}}']\n");
    rig.set_rules(&String::from_iter(tables.iter().map(rule)));
    let each = |rest: &str| {
        let all = Vec::from_iter(tables.iter().map(|(name, _)| format!("app.{name} {rest}")));
        format!("FOR TABLE marks, {} WITH (publish_via_partition_root)", all.join(", "))
    };
    let table_of = |problem: &Value| {
        let message = problem["message"].as_str().unwrap();
        let name = message.split_once("app.")?.1.split(|c: char| c != '_' && !c.is_alphanumeric());
        Some(name.take(1).collect::<String>().trim_end_matches("_1").to_owned())
    };

    for own in [
        None,
        Some("FOR TABLE marks".into()),
        Some(each("(id, m)")),
        Some(each("WHERE (id > 0)")),
        Some("FOR TABLES IN SCHEMA app, public".into()),
        Some("FOR ALL TABLES WITH (publish = 'insert')".into()),
    ] {
        rig.sql
            .run("DROP PUBLICATION IF EXISTS ringkeep_shop, other; DROP SCHEMA IF EXISTS app CASCADE; \
                  CREATE SCHEMA app; CREATE PUBLICATION other WITH (publish_via_partition_root)")
            .await;
        for (_, statements) in &tables {
            rig.sql.run(statements).await;
        }
        if let Some(own) = &own {
            rig.sql.run(&format!("CREATE PUBLICATION ringkeep_shop {own}")).await;
        }
        let (broken, problems) = (failing(&mut rig.sql).await, rig.problems());
        let errors =
            Vec::from_iter(problems.iter().filter(|problem| problem["severity"] == "error"));
        let blamed = |words: &str| {
            let says = |error: &&&Value| error["message"].as_str().unwrap().contains(words);
            BTreeSet::from_iter(errors.iter().filter(says).filter_map(|error| table_of(error)))
        };
        assert!(broken.is_subset(&blamed("updates and deletes")), "{own:?}: {broken:?}");
        assert!(blamed("fail under").is_subset(&broken), "{own:?}: {broken:?}");

        // The last fix may make the publication, and must be safe without the others.
        let fixes = Vec::from_iter(problems.iter().filter_map(|problem| problem["fix"].as_str()));
        rig.sql.run("BEGIN").await;
        apply(&mut rig.sql, fixes.last().unwrap()).await;
        rig.sql.run("ROLLBACK").await;
        apply(&mut rig.sql, &fixes.join("\n")).await;

        // What remains needs a primary key, or is a warning that a FULL identity is ruled out.
        let is_18 = product == Product::Postgres18;
        let rules_out_full = |name: &str| {
            name.ends_with("listed")
                || name.starts_with("virtual")
                || (is_18 && name.starts_with("stored") && name.ends_with("shared"))
        };
        for problem in rig.problems() {
            let name = table_of(&problem).unwrap();
            let may_remain = problem["severity"] == "warning" || name.contains("keyless");
            assert!(
                problem["fix"].is_null() && rules_out_full(&name) && may_remain,
                "{own:?}: {problem}"
            );
        }
        for name in failing(&mut rig.sql).await {
            assert!(name.contains("keyless") && rules_out_full(&name), "{own:?}: {name}");
        }
    }
}

on_products!(generated_columns_are_followed: postgres18);
async fn generated_columns_are_followed(product: Product) {
    let schema = "CREATE TABLE s (id INT PRIMARY KEY, n INT, twice INT GENERATED ALWAYS AS (2 * n) STORED); \
                  CREATE TABLE v (id INT PRIMARY KEY, n INT, twice INT GENERATED ALWAYS AS (2 * n)); \
                  INSERT INTO s VALUES (1, 1); INSERT INTO v VALUES (1, 1)";
    let rules =
        "[[rule]]\ntable = 's'\nkeys = ['s:{twice}']\n[[rule]]\ntable = 'v'\nkeys = ['v:{n}']";
    let mut rig = Rig::new(product, schema, rules).await;
    let _follower = rig.follow().await;
    rig.expect("UPDATE s SET n = 2", "-s:2 -s:4 s:6 v:1").await;
    rig.expect("UPDATE v SET n = 2", "-v:1 -v:2 s:4").await;
    rig.expect("DELETE FROM s; DELETE FROM v", "-s:4 s:6 -v:2").await;
}

on_products!(gtids_are_tried_before_they_are_enforced: mysql);
async fn gtids_are_tried_before_they_are_enforced(product: Product) {
    let mut rig = Rig::new(product, "CREATE TABLE old (n INT) ENGINE = MyISAM", "").await;
    rig.sql
        .run(
            "SET GLOBAL gtid_mode = ON_PERMISSIVE; SET GLOBAL gtid_mode = OFF_PERMISSIVE; \
              SET GLOBAL gtid_mode = OFF; SET GLOBAL enforce_gtid_consistency = OFF",
        )
        .await;
    let fix = rig.problems()[0]["fix"].as_str().unwrap().to_owned();
    rig.sql.run(&fix).await;
    rig.sql.run("BEGIN; UPDATE marks SET n = 5; INSERT INTO old VALUES (1); COMMIT").await;
    assert!(rig.check().stdout.contains("go on only if the error log"));
    rig.mend().await;
    rig.check().succeeded();
}
