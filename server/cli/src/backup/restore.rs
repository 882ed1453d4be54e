//! `restore`: checks a whole backup, and then writes it into an empty cluster, or one namespace of it
//! into an empty namespace.
//!
//! A marker key names the backup while that runs. It lets the same restore be repeated after an
//! interruption, and keeps any other out.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use indicatif::ProgressBar;
use prost::Message;
use ringkeep_client::Client;
use ringkeep_proto::limits::MAX_BLOOM_PAGES;
use ringkeep_proto::v1::put_user_request::Secret;
use ringkeep_proto::v1::{self, Operation, backup_entry::Kind, put_request::Expiry};
use ringkeep_proto::{HexId, schedule};
use ringkeep_routing::WireClient;
use serde_json::json;

use super::contents::{Contents, Selection, unusable};
use super::file::Reader;
use super::place::Archive;
use crate::args::Caution;
use crate::cluster::admin::{Admin, CALL_TIMEOUT, Found};
use crate::confirm::confirm;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, counted, printable};
use crate::signal::interruptible;
use crate::target::Target;
use crate::transfer::entry::{expiry_of, set_expiry};
use crate::transfer::writer::write_all;
use crate::users;

pub const MARKER_NAMESPACE: &str = "_restore";
pub const NAMESPACE_MARKER_PREFIX: &str = "namespace/";
const MARKER_KEY: &str = "unfinished";
/// A new cluster has keys there as soon as it has a schedule, or a Sentinel client.
const SELF_FILLING_NAMESPACES: [&str; 2] = [schedule::NAMESPACE, "_redis"];
/// How far the old cluster's time, and so its tokens, may have been ahead of the new one's.
const SKEW_ALLOWANCE_US: u64 = 3_600 * 1_000_000;
/// A slow engine makes writers wait, and nothing is gained by giving up.
const WRITE_TIMEOUT: Duration = Duration::from_secs(50);
const BATCH_KEYS: usize = 1_000;
const BATCH_BYTES: usize = 256 << 10;
const BATCHES_IN_FLIGHT: usize = 4;

/// `backup --check`, which needs no cluster.
pub fn check(archive: &Archive, out: Output) -> Result<Exit> {
    let contents = Contents::read(archive, None, out)?;
    out.result(&contents, format_args!("{archive} is intact: {}", contents.render()))
        .map(|()| Exit::Done)
}

/// `namespace` is the one to restore, and the name that it gets instead of its own.
pub async fn run(
    mut archive: Archive,
    namespace: (Option<String>, Option<String>),
    caution: Caution,
    target: &Target,
    out: Output,
) -> Result<Exit> {
    let only = match namespace {
        (None, Some(_)) => return Err(Failure::usage("--as needs --namespace")),
        (_, Some(to)) if to.starts_with('_') => {
            return Err(Failure::usage(
                "names that start with _ are for Ringkeep's own namespaces",
            ));
        }
        (from, to) => from.map(|from| Selection::new(&from, to.as_deref())),
    };
    archive.place.make_rereadable().map_err(|error| unusable(&archive, error))?;
    let mut contents = Contents::read(&archive, only.as_ref(), out)?;
    let (admin, client) = (target.admin()?, target.connect().await?);
    let marker = client.with_namespace(MARKER_NAMESPACE);
    let marker_key = only
        .as_ref()
        .map_or(MARKER_KEY.into(), |only| format!("{NAMESPACE_MARKER_PREFIX}{}", only.to));
    let mark =
        [&contents.checksum, only.as_ref().map_or("", |only| &only.from).as_bytes()].concat();
    let is_resumed = match marker.get(marker_key.clone()).await? {
        Some(record) if record.value == mark => true,
        Some(_) if only.is_none() => {
            return Err(not_empty("an unfinished restore of another backup"));
        }
        _ => check_empty(&client, only.as_ref()).await.map(|()| false)?,
    };
    if only.is_some() {
        // Settings that someone has given the live namespace stay.
        let live = client.wire().forward_list_namespaces().await?.namespaces;
        contents.settings.retain(|name, _| {
            let initial = Some(v1::NamespaceSettings::initial(name));
            live.iter().all(|live| live.name != *name || live.settings == initial)
        });
    }
    let found = admin.find(CALL_TIMEOUT).await?;
    // Also shows, before anything is written, that the caller is an administrator.
    let existing_users = users::list(&admin, &found, false).await?;
    let existing = existing_users.iter().map(|user| user.name.as_str());
    let kept_users: Vec<_> =
        existing.filter(|name| contents.user_names.iter().any(|saved| saved == name)).collect();
    let what = only.as_ref().map(|only| format!(" namespace {} as {}", only.from, only.to));
    let mut plan = format!(
        "Plan: restore{} into cluster {}: {}",
        what.unwrap_or_default(),
        HexId(found.map.cluster_id),
        contents.render()
    );
    if is_resumed {
        plan +=
            "\n  It resumes an unfinished restore, and overwrites keys that were written since.";
    }
    if !kept_users.is_empty() {
        plan += &format!(
            "\n  These users exist already, and keep their passwords and rights: {}.",
            kept_users.join(", ")
        );
    }
    let mut json =
        json!({ "dry_run": caution.dry_run, "backup": contents, "kept_users": kept_users });
    if caution.dry_run {
        let text = format!("{plan}\n\nThis was a dry run; nothing has changed.");
        return out.result(&json, text).map(|()| Exit::Done);
    }
    confirm(caution, &plan, "Restore it?", out)?;

    // Anew, since the time has moved on.
    let found = admin.find(CALL_TIMEOUT).await?;
    if found.cluster_time_us == 0 {
        return Err(Failure::unavailable("the cluster does not know its time yet; try again"));
    }
    let restore = async {
        if !is_resumed {
            let put = marker.put(marker_key.clone(), mark);
            if only.is_some() { put } else { put.if_absent() }.await?;
        }
        let client = client.with_timeout(target.timeout_or(WRITE_TIMEOUT));
        let bar = out.progress("Restoring keys", Some(contents.keys));
        let mut restore =
            Restore { client: &client, found: &found, since: Instant::now(), bar, expired: 0 };
        if only.is_none() {
            restore.raise_revisions(contents.revision).await?;
        }
        let header = restore.write(&archive, only.clone(), &contents).await?;
        // Last, so that no budget refuses or evicts what the old cluster held.
        for set in contents.settings.values() {
            client
                .wire()
                .forward_set_namespace(v1::SetNamespaceRequest { version: 0, ..set.clone() })
                .await?;
        }
        if only.is_none() {
            add_users(&admin, &found, header.users, &existing_users).await?;
        }
        marker.delete(marker_key).await?;
        Ok(restore.expired)
    };
    let unfinished = |failure: Failure| {
        Failure::other(failure.message).and("The restore is unfinished; run it again.")
    };
    let expired = interruptible(restore).await.map_err(unfinished)?;
    let restored = contents.keys - expired;
    let rest = if expired > 0 { format!("; {expired} more had expired") } else { String::new() };
    (json["restored"], json["expired"]) = (restored.into(), expired.into());
    out.result(&json, format_args!("Restored {}{rest}.", counted(restored, "key")))
        .map(|()| Exit::Done)
}

pub const UNFINISHED: &str =
    "a restore is unfinished, so keys are missing; if it is not running, run it again";

/// False too if the marker cannot be read in time.
pub async fn is_unfinished(admin: &Admin, found: &Found) -> bool {
    let client = WireClient::from_map(found.map.clone(), admin.dialer.clone());
    let get = v1::GetRequest {
        namespace: MARKER_NAMESPACE.into(),
        key: MARKER_KEY.into(),
        ..Default::default()
    };
    let outcome = client.with_timeout(CALL_TIMEOUT).forward(get.into()).await;
    let marker = v1::GetResponse::try_from(outcome).ok().and_then(|response| response.record);
    marker.is_some_and(|marker| marker.collection.is_none())
}

/// A warning for each namespace whose restore is unfinished. None if they cannot be read in time.
pub async fn unfinished_namespaces(client: &WireClient) -> Vec<String> {
    let (namespace, prefix) = (MARKER_NAMESPACE.into(), NAMESPACE_MARKER_PREFIX.into());
    let markers = client.forward_scan(v1::ScanRequest { namespace, prefix, ..Default::default() });
    let warn = |marker: v1::Item| {
        let key = printable(&marker.key);
        format!(
            "the restore of {} is unfinished; run it again, or give it up with `ringkeep del -n \
             {MARKER_NAMESPACE} {key}`",
            key.replacen('/', " ", 1)
        )
    };
    markers.await.unwrap_or_default().items.into_iter().map(warn).collect()
}

fn not_empty(holds: &str) -> Failure {
    let message = format!("the cluster is not empty: it holds {holds}; restore into a new cluster");
    Failure::refused("not_empty", message)
}

async fn check_empty(client: &Client, only: Option<&Selection>) -> Result<()> {
    let has_keys = async |name: &str| -> Result<bool> {
        Ok(client.with_namespace(name).scan("").omit_values().items().try_next().await?.is_some())
    };
    if let Some(Selection { to, .. }) = only {
        let message = format!("the namespace {to} is not empty; flush it, or restore --as another");
        return if has_keys(to).await? {
            Err(Failure::refused("not_empty", message))
        } else {
            Ok(())
        };
    }
    // A count includes the dead keys that await the sweep.
    for namespace in client.list_namespaces().await?.iter().filter(|namespace| namespace.keys > 0) {
        if !SELF_FILLING_NAMESPACES.contains(&&namespace.name[..])
            && has_keys(&namespace.name).await?
        {
            return Err(not_empty(&format!("keys in namespace {}", namespace.name)));
        }
    }
    Ok(())
}

/// A user that the new cluster has already stays as it is, and may be the caller.
async fn add_users(
    admin: &Admin,
    found: &Found,
    saved: Vec<v1::User>,
    existing: &[v1::User],
) -> Result<()> {
    for v1::User { name, rights, password_hash, default_namespace } in saved {
        if existing.iter().all(|user| user.name != name) {
            let secret = Some(Secret::PasswordHash(password_hash));
            users::put(
                admin,
                found,
                v1::PutUserRequest { name, rights, secret, default_namespace },
            )
            .await?;
        }
    }
    Ok(())
}

/// The entries of a collection may be written in any order.
pub(super) fn write_of(entry: v1::BackupKey, expiry: Option<Expiry>) -> Operation {
    let v1::BackupKey { namespace, key, value, collection, elements, .. } = entry;
    let Some(v1::Collection { kind, runs, .. }) = collection.map(|collection| *collection) else {
        return v1::PutRequest { namespace, key, value, expiry, ..Default::default() }.into();
    };
    let expire = set_expiry(namespace.clone(), key.clone(), expiry);
    let put = v1::PutElementsRequest { namespace, key, kind, elements, runs, fence: None };
    v1::TxnRequest { success: vec![put.into(), expire], ..Default::default() }.into()
}

pub(super) fn start_of(bloom: &v1::BackupBloom) -> v1::StartBloomBuildRequest {
    let v1::BackupBloom { namespace, name, capacity, error_rate, .. } = bloom.clone();
    v1::StartBloomBuildRequest { namespace, name, capacity, error_rate, needs_vouching: false }
}

struct Restore<'a> {
    client: &'a Client,
    found: &'a Found,
    /// When `found` had its cluster time.
    since: Instant,
    bar: ProgressBar,
    expired: u64,
}

impl Restore<'_> {
    fn time_us(&self) -> u64 {
        self.found.cluster_time_us + self.since.elapsed().as_micros() as u64
    }

    /// The old cluster went on giving out tokens after the backup, up to its own time.
    async fn raise_revisions(&self, highest: u64) -> Result<()> {
        let raise = Operation::from(v1::RaiseRevisionRequest {
            revision: highest.max(self.time_us() + SKEW_ALLOWANCE_US),
        });
        raise.validate()?;
        let raise = |shard| {
            self.client.wire().call_shard::<v1::RaiseRevisionResponse>(shard, raise.clone())
        };
        try_join_all((0..self.found.map.shard_count()).map(raise)).await?;
        Ok(())
    }

    async fn write(
        &mut self,
        archive: &Archive,
        mut only: Option<Selection>,
        contents: &Contents,
    ) -> Result<super::file::Header> {
        let mut reader = Reader::open(archive).map_err(|error| unusable(archive, error))?;
        let (mut batch, mut bytes, mut flying) = (Vec::new(), 0, FuturesUnordered::new());
        let mut filter: Option<v1::LoadBloomRequest> = None;
        while let Some(mut chunk) = reader.next().map_err(|error| unusable(archive, error))? {
            only.iter_mut().for_each(|only| only.apply(&mut chunk));
            for entry in chunk.entries.into_iter().filter_map(|entry| entry.kind) {
                match entry {
                    Kind::Key(key) if only.is_none() && contents.is_cache(&key.namespace) => {}
                    Kind::Key(key) => {
                        bytes += key.encoded_len();
                        batch.extend(self.put_of(key));
                    }
                    Kind::Bloom(bloom) => {
                        self.finish_filter(filter.take()).await?;
                        filter = Some(self.start_filter(bloom).await?);
                    }
                    Kind::Page(page) => self.add_page(filter.as_mut(), page).await?,
                    Kind::Namespace(_) => {}
                }
                if batch.len() >= BATCH_KEYS || bytes >= BATCH_BYTES {
                    flying.push(write_all(self.client, std::mem::take(&mut batch)));
                    bytes = 0;
                }
                if flying.len() >= BATCHES_IN_FLIGHT {
                    self.bar.inc(flying.next().await.unwrap_or(Ok(0))?);
                }
            }
        }
        if reader.checksum.as_ref() != Some(&contents.checksum) {
            return Err(Failure::other(format!("{archive} was replaced after it was checked")));
        }
        self.finish_filter(filter).await?;
        flying.push(write_all(self.client, batch));
        while let Some(written) = flying.next().await {
            self.bar.inc(written?);
        }
        Ok(reader.header)
    }

    /// A key keeps its deadline, so a session that has run out since the backup stays ended.
    fn put_of(&mut self, entry: v1::BackupKey) -> Option<v1::Call> {
        let left_ms = |deadline_us: u64| deadline_us.saturating_sub(self.time_us()) / 1_000;
        let ttl_ms = (entry.deadline_us != 0).then(|| left_ms(entry.deadline_us));
        if ttl_ms == Some(0) && !entry.continued {
            self.expired += 1;
            return None;
        }
        // The start of its collection may be there, and must not stay without it.
        let expiry = ttl_ms.map(|ms| expiry_of(ms.max(1), self.time_us()));
        Some(v1::Call { operation: Some(write_of(entry, expiry)), ..Default::default() })
    }

    async fn start_filter(&self, bloom: v1::BackupBloom) -> Result<v1::LoadBloomRequest> {
        let v1::StartBloomBuildResponse { build, .. } =
            self.client.wire().forward(start_of(&bloom).into()).await.try_into()?;
        let v1::BackupBloom { namespace, name, items, .. } = bloom;
        Ok(v1::LoadBloomRequest { namespace, name, build, items, pages: Vec::new() })
    }

    async fn add_page(
        &self,
        filter: Option<&mut v1::LoadBloomRequest>,
        page: v1::BloomPage,
    ) -> Result<()> {
        let filter = filter.ok_or_else(|| Failure::other("the backup has a page of no filter"))?;
        filter.pages.push(page);
        if filter.pages.len() >= MAX_BLOOM_PAGES {
            self.load(filter).await?;
        }
        Ok(())
    }

    async fn load(&self, filter: &mut v1::LoadBloomRequest) -> Result<()> {
        let load =
            v1::LoadBloomRequest { pages: std::mem::take(&mut filter.pages), ..filter.clone() };
        let v1::LoadBloomResponse {} = self.client.wire().forward(load.into()).await.try_into()?;
        Ok(())
    }

    async fn finish_filter(&self, filter: Option<v1::LoadBloomRequest>) -> Result<()> {
        let Some(mut filter) = filter else { return Ok(()) };
        self.load(&mut filter).await?;
        let v1::LoadBloomRequest { namespace, name, build, .. } = filter;
        let finish = v1::FinishBloomBuildRequest { namespace, name, build };
        let v1::FinishBloomBuildResponse {} =
            self.client.wire().forward(finish.into()).await.try_into()?;
        Ok(())
    }
}
