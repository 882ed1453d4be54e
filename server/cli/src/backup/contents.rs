//! Reads a whole backup to check it, and says what it holds.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use ringkeep_proto::v1::{self, Operation, backup_entry::Kind};
use ringkeep_proto::{HexId, namespace_or_default};
use serde::Serialize;

use super::file::Reader;
use super::place::Archive;
use super::restore::{start_of, write_of};
use crate::failure::{Failure, Result};
use crate::output::{Output, counted, printable, timestamp};

/// One namespace of a backup, under the name that it gets.
#[derive(Clone)]
pub struct Selection {
    pub from: String,
    pub to: String,
    /// The filter whose pages come next is selected.
    wants_pages: bool,
}

impl Selection {
    pub fn new(from: &str, to: Option<&str>) -> Self {
        let [from, to] = [from, to.unwrap_or(from)].map(|name| namespace_or_default(name).into());
        Self { from, to, wants_pages: false }
    }

    /// Must be given a backup's chunks in order.
    pub fn apply(&mut self, chunk: &mut v1::ExportShardResponse) {
        chunk.entries.retain_mut(|entry| {
            let (namespace, is_filter) = match &mut entry.kind {
                Some(Kind::Key(key)) => (&mut key.namespace, false),
                Some(Kind::Namespace(set)) => (&mut set.namespace, false),
                Some(Kind::Bloom(bloom)) => (&mut bloom.namespace, true),
                Some(Kind::Page(_)) => return self.wants_pages,
                None => return true,
            };
            let is_wanted = namespace_or_default(namespace) == self.from;
            self.wants_pages = if is_filter { is_wanted } else { self.wants_pages };
            namespace.clone_from(&self.to);
            is_wanted
        });
    }
}

/// What a backup holds. The fields that are not skipped are the JSON of it.
#[derive(Default, Serialize)]
pub struct Contents {
    cluster_id: String,
    taken_at_us: u64,
    pub keys: u64,
    filters: u64,
    namespace_settings: usize,
    users: usize,
    caveats: Vec<String>,
    #[serde(skip)]
    pub user_names: Vec<String>,
    #[serde(skip)]
    pub revision: u64,
    #[serde(skip)]
    pub settings: BTreeMap<String, v1::SetNamespaceRequest>,
    #[serde(skip)]
    pub checksum: Bytes,
    #[serde(skip)]
    keys_by_namespace: BTreeMap<String, u64>,
}

pub fn unusable(archive: &Archive, error: io::Error) -> Failure {
    Failure::refused("invalid_argument", format!("cannot use the backup {archive}: {error}"))
}

impl Contents {
    pub fn read(archive: &Archive, only: Option<&Selection>, out: Output) -> Result<Self> {
        let read = Self::read_all(archive, only.cloned(), out).and_then(|contents| match only {
            Some(only) => contents.narrowed_to(only),
            None => Ok(contents),
        });
        let mut contents = read.map_err(|error| unusable(archive, error))?;
        contents.leave_out_caches();
        Ok(contents)
    }

    /// The namespace keeps its policy, whatever its new name suggests.
    fn narrowed_to(mut self, only: &Selection) -> io::Result<Self> {
        let Selection { from, to, .. } = only;
        let saved = self.settings.get(to).and_then(|set| set.settings);
        let settings = saved.unwrap_or_else(|| v1::NamespaceSettings::initial(from));
        if settings.policy() == v1::Policy::Cache {
            return Err(io::Error::other(format!(
                "{from} is a cache, whose keys are not restored"
            )));
        }
        if self.keys + self.filters == 0 && saved.is_none() {
            return Err(io::Error::other(format!("it has nothing in the namespace {from}")));
        }
        let set = v1::SetNamespaceRequest {
            namespace: to.clone(),
            settings: Some(settings),
            ..Default::default()
        };
        self.settings = [(to.clone(), set)].into();
        Ok(Self { users: 0, user_names: Vec::new(), ..self })
    }

    fn read_all(archive: &Archive, mut only: Option<Selection>, out: Output) -> io::Result<Self> {
        let (mut reader, mut contents) = (Reader::open(archive)?, Self::default());
        let bar = out.progress("Checking the backup", None);
        while let Some(mut chunk) = reader.next()? {
            only.iter_mut().for_each(|only| only.apply(&mut chunk));
            contents.revision = contents.revision.max(chunk.revision);
            for entry in chunk.entries {
                contents.count(entry.kind).map_err(|error| io::Error::other(error.message))?;
            }
            bar.set_position(contents.keys);
        }
        let header = reader.header;
        Ok(Self {
            cluster_id: HexId(header.cluster_id).to_string(),
            taken_at_us: header.taken_at_us,
            namespace_settings: contents.settings.len(),
            users: header.users.len(),
            user_names: header.users.into_iter().map(|user| user.name).collect(),
            caveats: header.caveats,
            checksum: reader.checksum.unwrap_or_default(),
            ..contents
        })
    }

    fn count(&mut self, entry: Option<Kind>) -> std::result::Result<(), v1::Error> {
        let write: Operation = match entry {
            Some(Kind::Key(key)) => {
                self.keys += u64::from(!key.continued);
                *self.keys_by_namespace.entry(key.namespace.clone()).or_default() +=
                    u64::from(!key.continued);
                write_of(key, None)
            }
            Some(Kind::Bloom(bloom)) => {
                self.filters += 1;
                start_of(&bloom).into()
            }
            Some(Kind::Page(page)) => {
                v1::LoadBloomRequest { build: 1, pages: vec![page], ..Default::default() }.into()
            }
            Some(Kind::Namespace(set)) => {
                let known = self.settings.entry(set.namespace.clone()).or_default();
                if set.version >= known.version {
                    *known = set.clone();
                }
                set.into()
            }
            None => return Err(v1::Error::invalid("it holds data of a newer release; upgrade")),
        };
        write.validate()
    }

    /// Release 0.1.0 saved plain values in caches too. Restoring them would undo the invalidations
    /// that came after the backup.
    pub fn is_cache(&self, namespace: &str) -> bool {
        let set = self.settings.get(namespace).and_then(|set| set.settings);
        set.unwrap_or_else(|| v1::NamespaceSettings::initial(namespace)).policy()
            == v1::Policy::Cache
    }

    fn leave_out_caches(&mut self) {
        let in_caches = self.keys_by_namespace.iter().filter(|(name, _)| self.is_cache(name));
        let cached: u64 = in_caches.map(|(_, keys)| keys).sum();
        self.keys -= cached;
        if cached > 0 {
            let keys = counted(cached, "key");
            self.caveats.push(format!("It also has {keys} of caches, which a restore leaves out."));
        }
    }

    pub fn render(&self) -> String {
        let text = format!(
            "{}, {}, {} and {}, taken from cluster {} at {}.",
            counted(self.keys, "key"),
            counted(self.filters, "filter"),
            counted(self.namespace_settings, "namespace setting"),
            counted(self.users, "user"),
            self.cluster_id,
            timestamp(self.taken_at_us),
        );
        self.caveats.iter().fold(text, |text, caveat| format!("{text}\n  {}", printable(caveat)))
    }
}
