//! What a changed row invalidates, and when.

use std::time::Duration;

use super::{Product, Rig};
use crate::harness::{http_get, until};

const SCHEMA: &str = "CREATE TABLE items (id INT PRIMARY KEY, shelf VARCHAR(9), price INT); CREATE TABLE late (id INT PRIMARY KEY); \
                      CREATE TABLE other (id INT)";
const RULES: &str = "[[rule]]\ntable = 'items'\nkeys = ['item:{id}', 'items']\ntags = ['on:{shelf}']\nprefixes = ['page:{shelf}:']\n\
                     [[rule]]\ntable = 'late'\nkeys = ['late:{id}']\nrepeat_after = '3s'";

on_each_product!(changes_invalidate_their_keys_and_no_others);
async fn changes_invalidate_their_keys_and_no_others(product: Product) {
    let mut rig = Rig::new(product, SCHEMA, RULES).await;
    rig.cache("before").await;
    let _follower = rig.follow().await;
    rig.assert_cached("a first start", "-before").await;
    rig.expect(
        "INSERT INTO items VALUES (1, 'a', 5), (2, NULL, 5)",
        "-item:1 -item:2 item:3 -items -page:a:1 page:b:1",
    )
    .await;
    rig.expect(
        "UPDATE items SET id = 3, shelf = 'b' WHERE id = 1",
        "-item:1 item:2 -item:3 -page:a:1 -page:b:1 page:c:1",
    )
    .await;
    rig.expect(
        "BEGIN; DELETE FROM items; ROLLBACK; INSERT INTO other VALUES (1)",
        "item:2 item:3 items",
    )
    .await;
    for shelf in ["a", "b"] {
        rig.cluster
            .client()
            .await
            .cache()
            .with_tags([format!("on:{shelf}")])
            .set(shelf, &1)
            .await
            .unwrap();
    }
    rig.expect("DELETE FROM items WHERE id = 3", "item:2 -item:3").await;
    rig.assert_cached("a delete", "a -b").await;

    // The key is cached again only once it has gone, so that nothing but the repeat can delete it.
    rig.cache("late:1").await;
    rig.sql.run("INSERT INTO late VALUES (1)").await;
    let is_gone = async || rig.cached.get("late:1").await.unwrap().is_none();
    until("the first invalidation", is_gone).await;
    rig.cache("late:1").await;
    until("the repeat", is_gone).await;

    waits_until_a_commit_is_visible(&mut rig).await;

    let node = &rig.cluster.nodes[0];
    until("the metrics to show no lag", async || {
        let metrics = http_get(&node.dialer, &node.http_address(), "/metrics").await.1;
        metrics.contains("ringkeep_follower_lag_seconds{follower=\"shop\"} 0.0\n")
    })
    .await;
    let overview = http_get(&node.dialer, &node.http_address(), "/dashboard/overview.json").await.1;
    assert!(overview.contains("first start"), "{overview}");

    if product.is_postgres() {
        let end = rig
            .sql
            .run("INSERT INTO other SELECT generate_series(1, 50000); SELECT pg_current_wal_lsn()")
            .await
            .unwrap();
        let passed =
            format!("CHECKPOINT; SELECT 1 FROM pg_replication_slots WHERE restart_lsn >= '{end}'");
        until("the slot to pass other tables' changes", async || {
            rig.sql.run(&passed).await.is_some()
        })
        .await;
    }
}

/// The commit is logged, and then waits for a replica that does not exist.
async fn waits_until_a_commit_is_visible(rig: &mut Rig) {
    let (hold, release) = match rig.product {
        Product::Postgres | Product::Postgres18 => (
            "ALTER SYSTEM SET synchronous_standby_names = absent; SELECT pg_reload_conf(); SELECT pg_sleep(0.5)",
            "ALTER SYSTEM RESET synchronous_standby_names; SELECT pg_reload_conf()",
        ),
        Product::Mariadb => (
            "SET GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC, GLOBAL rpl_semi_sync_master_timeout = 3000, GLOBAL rpl_semi_sync_master_enabled = 1",
            "",
        ),
        Product::Mysql => (
            "INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'; SET GLOBAL rpl_semi_sync_source_timeout = 3000, rpl_semi_sync_source_enabled = 1",
            "",
        ),
    };
    rig.sql.run(hold).await;
    let mut writer = rig.database.connect().await;
    let written =
        tokio::spawn(async move { writer.run("UPDATE items SET price = 6 WHERE id = 2").await });
    tokio::time::sleep(Duration::from_secs(1)).await;
    let (cache, sql) = (rig.cluster.client().await.cache(), &mut rig.sql);
    cache.invalidate("item:2").await.unwrap();
    let mut price = async || {
        cache
            .get_or_load("item:2", || sql.try_ask("SELECT price FROM items WHERE id = 2"))
            .await
            .unwrap()
    };
    println!("while the commit waits, the price is {:?}", price().await);
    rig.sql.run(release).await;
    written.await.unwrap();
    rig.catch_up().await;
    let price = cache
        .get_or_load("item:2", || rig.sql.try_ask("SELECT price FROM items WHERE id = 2"))
        .await;
    assert_eq!(price.unwrap().unwrap(), "6");
}

/// A type, a value in SQL, and the key that an application would write.
type Spelling = (&'static str, &'static str, &'static str);

const UUID: Spelling =
    ("UUID", "'6ccd780c-baba-1026-9564-5b8c65602400'", "6ccd780c-baba-1026-9564-5b8c65602400");
const ANYWHERE: &[Spelling] = &[
    ("SMALLINT", "-32768", "-32768"),
    ("BIGINT", "-9223372036854775808", "-9223372036854775808"),
    ("DECIMAL(9, 2)", "-0.5", "-0.50"),
    ("DATE", "'0999-01-31'", "0999-01-31"),
];
const IN_POSTGRES: &[Spelling] = &[
    UUID,
    ("TEXT", "'Zoë 鍵 🔑'", "Zoë_鍵_🔑"),
    ("CHAR(5)", "'ab'", "ab"),
    ("BOOLEAN", "true", "true"),
    ("BYTEA", "'\\x6100'", "a\0"),
    ("TIMESTAMPTZ", "'2030-01-02 03:04:00.50+01'", "2030-01-02_02:04:00.5"),
];
const IN_MYSQL: &[Spelling] = &[
    ("POINT", "POINT(1, 2)", ""),
    ("YEAR", "2030", "2030"),
    ("TINYINT UNSIGNED", "255", "255"),
    ("MEDIUMINT", "-8388607", "-8388607"),
    ("MEDIUMINT UNSIGNED", "16777215", "16777215"),
    ("INT(9) UNSIGNED ZEROFILL", "7", "7"),
    ("BIGINT UNSIGNED", "18446744073709551615", "18446744073709551615"),
    ("VARCHAR(9) CHARSET utf8mb4", "'Zoë 鍵 🔑'", "Zoë_鍵_🔑"),
    ("CHAR(9) CHARSET latin1", "'Zoë €'", "Zoë_€"),
    ("VARCHAR(9) CHARSET sjis", "'鍵'", "鍵"),
    ("CHAR(9) CHARSET utf16", "'ab'", "ab"),
    ("TEXT CHARSET koi8r", "'ключ'", "ключ"),
    ("ENUM('a', 'b')", "'a'", "a"),
    ("ENUM('x', 'é') CHARSET latin1", "'é'", "é"),
    ("BINARY(3)", "'a'", "a\0\0"),
    ("DATETIME", "'2030-01-02 03:04:00'", "2030-01-02_03:04:00"),
    ("TIMESTAMP(3) NULL", "FROM_UNIXTIME(1893549840.5)", "2030-01-02_02:04:00.5"),
];

on_each_product!(keys_are_spelled_as_an_application_would);
async fn keys_are_spelled_as_an_application_would(product: Product) {
    let all = match product {
        Product::Postgres | Product::Postgres18 => [ANYWHERE, IN_POSTGRES].concat(),
        Product::Mariadb => [ANYWHERE, IN_MYSQL, &[UUID]].concat(),
        Product::Mysql => [ANYWHERE, IN_MYSQL].concat(),
    };
    let list = |show: &dyn Fn(usize, &Spelling) -> String, is_for_keys: bool, between| {
        let kept =
            all.iter().enumerate().filter(|(_, spelling)| !is_for_keys || !spelling.2.is_empty());
        Vec::from_iter(kept.map(|(n, spelling)| show(n, spelling))).join(between)
    };
    let (columns, values) =
        (list(&|n, s| format!("c{n} {}", s.0), false, ", "), list(&|_, s| s.1.into(), false, ", "));
    let schema = format!(
        "CREATE TABLE kinds (id INT PRIMARY KEY, {columns}); INSERT INTO kinds VALUES (1, {values})"
    );
    let (templates, item) = (
        list(&|n, _| format!("'c{n}:{{c{n}}}'"), true, ", "),
        list(&|n, _| format!("{{c{n}}}"), true, "/"),
    );
    let rules = format!(
        "[[rule]]\ntable = 'kinds'\nkeys = [{templates}]\nfilter = {{ name = 'kinds', item = '{{id}}/{item}' }}"
    );
    let mut rig = Rig::new(product, &schema, &rules).await;
    let _follower = rig.follow().await;

    // The row that was listed from the table must be spelled as those from the log are.
    let (filter, item) = (
        rig.cluster.client().await.bloom_filter("kinds"),
        super::spelled(&format!("/{}", list(&|_, s| s.2.into(), true, "/"))),
    );
    let has = async |id| filter.may_contain(format!("{id}{item}")).await.unwrap();
    until("the filter to be built", async || !has(2).await).await;
    let keys = list(&|n, s| format!("-c{n}:{} c{n}:other", s.2), true, " ");
    rig.expect(&format!("INSERT INTO kinds VALUES (2, {values})"), &keys).await;
    assert!(has(1).await && has(2).await);
    rig.expect("DELETE FROM kinds", &keys).await;
}
