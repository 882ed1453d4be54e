//! Runs a node, and has it replaced from its peers if it finds damage.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringkeep_cluster::health::Disk;
use ringkeep_cluster::successor_of;
use ringkeep_proto::v1;
use ringkeep_routing::dial::Dialer;
use ringkeep_storage::{DataDir, LastKnown, SetAside, Volume};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::locating::last_known;
use super::{ASK_TIMEOUT, PAUSE, ask_all, ask_for};
use crate::Error;
use crate::core::{Repair, repair};
use crate::server::auth::tls::Certificates;
use crate::server::{Options, Server, Services};

/// Then the process ends, and whatever restarts it tries again.
const REPAIR_TIMEOUT: Duration = Duration::from_secs(15);
/// A machine that does this much damage needs a person.
const MAX_SET_ASIDE: usize = 3;
/// Less would not hold a new directory either.
const MIN_FREE_BYTES: u64 = 16 << 20;
const KEEP_SET_ASIDE: Duration = Duration::from_secs(7 * 24 * 3_600);
/// Where `cluster status` begins to warn.
const MAX_PERCENT_FULL: u64 = 80;
const TIDY_INTERVAL: Duration = Duration::from_secs(5);

/// Serves until `shutdown` completes, or the node fails and cannot be repaired. `on_start` is called
/// each time that it has started.
pub async fn serve(
    options: Options,
    shutdown: impl Future<Output = ()>,
    mut on_start: impl FnMut(&mut Server),
) -> Result<(), Error> {
    let (mut shutdown, mut is_stopping) = (pin!(shutdown), false);
    loop {
        let (error, known) = match Server::start(options.clone()).await {
            Ok(mut server) => {
                on_start(&mut server);
                let node = server.node.clone();
                let stop = async {
                    shutdown.as_mut().await;
                    is_stopping = true;
                };
                let Err(error) = server.run(stop).await else { return Ok(()) };
                (error, node.map().map(|map| last_known(node.id, &map)))
            }
            Err(error) => (error, None),
        };
        let was_wiped = known.is_some() && !DataDir::has_identity(&options.data_dir);
        if !error.is_damage() && !was_wiped {
            return Err(error);
        }
        let unrepaired =
            |why: &str| Error::Unrepaired { damage: error.to_string(), why: why.into() };
        if is_stopping || !options.self_repair {
            return Err(unrepaired(if is_stopping {
                "it is stopping"
            } else {
                "--self-repair is off"
            }));
        }
        tracing::error!("{error}; asking the cluster to replace this node");
        let path = tokio::select! {
            replaced = be_replaced(&options, known) => replaced.map_err(|why| unrepaired(&why))?,
            () = shutdown.as_mut() => return Err(unrepaired("it is stopping")),
        };
        tracing::warn!(?path, "the damaged files are set aside; joining as a new member");
    }
}

/// Returns where the files went, or why they stay.
async fn be_replaced(options: &Options, known: Option<LastKnown>) -> Result<PathBuf, String> {
    let dir = &options.data_dir;
    let known = known.or_else(|| LastKnown::read(dir)).unwrap_or_default();
    let node_id = DataDir::identify(dir).map_or(known.node_id, |(node_id, _)| node_id);
    if node_id == 0 || known.addresses.is_empty() && options.peers.is_empty() {
        return Err("it does not know its own id, or where its peers are".into());
    }
    if SetAside::list(dir).map_err(|error| error.to_string())?.len() >= MAX_SET_ASIDE {
        return Err(format!("it has been repaired {MAX_SET_ASIDE} times within a week"));
    }
    if Volume::of(dir).is_ok_and(|volume| volume.free_bytes < MIN_FREE_BYTES) {
        return Err("its disk is full, which can look like damage; free some space".into());
    }
    let certificates = options.tls_dir.as_deref().map(Certificates::load).transpose();
    let tls = certificates.map_err(|error| error.to_string())?.map(|all| all.client.clone());
    let dialer = Dialer::default().with_tls(tls).exempt();
    let address = options.advertise.as_ref().unwrap_or(&options.listen);

    let deadline = Instant::now() + REPAIR_TIMEOUT;
    loop {
        let mut addresses = dialer.expand(&options.peers, ASK_TIMEOUT).await;
        addresses.extend(known.addresses.iter().cloned());
        let answers = Vec::from_iter(ask_all(&dialer, addresses).await.into_values().flatten());
        let obstacle = match repair(node_id, address, &answers) {
            Repair::Ask { change, via } => ask_for(&dialer, &via, change).await.err(),
            Repair::Wait(why) => Some(why),
            Repair::Refuse(why) => return Err(why.into()),
            Repair::SetAside => match set_aside(dir, node_id, options).await {
                // A job of the failed node may still hold the directory.
                Err(error @ ringkeep_storage::Error::InUse { .. }) => Some(error.to_string()),
                done => return done.map_err(|error| error.to_string()),
            },
        };
        if let Some(why) = obstacle.filter(|_| Instant::now() >= deadline) {
            return Err(why);
        }
        sleep(PAUSE).await;
    }
}

async fn set_aside(
    dir: &Path,
    node_id: u64,
    options: &Options,
) -> ringkeep_storage::Result<PathBuf> {
    let (dir, engine) = (dir.to_owned(), options.engine);
    let made = spawn_blocking(move || SetAside::make(&dir, node_id, successor_of(node_id), engine));
    made.await.expect("a panic ends the process")
}

/// Deletes what was set aside after a week, or as soon as the node needs the room. Each group has
/// gone on without it, so it holds nothing that they lack.
pub async fn tidy(services: Services, dir: PathBuf) -> Result<(), v1::Error> {
    let dir = Arc::new(dir);
    while services.admin.set_aside.load(Relaxed) > 0 {
        sleep(TIDY_INTERVAL).await;
        let state = services.node.visit(|core, _| {
            Ok(core.readiness().is_ok().then(|| Disk::from(core.disk_status()).percent_full))
        });
        let Some(percent_full) = state.await? else { continue };
        let dir = dir.clone();
        let deleting = spawn_blocking(move || delete_spent(&dir, percent_full >= MAX_PERCENT_FULL));
        match deleting.await.map_err(|_| v1::Error::stopping())? {
            Ok(left) => services.admin.set_aside.store(left, Relaxed),
            Err(error) => tracing::warn!("damaged files stay: {error}"),
        }
    }
    Ok(())
}

/// Returns how many are left.
fn delete_spent(dir: &Path, needs_room: bool) -> ringkeep_storage::Result<u32> {
    let is_old = |one: &SetAside| one.since.elapsed().is_ok_and(|age| age >= KEEP_SET_ASIDE);
    let (spent, kept): (Vec<_>, Vec<_>) = SetAside::list(dir)?.into_iter().partition(is_old);
    spent.iter().try_for_each(SetAside::delete)?;
    for one in kept.iter().filter(|_| needs_room) {
        if one.empty()? {
            tracing::warn!(path = ?one.path, "deleted damaged files, to make room");
        }
    }
    Ok(kept.len() as u32)
}
