//! The cluster and namespace that a client command works on, and how it gets in.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use ringkeep_client::{Client, DEFAULT_TIMEOUT};
use ringkeep_routing::dial::Dialer;
use ringkeep_routing::tls::Tls;

use crate::args::Common;
use crate::cluster::admin::Admin;
use crate::failure::{Failure, Result};
use crate::parse;
use crate::settings::{Settings, read_password};

const DEFAULT_ENDPOINT: &str = "127.0.0.1:7400";

pub struct Target {
    endpoints: Vec<String>,
    namespace: String,
    pub timeout: Option<Duration>,
    pub tls_dir: Option<PathBuf>,
    user: Option<String>,
    password: Option<String>,
    password_file: Option<PathBuf>,
    via_proxy: bool,
    /// It gets into a node that has no room for more clients.
    pub is_operator: bool,
}

impl Target {
    pub fn new(common: Common, settings: &Settings) -> Result<Self> {
        let endpoints = settings.get("endpoints", common.endpoints, parse::endpoints)?;
        let namespace = settings.get("namespace", common.namespace, parse::namespace)?;
        Ok(Self {
            endpoints: endpoints.map_or_else(|| vec![DEFAULT_ENDPOINT.into()], |list| list.0),
            namespace: namespace.unwrap_or_default(),
            timeout: settings.get("timeout", common.timeout, parse::duration)?,
            tls_dir: settings.get("tls_dir", common.tls_dir, parse::path)?,
            user: settings.get("user", common.user, parse::text)?,
            password: settings
                .get("password", None, parse::text)?
                .filter(|_| common.password_file.is_none()),
            password_file: settings.get("password_file", common.password_file, parse::path)?,
            via_proxy: settings
                .get("via_proxy", common.via_proxy, parse::boolean)?
                .unwrap_or(false),
            is_operator: false,
        })
    }

    /// For work that a node does as a client of its own cluster.
    pub fn of_node(address: String, tls_dir: Option<PathBuf>) -> Self {
        Self {
            endpoints: vec![address],
            namespace: String::new(),
            timeout: None,
            tls_dir,
            user: None,
            password: None,
            password_file: None,
            via_proxy: false,
            is_operator: true,
        }
    }

    /// `None` unless one was named.
    pub fn namespace(&self) -> Option<&str> {
        Some(&self.namespace[..]).filter(|name| !name.is_empty())
    }

    pub fn timeout_or(&self, default: Duration) -> Duration {
        self.timeout.unwrap_or(default)
    }

    pub async fn connect(&self) -> Result<Client> {
        let mut builder = Client::builder().namespace(&self.namespace).dialer(self.dialer()?);
        if let Some(timeout) = self.timeout {
            builder = builder.connect_timeout(timeout);
        }
        Ok(builder.timeout(self.timeout_or(DEFAULT_TIMEOUT)).connect(&self.endpoints).await?)
    }

    pub fn admin(&self) -> Result<Admin> {
        Ok(Admin { dialer: self.dialer()?, endpoints: self.endpoints.clone(), ..Admin::default() })
    }

    fn dialer(&self) -> Result<Dialer> {
        let misuse = |error: ringkeep_proto::v1::Error| Failure::usage(error.to_string());
        let tls = self.tls_dir.as_ref().map(Tls::from_dir).transpose().map_err(misuse)?;
        let mut dialer = Dialer::default().with_tls(tls);
        if let Some(user) = &self.user {
            dialer = dialer.with_user(user, &self.password()?);
        } else if self.password_file.is_some() {
            return Err(Failure::usage("--password-file needs --user"));
        }
        if self.is_operator {
            dialer = dialer.exempt();
        }
        dialer.check().map_err(misuse)?;
        Ok(if self.via_proxy { dialer.through(&self.endpoints) } else { dialer })
    }

    fn password(&self) -> Result<String> {
        match (&self.password, &self.password_file) {
            (Some(password), _) => Ok(password.clone()),
            (None, Some(path)) => File::open(path).and_then(read_password).map_err(|error| {
                Failure::usage(format!("cannot read the password in {}: {error}", path.display()))
            }),
            (None, None) => Err(Failure::usage(
                "--user needs a password, in --password-file or RINGKEEP_PASSWORD",
            )),
        }
    }
}
