//! The cluster and namespace that a client command works on.

use std::time::Duration;

use ringkeep_client::{Client, DEFAULT_TIMEOUT};

use crate::args::Common;
use crate::failure::Result;
use crate::parse;
use crate::settings::Settings;

const DEFAULT_ENDPOINT: &str = "127.0.0.1:7400";

pub struct Target {
    pub endpoints: Vec<String>,
    namespace: String,
    timeout: Option<Duration>,
}

impl Target {
    pub fn new(common: Common, settings: &Settings) -> Result<Self> {
        let endpoints = settings.get("endpoints", common.endpoints, parse::endpoints)?;
        let namespace = settings.get("namespace", common.namespace, parse::namespace)?;
        Ok(Self {
            endpoints: endpoints.map_or_else(|| vec![DEFAULT_ENDPOINT.into()], |list| list.0),
            namespace: namespace.unwrap_or_default(),
            timeout: settings.get("timeout", common.timeout, parse::duration)?,
        })
    }

    pub fn timeout_or(&self, default: Duration) -> Duration {
        self.timeout.unwrap_or(default)
    }

    pub async fn connect(&self) -> Result<Client> {
        let mut builder = Client::builder().namespace(&self.namespace);
        if let Some(timeout) = self.timeout {
            builder = builder.connect_timeout(timeout);
        }
        Ok(builder.timeout(self.timeout_or(DEFAULT_TIMEOUT)).connect(&self.endpoints).await?)
    }
}
