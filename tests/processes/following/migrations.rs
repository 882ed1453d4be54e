//! Changes that reach a table by a side way.

use std::fs;

use super::{Product, Rig, says};
use crate::harness::run;

#[test]
#[ignore = "needs a database server; see `tests/faults --help`"]
fn postgres_renames_partitions_enums_and_heirs() {
    run(async {
        let schema = "CREATE TYPE mood AS ENUM ('a'); CREATE TABLE t (id INT PRIMARY KEY, mood mood); INSERT INTO t VALUES (1, 'a'); \
                      CREATE TABLE p (id INT PRIMARY KEY, n INT) PARTITION BY RANGE (id); \
                      CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (9); INSERT INTO p VALUES (1, 0)";
        let rules =
            "[[rule]]\ntable = 't'\nkeys = ['t:{id}']\n[[rule]]\ntable = 'p'\nkeys = ['p:{id}']";
        let mut rig = Rig::new(Product::Postgres, schema, rules).await;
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
    });
}

#[test]
#[ignore = "needs a database server; see `tests/faults --help`"]
fn mariadb_cascades_from_another_schema_and_replicas() {
    run(async {
        let cascade = "ON DELETE CASCADE); INSERT INTO";
        let schema = format!(
            "CREATE DATABASE far; CREATE TABLE far.a (id INT PRIMARY KEY); INSERT INTO far.a VALUES (1); \
             CREATE TABLE far.b (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES far.a (id) {cascade} far.b VALUES (1); \
             CREATE TABLE c (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES far.b (id) {cascade} c VALUES (1)"
        );
        let mut rig =
            Rig::new(Product::Mariadb, &schema, "[[rule]]\ntable = 'c'\nkeys = ['c:{id}']").await;
        let _follower = rig.follow().await;
        rig.expect("DELETE FROM far.a", "-c:1 other").await;

        rig.sql.run("SET GLOBAL gtid_slave_pos = '5-2-1'").await;
        assert!(rig.check().stdout.contains("log_slave_updates"));
    });
}
