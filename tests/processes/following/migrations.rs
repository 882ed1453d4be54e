//! Changes that reach a table by a side way.

use std::fs;

use super::{Product, Rig, says};

on_products!(renames_partitions_enums_and_heirs: postgres postgres18);
async fn renames_partitions_enums_and_heirs(product: Product) {
    let schema = "CREATE TYPE mood AS ENUM ('a'); CREATE TABLE t (id INT PRIMARY KEY, mood mood); INSERT INTO t VALUES (1, 'a'); \
                      CREATE TABLE p (id INT PRIMARY KEY, n INT) PARTITION BY RANGE (id); \
                      CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (9); INSERT INTO p VALUES (1, 0)";
    let rules =
        "[[rule]]\ntable = 't'\nkeys = ['t:{id}']\n[[rule]]\ntable = 'p'\nkeys = ['p:{id}']";
    let mut rig = Rig::new(product, schema, rules).await;
    let mut follower = rig.follow().await;
    for (statements, keys) in [
        (
            "ALTER TABLE t RENAME TO u; UPDATE u SET mood = NULL; ALTER TABLE u RENAME TO t",
            "-t:1 p:1",
        ),
        ("ALTER TYPE mood RENAME VALUE 'a' TO 'z'", "-t:1 p:1"),
        (
            "ALTER TABLE p DETACH PARTITION p1; UPDATE p1 SET n = 7; ALTER TABLE p ATTACH PARTITION p1 FOR VALUES FROM (0) TO (9)",
            "t:1 -p:1",
        ),
    ] {
        rig.cache(keys).await;
        rig.sql.run(&format!("BEGIN; {statements}; COMMIT")).await;
        says(&mut follower, "following the database").await;
        rig.assert_cached(statements, keys).await;
    }
    rig.sql.run("CREATE TABLE heir () INHERITS (t)").await;
    says(&mut follower, "give it a rule of its own").await;

    let path = rig.cluster.scratch("rules.toml");
    fs::write(&path, format!("cache = 'db1'\n{}", fs::read_to_string(&path).unwrap())).unwrap();
    assert!(rig.check().stdout.contains("db1 is a store"));
    fs::write(&path, format!("allow_store = true\n{}", fs::read_to_string(&path).unwrap()))
        .unwrap();
    assert!(!rig.check().stdout.contains("db1 is a store"));
}

on_products!(changes_that_postgres_does_not_publish: postgres postgres18);
async fn changes_that_postgres_does_not_publish(product: Product) {
    let schema = "CREATE SCHEMA app; CREATE TABLE app.t (id INT PRIMARY KEY, n INT); INSERT INTO app.t VALUES (1, 0); \
                  CREATE TABLE p (id INT PRIMARY KEY, n INT) PARTITION BY RANGE (id); \
                  CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (9); INSERT INTO p VALUES (1, 0); \
                  CREATE PUBLICATION ringkeep_shop FOR TABLE marks, p, TABLES IN SCHEMA app";
    let rules =
        "[[rule]]\ntable = 'app.t'\nkeys = ['t:{id}']\n[[rule]]\ntable = 'p1'\nkeys = ['p:{id}']";
    let mut rig = Rig::new(product, schema, rules).await;
    let mut follower = rig.follow().await;
    let alter = "ALTER PUBLICATION ringkeep_shop";
    for (away, table, back, keys) in [
        (
            format!("{alter} DROP TABLES IN SCHEMA app"),
            "app.t",
            format!("{alter} ADD TABLES IN SCHEMA app"),
            "-t:1 p:1",
        ),
        (
            "ALTER TABLE app.t SET UNLOGGED".into(),
            "app.t",
            "ALTER TABLE app.t SET LOGGED".into(),
            "-t:1 p:1",
        ),
        (format!("{alter} DROP TABLE p"), "p1", format!("{alter} ADD TABLE p"), "t:1 -p:1"),
        (
            "ALTER TABLE p DETACH PARTITION p1".into(),
            "p1",
            "ALTER TABLE p ATTACH PARTITION p1 DEFAULT".into(),
            "t:1 -p:1",
        ),
    ] {
        // In one transaction, so that no inspection sees the state between.
        rig.cache(keys).await;
        rig.sql.run(&format!("BEGIN; {away}; UPDATE {table} SET n = n + 1; {back}; COMMIT")).await;
        says(&mut follower, "following the database").await;
        rig.assert_cached(&away, keys).await;
    }

    drop(follower);
    rig.set_rules("[[rule]]\ntable = 'p'\nkeys = ['p:{id}']");
    rig.sql.run("CREATE UNLOGGED TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (19)").await;
    let problem = &rig.problems()[0];
    assert!(
        problem["severity"] == "error" && problem.to_string().contains("p2 is unlogged"),
        "{problem}"
    );
    rig.mend().await;
    let _follower = rig.follow().await;
    rig.expect("INSERT INTO p VALUES (10, 0)", "-p:10 p:1").await;

    rig.sql
        .run(
            "CREATE FOREIGN DATA WRAPPER none; CREATE SERVER far FOREIGN DATA WRAPPER none; \
              ALTER TABLE p DROP CONSTRAINT p_pkey; \
              CREATE FOREIGN TABLE p3 PARTITION OF p FOR VALUES FROM (20) TO (29) SERVER far",
        )
        .await;
    assert!(rig.check().stdout.contains("p3 is a foreign table"));
}

on_products!(cascades_hidden_statements_engines_and_replicas: mariadb);
async fn cascades_hidden_statements_engines_and_replicas(product: Product) {
    let cascade = "ON DELETE CASCADE); INSERT INTO";
    let schema = format!(
        "CREATE DATABASE far; CREATE TABLE far.a (id INT PRIMARY KEY); INSERT INTO far.a VALUES (1); \
             CREATE TABLE far.b (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES far.a (id) {cascade} far.b VALUES (1); \
             CREATE TABLE c (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES far.b (id) {cascade} c VALUES (1)"
    );
    let mut rig = Rig::new(product, &schema, "[[rule]]\ntable = 'c'\nkeys = ['c:{id}']").await;
    let _follower = rig.follow().await;
    rig.expect("DELETE FROM far.a", "-c:1 other").await;

    rig.sql
        .run(
            "INSERT INTO far.a VALUES (1); INSERT INTO far.b VALUES (1); INSERT INTO c VALUES (1); \
                  CREATE FUNCTION f() RETURNS INT DETERMINISTIC RETURN 1",
        )
        .await;
    rig.catch_up().await;
    rig.expect("ANALYZE TABLE c", "c:1").await;
    for statement in ["ANALYZE UPDATE c SET id = 1", "CREATE TABLE made AS SELECT f()"] {
        let statements =
            format!("SET binlog_format = STATEMENT; {statement}; SET binlog_format = ROW");
        rig.expect(&statements, "-c:1 other").await;
    }

    rig.sql.run("CREATE TABLE merged (id INT) ENGINE = MERGE").await;
    rig.set_rules("[[rule]]\ntable = 'merged'\nkeys = ['m:{id}']");
    assert!(rig.check().stdout.contains("keeps its rows elsewhere"));
    rig.sql.run("SET GLOBAL gtid_slave_pos = '5-2-1'").await;
    assert!(rig.check().stdout.contains("log_slave_updates"));
}
