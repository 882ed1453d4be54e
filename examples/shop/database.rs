//! The shop's SQLite database, which knows nothing of Ringkeep but fencing tokens.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use rusqlite::{Connection, OptionalExtension, Row};
use serde::{Deserialize, Serialize};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS products (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL, stock INTEGER NOT NULL, token INTEGER NOT NULL
    );
    INSERT OR IGNORE INTO products
    VALUES (1, 'Tea & biscuits', 20, 0), (2, 'Kettle', 5, 0), (3, 'Teapot', 1, 0);";

#[derive(Serialize, Deserialize)]
pub struct Product {
    pub id: u32,
    pub name: String,
    pub stock: u32,
}

#[derive(Clone)]
pub struct Database(PathBuf);

fn product(row: &Row) -> rusqlite::Result<Product> {
    Ok(Product { id: row.get("id")?, name: row.get("name")?, stock: row.get("stock")? })
}

impl Database {
    pub async fn open(file: &str) -> Result<Self> {
        let database = Self(file.into());
        database.run(|sql| sql.execute_batch(SCHEMA)).await?;
        Ok(database)
    }

    async fn run<T: Send + 'static>(
        &self,
        query: impl FnOnce(Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let file = self.0.clone();
        Ok(tokio::task::spawn_blocking(|| query(Connection::open(file)?)).await??)
    }

    pub async fn products(&self) -> Result<Vec<Product>> {
        self.run(|sql| {
            sql.prepare("SELECT * FROM products ORDER BY id")?.query_map([], product)?.collect()
        })
        .await
    }

    pub async fn product(&self, id: u32) -> Result<Option<Product>> {
        self.run(move |sql| {
            sql.query_row("SELECT * FROM products WHERE id = ?", [id], product).optional()
        })
        .await
    }

    /// Also shuts out every earlier holder of the product's lock, which may only be paused.
    pub async fn stock(&self, id: u32, token: u64) -> Result<Option<u32>> {
        let claim = "UPDATE products SET token = max(token, ?2) WHERE id = ?1 RETURNING stock";
        self.run(move |sql| sql.query_row(claim, (id, token), |row| row.get(0)).optional()).await
    }

    pub async fn set_stock(&self, id: u32, stock: u32, token: u64) -> Result<()> {
        let update = "UPDATE products SET stock = ?2 WHERE id = ?1 AND token = ?3";
        let changed = self.run(move |sql| sql.execute(update, (id, stock, token))).await?;
        ensure!(changed == 1, "the lock on product {id} has passed on");
        Ok(())
    }
}
