//! The certificates that a client trusts and shows.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};

use ringkeep_proto::v1::{Error, ErrorCode};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use crate::dial::root_cause;

/// Every node's certificate has this name, and no client's has. A client checks it in place of the
/// host's, so it can reach a node by any address.
pub const NODE_NAME: &str = "node.ringkeep.internal";

/// The TLS settings of a [`Dialer`](crate::dial::Dialer).
#[derive(Clone)]
pub struct Tls(Arc<RwLock<ClientTlsConfig>>);

impl Tls {
    /// Trusts the authorities in this PEM text, and no others.
    pub fn new(ca_pem: impl AsRef<[u8]>) -> Result<Self, Error> {
        let mut lines = ca_pem.as_ref().split(|&byte| byte == b'\n');
        if !lines.any(|line| line.starts_with(b"-----BEGIN CERTIFICATE-----")) {
            let message = "the authority's file has no line that starts with -----BEGIN CERTIFICATE-----; \
                           give PEM text in ASCII";
            return Err(Error::new(ErrorCode::InvalidArgument, message));
        }
        let ca = Certificate::from_pem(ca_pem);
        Self::checked(ClientTlsConfig::new().ca_certificate(ca).domain_name(NODE_NAME))
    }

    /// Reads a directory from `ringkeep certs`: `ca.pem`, and `cert.pem` with `key.pem` if it has
    /// them.
    pub fn from_dir(dir: impl AsRef<Path>) -> Result<Self, Error> {
        let dir = dir.as_ref();
        let invalid = |message| Error::new(ErrorCode::InvalidArgument, message);
        let read = |name| {
            let path = dir.join(name);
            std::fs::read(&path)
                .map_err(|error| invalid(format!("cannot read {}: {error}", path.display())))
        };
        let in_dir = |error: Error| invalid(format!("{}: {error}", dir.display()));
        let tls = Self::new(read("ca.pem")?).map_err(in_dir)?;
        match dir.join("cert.pem").exists() {
            true => tls.identity(read("cert.pem")?, read("key.pem")?).map_err(|error| {
                invalid(format!(
                    "{}; cert.pem must hold a certificate, and key.pem its key, with no passphrase",
                    in_dir(error)
                ))
            }),
            false => Ok(tls),
        }
    }

    /// Shows this certificate to the nodes. The administrator's needs no password.
    pub fn identity(
        self,
        cert_pem: impl AsRef<[u8]>,
        key_pem: impl AsRef<[u8]>,
    ) -> Result<Self, Error> {
        Self::checked(self.config().identity(Identity::from_pem(cert_pem, key_pem)))
    }

    /// Expects this name instead of a node's, for a proxy that ends TLS itself.
    pub fn server_name(self, name: impl Into<String>) -> Result<Self, Error> {
        Self::checked(self.config().domain_name(name))
    }

    /// Has this and all its clones make their next connections as `new` does.
    pub fn replace(&self, new: &Self) {
        let config = new.config();
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = config;
    }

    pub(crate) fn config(&self) -> ClientTlsConfig {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn checked(config: ClientTlsConfig) -> Result<Self, Error> {
        match Endpoint::from_static("https://localhost").tls_config(config.clone()) {
            Ok(_) => Ok(Self(Arc::new(RwLock::new(config)))),
            Err(error) => {
                let message = format!("the TLS settings cannot be used: {}", root_cause(&error));
                Err(Error::new(ErrorCode::InvalidArgument, message))
            }
        }
    }
}

/// Leaves the key out.
impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}
