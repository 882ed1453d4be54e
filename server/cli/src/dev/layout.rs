//! What a `dev` directory was made with, which holds for as long as the directory does.

use std::io::{self, Write};
use std::path::Path;

use ringkeep_cluster::{DEFAULT_REPLICAS, DEFAULT_SHARDS};
use serde::{Deserialize, Serialize};

use crate::args::Shape;
use crate::failure::{Failure, Result};
use crate::settings::{parse_toml, read_text};
use crate::staged_file::StagedFile;

const FILE: &str = "dev.toml";
const FORMAT: u32 = 1;
const DEFAULT_NODES: u16 = 3;
const DEFAULT_PORT: u16 = 7400;
const RESP_PORT_OFFSET: u16 = 100;
const HTTP_PORT_OFFSET: u16 = 200;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    format: u32,
    pub nodes: u16,
    pub port: u16,
    pub engine: String,
    pub shards: u32,
    pub replicas: u32,
}

/// One node's addresses.
pub struct Ports {
    pub grpc: String,
    pub resp: String,
    pub http: String,
}

/// What the user asked for this time.
#[derive(Default)]
pub struct Requested {
    pub nodes: Option<u16>,
    pub port: Option<u16>,
    pub engine: Option<String>,
    pub shape: Shape,
}

impl Layout {
    pub fn new(requested: &Requested) -> Result<Self> {
        let nodes = requested.nodes.unwrap_or(DEFAULT_NODES);
        let fitting = if u32::from(nodes) < DEFAULT_REPLICAS { 1 } else { DEFAULT_REPLICAS };
        let default_engine = || ringkeep_node::EngineKind::default().to_string();
        let layout = Self {
            format: FORMAT,
            nodes,
            port: requested.port.unwrap_or(DEFAULT_PORT),
            engine: requested.engine.clone().unwrap_or_else(default_engine),
            shards: requested.shape.shards.unwrap_or(DEFAULT_SHARDS),
            replicas: requested.shape.replicas.unwrap_or(fitting),
        };
        layout.validate().map_err(Failure::usage)?;
        Ok(layout)
    }

    fn validate(&self) -> std::result::Result<(), String> {
        ringkeep_cluster::validate_shape(self.nodes.into(), self.shards as usize, self.replicas)
            .map_err(|error| error.to_string())?;
        if self.port == 0 || self.port.checked_add(HTTP_PORT_OFFSET + self.nodes - 1).is_none() {
            let Self { nodes, port, .. } = self;
            return Err(format!(
                "there are not {nodes} ports from {port} on, and from 100 and 200 above it; choose another --port"
            ));
        }
        Ok(())
    }

    pub fn ports(&self) -> impl Iterator<Item = Ports> + use<> {
        let at = |port: u16| format!("127.0.0.1:{port}");
        (self.port..self.port + self.nodes).map(move |port| Ports {
            grpc: at(port),
            resp: at(port + RESP_PORT_OFFSET),
            http: at(port + HTTP_PORT_OFFSET),
        })
    }

    pub fn addresses(&self) -> Vec<String> {
        self.ports().map(|ports| ports.grpc).collect()
    }

    /// The layout in `dir`, if it has one and the request agrees with it.
    pub fn resume(dir: &Path, requested: &Requested) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }

        let path = dir.join(FILE);
        let name = path.display().to_string();
        let unusable = |why: String| {
            Failure::other(why).and("Repair that file, or give another --dir for a new cluster.")
        };
        let text = match read_text(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            text => text.map_err(|error| unusable(format!("cannot read {name}: {error}")))?,
        };
        if parse_toml::<Header>(&name, &text).map_err(unusable)?.format > FORMAT {
            return Err(Failure::other(format!(
                "{name} is in a newer format; use a newer ringkeep"
            )));
        }
        let layout: Self = parse_toml(&name, &text).map_err(unusable)?;
        layout.validate().map_err(|why| unusable(format!("{name}: {why}")))?;

        fn conflict<T: PartialEq + ToString>(asked: Option<T>, kept: T) -> Option<String> {
            asked.filter(|asked| *asked != kept).map(|_| kept.to_string())
        }
        let conflicts = [
            ("nodes", conflict(requested.nodes, layout.nodes)),
            ("port", conflict(requested.port, layout.port)),
            ("engine", conflict(requested.engine.as_ref(), &layout.engine)),
            ("shards", conflict(requested.shape.shards, layout.shards)),
            ("replicas", conflict(requested.shape.replicas, layout.replicas)),
        ];
        match conflicts.into_iter().find_map(|(flag, kept)| Some((flag, kept?))) {
            None => Ok(Some(layout)),
            Some((flag, kept)) => Err(Failure::other(format!(
                "{} holds a cluster made with --{flag} {kept}; leave --{flag} out to resume it, \
                 or give another --dir for a new cluster",
                dir.display()
            ))),
        }
    }

    pub fn save(&self, dir: &Path) -> io::Result<()> {
        let text = toml::to_string(self).map_err(io::Error::other)?;
        let mut staged = StagedFile::beside(&dir.join(FILE))?;
        write!(staged.file, "# Written by `ringkeep dev`. The data here depends on it.\n{text}")?;
        staged.publish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_fit_the_nodes_and_ports_fit_their_range() {
        let with = |nodes, port| {
            Layout::new(&Requested { nodes: Some(nodes), port, ..Requested::default() })
        };
        assert_eq!([1, 2, 3, 7].map(|nodes| with(nodes, None).unwrap().replicas), [1, 1, 3, 3]);
        assert_eq!(with(2, Some(65_334)).unwrap().ports().last().unwrap().http, "127.0.0.1:65535");
        assert!(with(3, Some(65_334)).is_err());
    }

    #[test]
    fn a_directory_resumes_only_as_it_was_made() {
        let dir = tempfile::tempdir().unwrap();
        let engine = |name: &str| Requested { engine: Some(name.into()), ..Requested::default() };
        let resume = |requested| Layout::resume(dir.path(), &requested);
        assert_eq!(resume(engine("sled")).unwrap(), None);
        let layout = Layout::new(&engine("sled")).unwrap();
        layout.save(dir.path()).unwrap();
        assert_eq!(resume(Requested::default()).unwrap(), Some(layout));
        assert!(resume(engine("fjall")).unwrap_err().message.contains("--engine sled"));
        std::fs::write(dir.path().join(FILE), "format = 2").unwrap();
        assert!(resume(Requested::default()).unwrap_err().message.contains("newer format"));
    }
}
