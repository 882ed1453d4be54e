//! Products, read through the cache and sold under a lock.

use anyhow::Result;
use ringkeep_client::{Cache, Client, cached, locked};

use crate::database::{Database, Product};

#[derive(Clone)]
pub struct Catalog {
    pub database: Database,
    pub client: Client,
    pub cache: Cache,
}

impl Catalog {
    #[cached(cache = self.cache, key = "products")]
    pub async fn products(&self) -> Result<Vec<Product>> {
        self.database.products().await
    }

    #[cached(cache = self.cache, key = "product:{id}", ttl = "10m")]
    pub async fn product(&self, id: u32) -> Result<Option<Product>> {
        self.database.product(id).await
    }

    /// Returns whether there was one to sell. A real shop would take the payment in the middle.
    #[locked(client = self.client, name = "stock:{id}", wait = "30s", fence = fence)]
    pub async fn sell(&self, id: u32) -> Result<bool> {
        let Some(stock @ 1..) = self.database.stock(id, fence.token()).await? else {
            return Ok(false);
        };
        let keys = [format!("product:{id}"), "products".into()];
        self.cache.update(keys, || self.database.set_stock(id, stock - 1, fence.token())).await?;
        Ok(true)
    }
}
