//! The shop's database, in SQLite or PostgreSQL. It knows nothing of Ringkeep but fencing tokens.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tokio_postgres::{NoTls, types::Type};

const SCHEMA: [&str; 2] = [
    "CREATE TABLE IF NOT EXISTS products (
        id BIGINT PRIMARY KEY, name TEXT NOT NULL, price BIGINT NOT NULL, stock BIGINT NOT NULL, token BIGINT NOT NULL
    )",
    "INSERT INTO products
    VALUES (1, 'Tea & biscuits', 4, 20, 0), (2, 'Kettle', 30, 5, 0), (3, 'Teapot', 12, 1, 0) ON CONFLICT DO NOTHING",
];

#[derive(Serialize, Deserialize)]
pub struct Product {
    pub id: i64,
    pub name: String,
    pub price: i64,
    pub stock: i64,
}

#[derive(Clone)]
pub enum Database {
    Sqlite(PathBuf),
    Postgres(Arc<tokio_postgres::Client>),
}

impl Database {
    pub async fn open(place: &str) -> Result<Self> {
        let mut database = Self::Sqlite(place.into());
        if place.starts_with("postgres://") {
            let (client, connection) = tokio_postgres::connect(place, NoTls).await?;
            tokio::spawn(connection);
            database = Self::Postgres(client.into());
        }
        for statement in SCHEMA {
            database.query(statement, []).await?;
        }
        Ok(database)
    }

    async fn query<const N: usize>(
        &self,
        sql: &'static str,
        values: [i64; N],
    ) -> Result<Vec<Product>> {
        match self.clone() {
            Self::Postgres(client) => {
                let product = |row: tokio_postgres::Row| Product {
                    id: row.get(0),
                    name: row.get(1),
                    price: row.get(2),
                    stock: row.get(3),
                };
                let values: Vec<_> = values.iter().map(|value| (value as _, Type::INT8)).collect();
                Ok(client.query_typed(sql, &values).await?.into_iter().map(product).collect())
            }
            Self::Sqlite(file) => {
                let product = |row: &rusqlite::Row| {
                    Ok(Product {
                        id: row.get(0)?,
                        name: row.get(1)?,
                        price: row.get(2)?,
                        stock: row.get(3)?,
                    })
                };
                let query = move || -> rusqlite::Result<_> {
                    let (connection, values) =
                        (rusqlite::Connection::open(file)?, rusqlite::params_from_iter(values));
                    connection
                        .prepare(&sql.replace('$', "?"))?
                        .query_map(values, product)?
                        .collect()
                };
                Ok(tokio::task::spawn_blocking(query).await??)
            }
        }
    }

    pub async fn products(&self) -> Result<Vec<Product>> {
        self.query("SELECT * FROM products ORDER BY id", []).await
    }

    pub async fn product(&self, id: u32) -> Result<Option<Product>> {
        Ok(self.query("SELECT * FROM products WHERE id = $1", [id.into()]).await?.pop())
    }

    /// Also shuts out every earlier holder of the product's lock, which may only be paused.
    pub async fn stock(&self, id: u32, token: u64) -> Result<Option<i64>> {
        let claim = "UPDATE products SET token = CASE WHEN token > $2 THEN token ELSE $2 END WHERE id = $1 RETURNING *";
        Ok(self
            .query(claim, [id.into(), token.try_into()?])
            .await?
            .pop()
            .map(|product| product.stock))
    }

    pub async fn set_stock(&self, id: u32, stock: i64, token: u64) -> Result<()> {
        let update = "UPDATE products SET stock = $2 WHERE id = $1 AND token = $3 RETURNING *";
        let changed = self.query(update, [id.into(), stock, token.try_into()?]).await?;
        ensure!(changed.len() == 1, "the lock on product {id} has passed on");
        Ok(())
    }
}
