//! The fit report of `import redis:// --dry-run`: whether a server's workload will run here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use bytesize::ByteSize;
use redis::{FromRedisValue, Value, cmd};
use serde::Serialize;

use super::keys::Tally;
use super::list;
use super::source::{Primaries, Source};
use crate::args::RedisAccess;
use crate::failure::Result;
use crate::output::{counted, printable};

/// Replicas, operators and hosting services send these, and applications do not.
const FOR_OPERATORS: [&str; 18] = [
    "acl",
    "bgrewriteaof",
    "bgsave",
    "cluster",
    "commandlog",
    "config",
    "debug",
    "failover",
    "lastsave",
    "latency",
    "memory",
    "module",
    "psync",
    "replconf",
    "replicaof",
    "save",
    "slaveof",
    "sync",
];
/// What a key takes in an engine beyond its bytes.
const KEY_OVERHEAD_BYTES: u64 = 72;
const MAX_NAMED_KEYS: usize = 10;

#[derive(Default, Serialize)]
pub struct Fit {
    fits: bool,
    /// Each with its calls. `None` if the server keeps no such counts.
    missing_commands: Option<BTreeMap<String, u64>>,
    missing_operator_commands: BTreeSet<String>,
    /// The first of the keys that would be left out, each with the reason.
    skipped_keys: BTreeMap<String, String>,
    skipped_count: usize,
    modules: BTreeSet<String>,
    /// These two are not copied.
    function_libraries: BTreeSet<String>,
    notify_keyspace_events: Option<String>,
    /// `None` if the server evicts nothing.
    eviction_policy: Option<String>,
    max_memory_bytes: u64,
    /// Of one copy.
    stored_bytes: u64,
    /// For each node of three.
    disk_bytes: u64,
    other_databases: BTreeSet<String>,
    next_commands: Vec<String>,
}

/// In a shell's single quotes, if it needs them.
fn quoted(text: &str) -> String {
    match text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"@:/._-".contains(&byte)) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

impl Fit {
    /// Hosting services may refuse any section of `INFO` but the default ones.
    pub async fn ask(source: &Source, primaries: &mut Primaries) -> Result<Self> {
        let mut fit = Self::default();
        for server in &mut primaries.servers {
            let memory = server.info("memory").await?;
            let max_bytes = memory.get("maxmemory").unwrap_or(0);
            fit.max_memory_bytes += max_bytes;
            let policy = memory.get::<String>("maxmemory_policy");
            let evicting = policy.filter(|name| name != "noeviction" && max_bytes > 0);
            fit.eviction_policy = evicting.or(fit.eviction_policy);
            fit.other_databases.extend(server.databases().await?);
            let libraries: Vec<HashMap<String, Value>> =
                server.ask(cmd("FUNCTION").arg("LIST")).await.unwrap_or_default();
            let names = libraries
                .iter()
                .filter_map(|one| Vec::<u8>::from_redis_value(one.get("library_name")?).ok());
            fit.function_libraries.extend(names.map(|name| printable(&name)));
            let setting = server
                .ask::<(String, String)>(cmd("CONFIG").arg(("GET", "notify-keyspace-events")))
                .await;
            fit.notify_keyspace_events =
                setting.ok().map(|(_, classes)| classes).filter(|classes| !classes.is_empty());
            for section in ["commandstats", "modules"] {
                let text: String = server.ask(cmd("INFO").arg(section)).await.unwrap_or_default();
                text.lines().for_each(|line| fit.read_line(line));
            }
        }
        fit.other_databases.remove(&source.database().to_string());
        Ok(fit)
    }

    fn read_line(&mut self, line: &str) {
        let Some((name, fields)) = line.split_once(':') else { return };
        let field = |name| fields.split(',').find_map(|one| one.strip_prefix(name));
        // Valkey lists its own Lua as a module.
        let module = field("name=").filter(|own| name == "module" && *own != "lua");
        self.modules.extend(module.map(Into::into));
        let Some(full_name) = name.strip_prefix("cmdstat_").map(str::to_lowercase) else { return };
        let (command, subcommand) =
            full_name.split_once('|').map_or((&full_name[..], None), |(a, b)| (a, Some(b)));
        let calls = field("calls=").and_then(|calls| calls.parse().ok()).unwrap_or(0u64);
        let (missing, shown) = (
            self.missing_commands.get_or_insert_default(),
            full_name.replace('|', " ").to_uppercase(),
        );
        if calls == 0 || ringkeep_resp::has_command(command, subcommand) {
            return;
        }
        match FOR_OPERATORS.contains(&command) {
            true => _ = self.missing_operator_commands.insert(shown),
            false => *missing.entry(shown).or_default() += calls,
        }
    }

    pub fn conclude(
        &mut self,
        tally: &Tally,
        source: &Source,
        namespace: &str,
        access: &RedisAccess,
    ) {
        let skipped = BTreeMap::from_iter(&tally.skipped).into_iter().take(MAX_NAMED_KEYS);
        self.skipped_keys = skipped
            .map(|(key, why)| (printable(&key[..key.len().min(128)]), why.clone()))
            .collect();
        self.skipped_count = tally.skipped.len();
        self.fits =
            tally.skipped.is_empty() && self.missing_commands.iter().all(BTreeMap::is_empty);
        self.stored_bytes = tally.bytes + KEY_OVERHEAD_BYTES * tally.copied.values().sum::<u64>();
        // Bounds on the table of "A disk is filling", in docs/operations.md.
        let small = 4 * self.stored_bytes + ByteSize::mb(400).0;
        self.disk_bytes = small.min(self.stored_bytes / 2 * 3 + ByteSize::gb(8).0);

        let mut import =
            format!("ringkeep import {} --namespace {}", quoted(&source.url()), quoted(namespace));
        let password_file = access
            .redis_password_file
            .as_deref()
            .or(source.has_password().then_some("PASSWORD-FILE".as_ref()));
        for (flag, path) in [("password-file", password_file), ("ca", access.redis_ca.as_deref())] {
            import.extend(
                path.map(|path| format!(" --redis-{flag} {}", quoted(&path.to_string_lossy()))),
            );
        }
        let budget = self.max_memory_bytes;
        let as_cache = format!(
            "ringkeep namespace set {} --policy cache --max-bytes {budget}",
            quoted(namespace)
        );
        self.next_commands.extend(self.eviction_policy.is_some().then_some(as_cache));
        self.next_commands.push(format!("{import} --follow --verify"));
    }
}

impl fmt::Display for Fit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joined = |names: &BTreeSet<String>| Vec::from_iter(names.iter().cloned()).join(", ");
        match &self.missing_commands {
            None => writeln!(
                f,
                "Commands: unknown, since this server does not answer INFO commandstats."
            )?,
            Some(none) if none.is_empty() => writeln!(
                f,
                "Commands: Ringkeep has all that applications have sent since Redis began to count."
            )?,
            Some(all) => {
                writeln!(f, "Commands: Ringkeep lacks these, each with its calls: {}.", list(all))?
            }
        }
        if !self.missing_operator_commands.is_empty() {
            let names = joined(&self.missing_operator_commands);
            writeln!(f, "  Of operators' and replicas' commands it lacks {names}.")?;
        }
        match self.skipped_count {
            0 => {
                writeln!(f, "Keys:     all are of types that Ringkeep has, and within its limits.")?
            }
            count => {
                writeln!(f, "Keys:     {} would be left out, such as:", counted(count, "key"))?
            }
        }
        self.skipped_keys.iter().try_for_each(|(key, why)| writeln!(f, "  \"{key}\" ({why})"))?;
        match self.modules.is_empty() {
            true => writeln!(f, "Modules:  none."),
            false => writeln!(
                f,
                "Modules:  {}. Ringkeep loads none, and has Bloom filters of its own.",
                joined(&self.modules)
            ),
        }?;
        match &self.eviction_policy {
            None => writeln!(f, "Eviction: none, as in a Ringkeep store."),
            Some(policy) => writeln!(
                f,
                "Eviction: {policy} at {}, so the namespace must be a cache, or it will grow without end.\n  \
                 A cache may evict any key, with a TTL or not. Keep queues, sessions and locks in another database.",
                ByteSize(self.max_memory_bytes)
            ),
        }?;
        if !self.function_libraries.is_empty() {
            writeln!(
                f,
                "Functions are not copied. Load these with FUNCTION LOAD: {}.",
                joined(&self.function_libraries)
            )?;
        }
        if let Some(classes) = &self.notify_keyspace_events {
            writeln!(
                f,
                "Notifications are on. Send any node CONFIG SET notify-keyspace-events {}.",
                quoted(classes)
            )?;
        }
        let [stored, disk] = [self.stored_bytes, self.disk_bytes].map(ByteSize);
        writeln!(
            f,
            "Disk:     about {stored} a copy. Give each of three nodes at least {disk}, and more to grow."
        )?;
        if !self.other_databases.is_empty() {
            writeln!(
                f,
                "Other databases with keys, each of which needs its own import: {}.",
                joined(&self.other_databases)
            )?;
        }
        let verdict = match (self.fits, self.missing_commands.is_some()) {
            (true, true) => "It fits. Run next:",
            (true, false) => {
                "Its keys fit. Check its commands against docs/redis.md, and then run:"
            }
            (false, _) => "It does not fit as it is. Once the above is dealt with, run:",
        };
        write!(f, "\n{verdict}\n  {}", self.next_commands.join("\n  "))
    }
}
