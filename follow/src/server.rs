//! Where the database is, and how to get in.

use std::net::IpAddr;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use url::Url;

const EXAMPLE: &str = "write postgres://USER@HOST:PORT/DATABASE, or the same with mysql://";

#[derive(Clone, Copy, PartialEq)]
pub enum Product {
    Postgres,
    /// Or MariaDB.
    Mysql,
}

/// It is not `Debug`, so that its password reaches no log.
#[derive(Clone)]
pub struct Server {
    pub product: Product,
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
    pub database: String,
    pub uses_tls: bool,
    /// The public authorities unless set.
    pub tls_ca: Option<PathBuf>,
}

impl Server {
    /// An error never quotes the URL.
    pub fn parse(url: &str) -> Result<Self, String> {
        let url = Url::parse(url).map_err(|error| {
            format!(
                "the database is no URL ({error}); {EXAMPLE}. Percent-encode any password in it"
            )
        })?;
        let (product, default_port) = match url.scheme() {
            "postgres" | "postgresql" => (Product::Postgres, 5432),
            "mysql" | "mariadb" => (Product::Mysql, 3306),
            _ => return Err(format!("the database is of an unknown kind; {EXAMPLE}")),
        };
        if url.query().is_some() || url.fragment().is_some() {
            return Err("the database's URL takes no options; for TLS, set tls or tls_ca".into());
        }
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let required = |what, text: &str| match text.is_empty() {
            true => Err(format!("the database's URL has no {what}; {EXAMPLE}")),
            false => Ok(decode(text)),
        };
        let host = required("host", url.host_str().unwrap_or_default().trim_matches(['[', ']']))?;
        if host.contains('/') {
            return Err("a Unix socket cannot be followed; give a host and a port".into());
        }
        let is_local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        Ok(Self {
            product,
            host,
            port: url.port().unwrap_or(default_port),
            user: required("user", url.username())?,
            password: decode(url.password().unwrap_or_default()),
            database: required("database", url.path().trim_start_matches('/'))?,
            uses_tls: !is_local,
            tls_ca: None,
        })
    }

    pub fn unreachable(&self) -> String {
        let how = if self.uses_tls { "with" } else { "without" };
        format!("cannot connect to {}:{} as {:?}, {how} TLS", self.host, self.port, self.user)
    }
}
