//! `ringkeep follow`, on real databases. `tests/faults databases` runs these.

/// Makes a test for each product of an `async fn(Product)`.
macro_rules! on_each_product {
    ($test:ident) => {
        mod $test {
            on_each_product!($test, postgres: Postgres, mariadb: Mariadb, mysql: Mysql);
        }
    };
    ($test:ident, $($name:ident: $product:ident),*) => {$(
        #[test]
        #[ignore = "needs a database server; see `tests/faults --help`"]
        fn $name() {
            crate::harness::run(super::$test(crate::following::database::Product::$product));
        }
    )*};
}

mod at_scale;
mod database;
mod faults;
mod gaps;
mod migrations;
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
}

impl Rig {
    /// Every problem that `follow --check` can mend is mended by the statements that it prints.
    async fn new(product: Product, schema: &str, rules: &str) -> Self {
        let (cluster, database) =
            (Cluster::start(Spec::standard(Fjall)).await, Database::start(product).await);
        let (cached, sql) =
            (cluster.client().await.with_namespace("cache"), database.connect().await);
        let mut rig = Self { cluster, cached, database, sql, product };
        rig.sql.run(&format!("CREATE TABLE marks (id INT PRIMARY KEY, n INT); INSERT INTO marks VALUES (1, 0); {schema}")).await;
        let scheme = rig.either("postgres", "mysql");
        let (port, authority) = (rig.database.port, rig.database.authority());
        let text = format!(
            "name = 'shop'\ndatabase = '{scheme}://follower:s%40cret@localhost:{port}/shop'\ntls_ca = {authority:?}\n\
             [[rule]]\ntable = 'marks'\nkeys = ['mark']\n{rules}"
        );
        fs::write(rig.cluster.scratch("rules.toml"), text).unwrap();
        rig.cluster
            .command(&["follow", &rig.cluster.path("rules.toml")])
            .assert_failed(3, "would be missed");
        rig.mend().await;
        rig
    }

    fn either<T>(&self, postgres: T, other: T) -> T {
        if self.product == Product::Postgres { postgres } else { other }
    }

    fn check(&self) -> Output {
        self.cluster.command(&["follow", "--check", "--json", &self.cluster.path("rules.toml")])
    }

    async fn mend(&mut self) {
        let fixes = |report: Output| {
            let problems = report.json()["problems"].as_array().unwrap().clone();
            assert_eq!(report.code, Some(i32::from(!problems.is_empty())));
            Vec::from_iter(
                problems.iter().filter_map(|problem| problem["fix"].as_str().map(String::from)),
            )
        };
        let mut found = fixes(self.check());
        assert!(!found.is_empty());
        // A right may bring a further problem to light.
        for _ in 0..2 {
            for line in found.iter().flat_map(|fix| fix.lines()) {
                self.sql.run(line.split("--").next().unwrap()).await;
            }
            found = fixes(self.check());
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
