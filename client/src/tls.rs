//! The certificates that a client trusts and shows.

use std::fmt;
use std::path::Path;

use ringkeep_routing::tls;

use crate::Result;

/// TLS settings for [`ClientBuilder::tls`](crate::ClientBuilder::tls).
#[derive(Clone)]
pub struct Tls(pub(crate) tls::Tls);

impl Tls {
    /// Trusts the authorities in this PEM text, and no others.
    pub fn new(ca_pem: impl AsRef<[u8]>) -> Result<Self> {
        Ok(Self(tls::Tls::new(ca_pem)?))
    }

    /// Reads a directory from `ringkeep certs`: `ca.pem`, and `cert.pem` with `key.pem` if it has
    /// them.
    pub fn from_dir(dir: impl AsRef<Path>) -> Result<Self> {
        Ok(Self(tls::Tls::from_dir(dir)?))
    }

    /// Shows this certificate to the nodes. The administrator's needs no password.
    pub fn identity(self, cert_pem: impl AsRef<[u8]>, key_pem: impl AsRef<[u8]>) -> Result<Self> {
        Ok(Self(self.0.identity(cert_pem, key_pem)?))
    }

    /// Expects this name instead of a node's, for a proxy that ends TLS itself.
    pub fn server_name(self, name: impl Into<String>) -> Result<Self> {
        Ok(Self(self.0.server_name(name)?))
    }
}

impl From<tls::Tls> for Tls {
    fn from(tls: tls::Tls) -> Self {
        Self(tls)
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
