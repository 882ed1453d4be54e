//! `ringkeep follow`, on real databases. `tests/faults databases` runs these.

/// Makes a test for each of the named products, from an `async fn(Product)`.
macro_rules! on_products {
    ($test:ident: $($name:ident)*) => {
        mod $test {$(
            #[test]
            #[ignore = "needs a database server; see `tests/faults --help`"]
            fn $name() {
                crate::harness::run(super::$test(product!($name)));
            }
        )*}
    };
}

#[rustfmt::skip]
macro_rules! product {
    (postgres) => { super::Product::Postgres };
    (postgres18) => { super::Product::Postgres18 };
    (mariadb) => { super::Product::Mariadb };
    (mysql) => { super::Product::Mysql };
}

macro_rules! on_each_product {
    ($test:ident) => {
        on_products!($test: postgres postgres18 mariadb mysql);
    };
}

mod access;
mod advice;
mod at_scale;
mod database;
mod faults;
mod gaps;
mod migrations;
mod obstacles;
mod rows;

use std::fs;

use ringkeep_client::Client;
use ringkeep_storage::EngineKind::Fjall;

use self::database::{Database, Product, Sql};
use crate::harness::{Background, Cluster, Output, Spec, until};

/// A cluster, a database, and rules for both.
struct Rig {
    cluster: Cluster,
    /// In the cache's namespace.
    cached: Client,
    database: Database,
    sql: Sql,
    product: Product,
    /// The one that the rules give.
    password: &'static str,
}

impl Rig {
    /// Every problem that `follow --check` can mend is mended by the statements that it prints.
    async fn new(product: Product, schema: &str, rules: &str) -> Self {
        Self::on(Database::start(product).await, schema, rules).await
    }

    async fn on(database: Database, schema: &str, rules: &str) -> Self {
        let (cluster, product) = (Cluster::start(Spec::standard(Fjall)).await, database.product);
        let (cached, sql) =
            (cluster.client().await.with_namespace("cache"), database.connect().await);
        let mut rig = Self { cluster, cached, database, sql, product, password: "s%40cret" };
        rig.sql.run(&format!("CREATE TABLE marks (id INT PRIMARY KEY, n INT); INSERT INTO marks VALUES (1, 0); {schema}")).await;
        rig.set_rules(rules);
        rig.cluster
            .command(&["follow", &rig.cluster.path("rules.toml")])
            .assert_failed(3, "would be missed");
        rig.mend().await;
        rig
    }

    /// Adds the rule that `catch_up` needs.
    fn set_rules(&self, rules: &str) {
        let (scheme, password) = (self.either("postgres", "mysql"), self.password);
        let (port, authority) = (self.database.port, self.database.authority());
        let text = format!(
            "name = 'shop'\ndatabase = '{scheme}://follower:{password}@localhost:{port}/shop'\ntls_ca = {authority:?}\n\
             [[rule]]\ntable = 'marks'\nkeys = ['mark']\n{rules}"
        );
        fs::write(self.cluster.scratch("rules.toml"), text).unwrap();
    }

    fn either<T>(&self, postgres: T, other: T) -> T {
        if self.product.is_postgres() { postgres } else { other }
    }

    fn check(&self) -> Output {
        self.cluster.command(&["follow", "--check", "--json", &self.cluster.path("rules.toml")])
    }

    fn problems(&self) -> Vec<serde_json::Value> {
        let report = self.check();
        let problems = report.json()["problems"].as_array().unwrap().clone();
        assert_eq!(report.code, Some(i32::from(!problems.is_empty())));
        problems
    }

    async fn mend(&mut self) {
        let fixes = |problems: Vec<serde_json::Value>| {
            Vec::from_iter(
                problems.iter().filter_map(|problem| problem["fix"].as_str().map(String::from)),
            )
        };
        let mut found = fixes(self.problems());
        assert!(!found.is_empty());
        // A right may bring a further problem to light.
        for _ in 0..2 {
            for line in found.iter().flat_map(|fix| fix.lines()) {
                self.sql.run(line.split("--").next().unwrap()).await;
            }
            found = fixes(self.problems());
        }
        assert_eq!(found, [""; 0]);
    }

    fn spawn(&self) -> Background {
        self.cluster.spawn(&["follow", "rules.toml"])
    }

    async fn follow(&mut self) -> Background {
        let mut follower = self.spawn();
        says(&mut follower, "following the database").await;
        follower
    }

    /// Returns once every earlier commit is handled.
    async fn catch_up(&mut self) {
        // The first mark may go in one batch with earlier changes, or with a gap.
        for _ in 0..2 {
            self.cached.put("mark", "").await.unwrap();
            self.sql.run("UPDATE marks SET n = n + 1").await;
            until("the follower to catch up", async || {
                self.cached.get("mark").await.unwrap().is_none()
            })
            .await;
        }
    }

    /// Caches keys, which have spaces between them, and then runs statements. The keys that start
    /// with `-` must go, and the others must stay.
    async fn expect(&mut self, statements: &str, keys: &str) {
        self.cache(keys).await;
        self.sql.run(statements).await;
        self.assert_cached(statements, keys).await;
    }

    async fn cache(&self, keys: &str) {
        self.cached.put_many(keys.split(' ').map(|key| (spelled(key), ""))).await.unwrap();
    }

    async fn assert_cached(&mut self, after: &str, keys: &str) {
        self.catch_up().await;
        for key in keys.split(' ') {
            let is_gone = self.cached.get(spelled(key)).await.unwrap().is_none();
            assert_eq!(is_gone, key.starts_with('-'), "{key} after {after}");
        }
    }
}

/// `_` stands for a space.
fn spelled(key: &str) -> String {
    key.trim_start_matches('-').replace('_', " ")
}

async fn says(follower: &mut Background, text: &str) {
    loop {
        let line = follower.line().await;
        eprintln!("follower: {line}");
        if line.contains(text) {
            return;
        }
    }
}
