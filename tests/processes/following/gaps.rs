//! When the follower cannot know what changed, it invalidates all that the rule covers, and says so.

use super::{Product, Rig, says};
use crate::harness::until;

const SCHEMA: &str = "CREATE TABLE items (pad INT, id INT PRIMARY KEY, code INT); CREATE TABLE bystander (id INT PRIMARY KEY); \
                      INSERT INTO items VALUES (7, 1, 11), (8, 2, 22)";
const RULES: &str = "[[rule]]\ntable = 'items'\nkeys = ['item:{id}', 'code:{code}']\nfilter = { name = 'items', item = 'item:{id}' }\n\
                     [[rule]]\ntable = 'bystander'\nkeys = ['by:{id}']";
const ITS_RULE: &str = "-item:99 -code:99 by:1 unrelated";
const ALL_RULES: &str = "-item:99 -by:1 unrelated";

on_each_product!(what_is_unknown_is_invalidated_whole);
async fn what_is_unknown_is_invalidated_whole(product: Product) {
    let mut rig = Rig::new(product, SCHEMA, RULES).await;
    let mut follower = rig.follow().await;
    let filter = rig.cluster.client().await.bloom_filter("items");
    let is_filtered = async |key| !filter.may_contain(key).await.unwrap();
    until("the filter to be built", async || is_filtered("item:3").await).await;

    rig.cache(ITS_RULE).await;
    rig.sql.run("ALTER TABLE items DROP COLUMN pad").await;
    says(&mut follower, "the rule for items").await;
    rig.assert_cached("a change of the schema", ITS_RULE).await;
    rig.expect(
        "UPDATE items SET code = 12 WHERE id = 1",
        "-item:1 -code:11 -code:12 item:11 item:2",
    )
    .await;

    // No one tells the filter of this row, so it must not be believed.
    drop(follower);
    rig.sql.run("INSERT INTO items VALUES (3, 33)").await;
    until("the filter to be bypassed", async || !is_filtered("item:4").await).await;
    rig.cache(ALL_RULES).await;
    rig.sql
        .run(&match product {
            Product::Postgres | Product::Postgres18 => {
                "SELECT pg_drop_replication_slot('ringkeep_shop')".into()
            }
            _ => "FLUSH BINARY LOGS; DO SLEEP(2); PURGE BINARY LOGS BEFORE '2037-01-01'".to_owned(),
        })
        .await;
    follower = rig.spawn();
    says(&mut follower, rig.either("slot was lost", "was purged")).await;
    rig.assert_cached("a lost log", ALL_RULES).await;
    until("the filter to be rebuilt", async || is_filtered("item:4").await).await;
    assert!(!is_filtered("item:3").await);

    if product.is_postgres() {
        rig.sql.run("ALTER TABLE items REPLICA IDENTITY DEFAULT").await;
        rig.expect("UPDATE items SET code = 13 WHERE id = 1", "-item:1 item:2 -code:99 by:1").await;
        rig.cache(ITS_RULE).await;
        rig.sql.run("ALTER PUBLICATION ringkeep_shop DROP TABLE items").await;
        says(&mut follower, "lacks rows").await;
        rig.assert_cached("leaving the publication", ITS_RULE).await;
        rig.mend().await;
        says(&mut follower, "built the filter").await;
    } else {
        rig.expect("SET binlog_row_image = MINIMAL; UPDATE items SET code = 13 WHERE id = 1; SET binlog_row_image = FULL", "-item:1 item:2 -code:99").await;
        rig.expect(
            "SET binlog_format = STATEMENT; UPDATE items SET code = 14; SET binlog_format = ROW",
            ALL_RULES,
        )
        .await;
        rig.expect(
            "SET GLOBAL binlog_row_metadata = MINIMAL; UPDATE items SET code = 15",
            ITS_RULE,
        )
        .await;
        if product == Product::Mysql {
            rig.sql.run("SET GLOBAL gtid_mode = ON_PERMISSIVE").await;
            says(&mut follower, "--check").await;
        }
        rig.mend().await;
        rig.catch_up().await;

        let mut other = rig.database.connect().await;
        other.run("XA START 'x'; DELETE FROM items WHERE id = 2; XA END 'x'; XA PREPARE 'x'").await;
        rig.catch_up().await;
        rig.cache("item:2 by:1").await;
        other.run("XA COMMIT 'x'").await;
        rig.assert_cached("an XA commit", "-item:2 by:1").await;

        rig.sql.run("CREATE TABLE codes (id INT PRIMARY KEY, n INT); INSERT INTO codes VALUES (15, 0); \
                     ALTER TABLE items ADD FOREIGN KEY (code) REFERENCES codes (id) ON DELETE CASCADE").await;
        rig.catch_up().await;
        rig.expect("UPDATE codes SET n = 1", "item:1").await;
        rig.expect("DELETE FROM codes", "-item:1 by:1").await;
    }
    rig.expect("TRUNCATE items", ITS_RULE).await;
    says(&mut follower, "truncated").await;
}
