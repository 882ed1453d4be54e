//! A small shop, of which any number of instances can share one database and one cluster.
//! `examples/shop/run` starts two.
//!
//! Usage: shop SQLITE-FILE|POSTGRES-URL HOST:PORT

mod catalog;
mod database;
mod pages;

use anyhow::{Result, bail};
use ringkeep_client::{Client, Sessions};
use tower_sessions::cookie::time::Duration;
use tower_sessions::{Expiry, SessionManagerLayer};

use crate::catalog::Catalog;
use crate::database::Database;

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [file, listen] = &arguments[..] else {
        bail!("usage: shop SQLITE-FILE|POSTGRES-URL HOST:PORT")
    };
    let endpoints = std::env::var("RINGKEEP_ENDPOINTS").unwrap_or("127.0.0.1:7400".into());
    let client = Client::connect(endpoints.split(',')).await?;

    let cache = client.cache();
    let catalog = Catalog { database: Database::open(file).await?, client: client.clone(), cache };
    let sessions = Sessions::new(&client);
    // The cookie is not marked Secure only because the example has no TLS.
    let logins = SessionManagerLayer::new(sessions.clone())
        .with_secure(false)
        .with_expiry(Expiry::OnInactivity(Duration::minutes(30)))
        .with_always_save(true);

    let listener = tokio::net::TcpListener::bind(listen).await?;
    println!("http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, pages::router(catalog, sessions).layer(logins)).await?)
}
