//! Keyspace notifications: the cluster's `notify-keyspace-events`, and the messages that
//! [`changes`](crate::changes) come to for this node's subscribers.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_commands::draft::Namespace;
use ringkeep_commands::events::{Classes, database_label};
use ringkeep_commands::glob::Glob;
use ringkeep_proto::v1::{self, ChangeKind, Level, ShardChange};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::call::{Answer, Call, Origin, error, namespace_named};
use crate::changes::{Interest, Purpose};
use crate::hub::{By, Subscriber};
use crate::questions::Question;
use crate::{OWN_NAMESPACE, Shared};

pub const SETTING: &str = "notify-keyspace-events";
const CHANNEL_START: &[u8] = b"__key";
/// A node that has missed the word of a change learns of it so soon.
const REFRESH_EVERY: Duration = Duration::from_secs(1);
const FIRST_REFRESH_EVERY: Duration = Duration::from_millis(20);
/// Clients that come as the node starts wait up to here for the setting.
const STARTING_FOR: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Notifications {
    classes: AtomicU32,
    /// Of the setting's key. `None` until it has been read.
    version: watch::Sender<Option<u64>>,
}

impl Notifications {
    pub fn classes(&self) -> Classes {
        Classes(self.classes.load(Relaxed))
    }
}

/// Takes the setting, unless this node has a later one.
pub fn adopt(shared: &Shared, version: u64, text: &[u8]) {
    let Notifications { classes, version: known } = &shared.notifications;
    known.send_if_modified(|known| {
        // A flush of its namespace leaves it with no version.
        let is_new = Some(version) > *known || (version == 0 && *known != Some(0));
        if is_new {
            let new = Classes::parse(text).unwrap_or_default();
            classes.store(new.0, Relaxed);
            shared.changes.set_notifies(new.are_on());
            *known = Some(version);
        }
        is_new
    });
}

/// Otherwise a node that has just started would run commands without their events.
pub async fn until_known(shared: &Shared) {
    let mut version = shared.notifications.version.subscribe();
    if shared.host.feature_level() >= 2 {
        let left = STARTING_FOR.saturating_sub(shared.started_at.elapsed());
        let _ = timeout(left, version.wait_for(Option::is_some)).await;
    }
}

/// It never ends.
pub async fn keep_refreshing(shared: &Shared) {
    let known = || *shared.notifications.version.borrow();
    loop {
        let before = known();
        if shared.host.feature_level() >= 2
            && let Ok(record) = shared.read_own(SETTING, REFRESH_EVERY).await
            && known() == before
        {
            adopt(shared, record.version, &record.value);
        }
        let is_starting = known().is_none() && shared.started_at.elapsed() < STARTING_FOR;
        sleep(if is_starting { FIRST_REFRESH_EVERY } else { REFRESH_EVERY }).await;
    }
}

/// Once it returns, every node that can be reached has the setting.
pub async fn set(call: &Call, text: &[u8]) -> Answer<()> {
    let shared = &call.origin.shared;
    let classes = Classes::parse(text).ok_or_else(|| {
        error(format_args!(
            "CONFIG SET failed (possibly related to argument '{SETTING}') - Invalid event class \
             character. Use 'Ag$lshzxeKEtmdn'."
        ))
    })?;
    let (value, old) =
        (Bytes::from(classes.to_string()), shared.read_own(SETTING, REFRESH_EVERY).await?);
    let mut version = old.version;
    // Frameworks set it at every start, which needs no right if it is so already.
    if old.value != value {
        shared.needs_level_2(SETTING)?;
        call.origin.permit(Level::Write, OWN_NAMESPACE)?;
        let (namespace, key) = (OWN_NAMESPACE.into(), SETTING.into());
        let put = v1::PutRequest { namespace, key, value: value.clone(), ..Default::default() };
        version = call.send::<v1::PutResponse>(put).await?.version;
    }
    shared.host.ask(Question::Notify(version, value).encode()).await?;
    Ok(())
}

/// Has the changes followed if a subscription may be to notifications. Returns whether it may.
pub fn listen(own: &mut Subscriber, origin: &Origin, by: By, name: &Bytes) -> Answer<bool> {
    let start = match by {
        By::Channel => name.clone(),
        By::Pattern => Glob(name.clone()).prefix(),
        By::Shard => return Ok(false),
    };
    if !(start.starts_with(CHANNEL_START) || by == By::Pattern && CHANNEL_START.starts_with(&start))
    {
        return Ok(false);
    }
    let new = || Interest::new(origin.shared.clone(), Purpose::Notifications, &own.client);
    let interest = own.interest.get_or_insert_with(new);
    let label = start.split(|&byte| byte == b'@').nth(1).and_then(|rest| {
        let end = rest.windows(3).position(|three| three == b"__:")?;
        namespace_named(&rest[..end]).ok()
    });
    let named = [origin.namespace.clone()].into_iter().chain(label);
    for namespace in origin.readable_databases().chain(named.filter(|own| origin.may_read(own))) {
        interest.add(&namespace)?;
    }
    Ok(true)
}

pub fn take_changes(shared: &Shared, changes: &[ShardChange]) {
    let classes = shared.notifications.classes();
    if changes.is_empty() || !classes.are_on() {
        return;
    }
    let listeners = shared.changes.listeners();
    let homes = BTreeSet::from_iter(listeners.iter().map(|client| client.state().home.clone()));
    for (home, run) in homes.iter().flat_map(|home| {
        changes.chunk_by(|a, b| a.namespace == b.namespace).map(move |run| (home, run))
    }) {
        let Ok(namespace) = namespace_named(run[0].namespace.as_bytes()) else { continue };
        send(shared, classes, (home, &namespace), run);
    }
}

/// Channels name a database by its number, which depends on the subscriber's `home`.
fn send(
    shared: &Shared,
    classes: Classes,
    (home, namespace): (&Namespace, &Namespace),
    changes: &[ShardChange],
) {
    let database = database_label(namespace, home);
    for ShardChange { change, key_events, .. } in changes {
        let Some(change) = change else { continue };
        let names = match (key_events, change.kind()) {
            (Some(events), _) => &events.names,
            (None, ChangeKind::Put) => "set",
            (None, ChangeKind::Delete) => "del",
            (None, ChangeKind::Expire) => "expired",
            (None, _) => "",
        };
        let events = names.split_whitespace();
        for (channel, payload) in events.flat_map(|e| classes.messages(&database, &change.key, e)) {
            shared.hub.send((&channel, &payload), false, |client| {
                let is_at_home = client.state().home == *home;
                is_at_home && client.may(&shared.host, Level::Read, namespace)
            });
        }
    }
}

/// A subscriber knows that it may have missed messages only if its connection ends.
pub fn tell_of_gap(shared: &Shared) {
    if shared.notifications.classes().are_on() {
        shared.changes.listeners().iter().for_each(|client| client.close());
    }
}
