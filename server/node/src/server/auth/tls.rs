//! A node's certificates: the files, their reloading and expiry, and whom a peer's certificate names.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use ringkeep_routing::tls::{NODE_NAME, Tls};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::danger::ServerCertVerifier;
use tokio_rustls::rustls::client::{Resumption, WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::{
    CertificateError, ClientConfig, Error::InvalidCertificate, RootCertStore, ServerConfig, crypto,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use x509_cert::{Certificate, der::Decode};

use crate::Error;
use crate::core::Core;
use crate::server::driver::{Handle, now};

/// A client whose certificate has this name may do all but speak as a node.
pub const ADMINISTRATOR_NAME: &str = "admin.ringkeep.internal";
const FILES: [&str; 3] = ["ca.pem", "cert.pem", "key.pem"];
/// Between warnings that a certificate is running out.
const WARNING_INTERVAL: Duration = Duration::from_secs(3_600);
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// Whom a verified certificate names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bearer {
    Node,
    Administrator,
}

impl Bearer {
    pub fn of(certificate: &CertificateDer) -> Option<Self> {
        let parsed = ParsedCertificate::try_from(certificate).ok()?;
        let names = [(Self::Node, NODE_NAME), (Self::Administrator, ADMINISTRATOR_NAME)];
        let has = |name| verify_server_name(&parsed, &dns_name(name)).is_ok();
        names.into_iter().find(|(_, name)| has(name)).map(|(bearer, _)| bearer)
    }
}

fn dns_name(name: &'static str) -> ServerName<'static> {
    name.try_into().expect("a valid name")
}

type Contents = [Vec<u8>; 3];

/// When the certificates in use run out, in Unix time.
#[derive(Clone, Copy, PartialEq)]
pub struct Expiry {
    own_s: u64,
    /// Nodes do not check this, but most other TLS clients do.
    authority_s: u64,
}

impl Expiry {
    pub fn first_s(self) -> u64 {
        self.own_s.min(self.authority_s)
    }
}

/// When each certificate in a PEM file runs out, in Unix time.
fn ends_s(pem: &[u8]) -> impl Iterator<Item = u64> {
    let parsed =
        CertificateDer::pem_slice_iter(pem).flatten().flat_map(|der| Certificate::from_der(&der));
    parsed.map(|parsed| parsed.tbs_certificate.validity.not_after.to_unix_duration().as_secs())
}

pub struct Certificates {
    dir: PathBuf,
    loaded: RwLock<(Contents, TlsAcceptor, TlsConnector)>,
    /// For the node's own connections.
    pub client: Tls,
    /// The files have changed, and cannot be used.
    pub reload_failed: AtomicBool,
}

impl Certificates {
    pub fn load(dir: &Path) -> Result<Self, Error> {
        let loaded = read(dir).and_then(|contents| Ok((parse(&contents)?, contents)));
        let ((acceptor, connector, client), contents) = loaded.map_err(|cause| {
            Error::Settings(format!(
                "cannot use the certificates in {dir:?}: {cause}; give --tls-dir a node's \
                 directory from `ringkeep certs`"
            ))
        })?;
        let loaded = RwLock::new((contents, acceptor, connector));
        Ok(Self { dir: dir.into(), loaded, client, reload_failed: false.into() })
    }

    pub fn expiry(&self) -> Expiry {
        let [ca, cert, _] = &self.loaded.read().unwrap_or_else(PoisonError::into_inner).0;
        // While authorities are being rotated, the old one may run out with no harm.
        let authority_s = ends_s(ca).max().unwrap_or(u64::MAX);
        Expiry { own_s: ends_s(cert).min().unwrap_or(u64::MAX), authority_s }
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.loaded.read().unwrap_or_else(PoisonError::into_inner).1.clone()
    }

    /// Shakes hands with another node, for frames.
    pub async fn connect(&self, tcp: TcpStream) -> std::io::Result<TlsStream<TcpStream>> {
        let connector = self.loaded.read().unwrap_or_else(PoisonError::into_inner).2.clone();
        connector.connect(dns_name(NODE_NAME), tcp).await
    }

    /// Takes up changed files for new connections. Files that do not fit, as when they are being
    /// copied one by one, leave the old ones in use.
    pub async fn keep_fresh(self: Arc<Self>, node: &Handle) {
        let (mut known, mut warned) = (None, None);
        loop {
            let expiry = self.expiry();
            if known.replace(expiry) != Some(expiry) {
                let tell = move |core: &mut Core, _| {
                    core.set_certificate_expiry(Duration::from_secs(expiry.own_s));
                    Ok(())
                };
                let _ = node.visit(tell).await;
            }
            let now = now();
            let state = (
                expiry,
                now.wall_us / 1_000_000 > expiry.first_s(),
                now.mono.as_secs() / WARNING_INTERVAL.as_secs(),
            );
            if warned.replace(state) != Some(state)
                && let Some(when) =
                    ringkeep_cluster::health::running_out(expiry.first_s(), now.wall_us)
            {
                tracing::warn!(dir = ?self.dir, "a certificate {when}; renew it with `ringkeep certs`");
            }
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let this = self.clone();
            let Ok(result) = tokio::task::spawn_blocking(move || this.reload()).await else {
                return;
            };
            let had_failed = self.reload_failed.swap(result.is_err(), Relaxed);
            if let (Err(cause), false) = (result, had_failed) {
                tracing::warn!(dir = ?self.dir, cause, "the certificates have changed, but the old ones stay in use");
            }
        }
    }

    fn reload(&self) -> Result<(), String> {
        let contents = read(&self.dir)?;
        if contents != self.loaded.read().unwrap_or_else(PoisonError::into_inner).0 {
            let (acceptor, connector, client) = parse(&contents)?;
            self.client.replace(&client);
            *self.loaded.write().unwrap_or_else(PoisonError::into_inner) =
                (contents, acceptor, connector);
            tracing::info!("reloaded the certificates");
        }
        Ok(())
    }
}

fn read(dir: &Path) -> Result<Contents, String> {
    let [ca, cert, key] =
        FILES.map(|name| std::fs::read(dir.join(name)).map_err(|e| format!("{name}: {e}")));
    Ok([ca?, cert?, key?])
}

fn certificates(name: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    all.ok()
        .filter(|all| !all.is_empty())
        .ok_or(format!("{name} holds no certificate as PEM text in ASCII"))
}

fn parse([ca, cert, key]: &Contents) -> Result<(TlsAcceptor, TlsConnector, Tls), String> {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds with only a C compiler"
    )]
    let provider = Arc::new(crypto::ring::default_provider());
    let mut roots = RootCertStore::empty();
    for authority in certificates("ca.pem", ca)? {
        roots.add(authority).map_err(|error| format!("ca.pem: {error}"))?;
    }
    let (roots, chain) = (Arc::new(roots), certificates("cert.pem", cert)?);
    // The parser's own error could quote a line of the key.
    let private = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| "key.pem holds no key as PEM text in ASCII")?;

    let servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone());
    let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
    let servers = servers.build().map_err(|error| error.to_string())?;
    let clients = clients.allow_unauthenticated().build().map_err(|error| error.to_string())?;
    // Peers will check it both ways, and their errors would be in another node's log.
    let (own, intermediates, now) = (&chain[0], &chain[1..], UnixTime::now());
    (servers.verify_server_cert(own, intermediates, &dns_name(NODE_NAME), &[], now))
        .and_then(|_| clients.verify_client_cert(own, intermediates, now))
        .map_err(|error| match error {
            InvalidCertificate(CertificateError::ExpiredContext { .. }) => {
                "cert.pem has expired".into()
            }
            _ => format!("cert.pem is no node's certificate under ca.pem ({error})"),
        })?;

    let mut dialing = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            let builder = builder.with_root_certificates(roots);
            builder.with_client_auth_cert(chain.clone(), private.clone_key())
        })
        .map_err(|error| format!("key.pem is not the key of cert.pem ({error})"))?;
    // A resumed session would skip the check of certificates that have expired since.
    dialing.resumption = Resumption::disabled();

    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            builder.with_client_cert_verifier(clients).with_single_cert(chain, private)
        })
        .map_err(|error| format!("key.pem is not the key of cert.pem ({error})"))?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let client = Tls::new(ca).and_then(|tls| tls.identity(cert, key)).map_err(|e| e.to_string())?;
    Ok((Arc::new(config).into(), Arc::new(dialing).into(), client))
}
