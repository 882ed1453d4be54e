//! Nothing in the log, and no crash of its server, stops the follower or leaves a stale key.

use std::fs::File;
use std::time::Duration;

use super::database::{Database, Sql};
use super::{Product, Rig, says};
use crate::harness::{MIB, until};

const SCHEMA: &str =
    "CREATE TABLE items (id INT PRIMARY KEY, name TEXT); INSERT INTO items VALUES (1, 'a')";
const RULES: &str = "[[rule]]\ntable = 'items'\nkeys = ['item:{id}']";

on_products!(rows_may_pass_the_server_s_packet_limit: mariadb mysql);
async fn rows_may_pass_the_server_s_packet_limit(product: Product) {
    let schema = "SET GLOBAL max_allowed_packet = 1048576; CREATE TABLE other (body LONGBLOB); \
                  CREATE TABLE items (id INT PRIMARY KEY, name LONGTEXT CHARSET latin1); \
                  INSERT INTO other VALUES (REPEAT('a', 900000)); INSERT INTO items VALUES (1, 'é')";
    let mut rig =
        Rig::new(product, schema, "[[rule]]\ntable = 'items'\nkeys = ['item:{id}', 'name:{name}']")
            .await;
    let _follower = rig.follow().await;
    rig.expect("UPDATE other SET body = REPEAT('b', 900000)", "item:1 name:é").await;
    // The follower also has the server convert this text, which must fit that limit.
    for letter in ["à", "ü"] {
        let update = format!("UPDATE items SET name = REPEAT('{letter}', 900000)");
        rig.expect(&update, "-item:1 item:2 name:b").await;
    }
}

on_products!(a_commit_that_a_crash_cut_off_is_a_gap: mariadb);
async fn a_commit_that_a_crash_cut_off_is_a_gap(product: Product) {
    let mut rig = Rig::new(product, SCHEMA, RULES).await;
    let _follower = rig.follow().await;
    rig.cache("item:1 unrelated").await;
    let path = rig.sql.run("SELECT CONCAT(@@log_bin_basename, '.000001')").await.unwrap();
    let binlog = File::options().write(true).open(path).unwrap();
    let length = || binlog.metadata().unwrap().len();
    let mut writer = rig.database.connect().await;
    let insert = "INSERT INTO items SELECT seq, REPEAT('a', 5000) FROM seq_2_to_8000";
    tokio::spawn(async move { writer.try_ask(insert).await });
    until("the insert to reach the binlog", async || {
        (0..50).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            length() > MIB
        })
    })
    .await;
    rig.database.kill();
    // In case the kill fell between two events.
    binlog.set_len(length() - 1).unwrap();
    rig.sql = rig.database.restart().await;
    rig.assert_cached("a cut-off commit", "-item:1 unrelated").await;
    rig.expect("DELETE FROM items WHERE id = 1", "-item:1 item:2").await;
}

on_products!(text_that_the_server_cannot_send_is_a_gap: postgres postgres18);
async fn text_that_the_server_cannot_send_is_a_gap(product: Product) {
    let database = Database::start(product).await;
    let mut sql = Sql::connect(product, database.port, "postgres").await.unwrap();
    sql.run("DROP DATABASE shop; CREATE DATABASE shop ENCODING SQL_ASCII TEMPLATE template0").await;
    let mut rig = Rig::on(database, SCHEMA, RULES).await;
    let mut follower = rig.follow().await;

    // A connection that breaks now and then is no reason for a gap.
    rig.cache("item:1").await;
    for _ in 0..4 {
        rig.catch_up().await;
        rig.sql.run("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots").await;
        says(&mut follower, "following the database").await;
    }
    rig.assert_cached("broken connections", "item:1").await;

    rig.expect("UPDATE items SET name = E'caf\\xE9'", "-item:1 -item:2 unrelated").await;
    says(&mut follower, "again and again at one position").await;
    rig.expect("INSERT INTO items VALUES (2, 'b')", "item:1 -item:2").await;
}

on_each_product!(a_crash_is_a_gap_and_a_clean_restart_is_none);
async fn a_crash_is_a_gap_and_a_clean_restart_is_none(product: Product) {
    let mut rig = Rig::new(product, SCHEMA, RULES).await;
    let mut follower = rig.follow().await;
    rig.cache("item:1").await;
    rig.sql.run(rig.either("ALTER SYSTEM SET wal_writer_delay = '10s'", "FLUSH BINARY LOGS")).await;
    rig.database.shut_down().await;
    rig.sql = rig.database.restart().await;
    rig.assert_cached("a clean restart", "item:1").await;

    // A reader caches what was committed, and the crash may then undo that.
    rig.sql
        .run(rig.either(
            "SET synchronous_commit = off",
            "SET GLOBAL innodb_flush_log_at_trx_commit = 0",
        ))
        .await;
    rig.sql.run("UPDATE items SET name = 'undone'").await;
    rig.cache("item:1 item:2 unrelated").await;
    rig.sql = rig.database.restart().await;
    rig.assert_cached("a crash", "-item:1 -item:2 unrelated").await;
    says(&mut follower, "has crashed").await;
}
