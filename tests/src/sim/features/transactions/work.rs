//! What the applications do: each function is one task, and notes what it saw in the [`Books`].

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{condition::Test, *};
use ringkeep_routing::commit::{self, Coordinator, Shards};

use crate::history::ledger::{Account, Entry, Fate};
use crate::sim::features::runtime::Process;
use crate::sim::{Violation, ms};

pub const BANK: &str = "bank";
pub const ACCOUNTS: usize = 8;
/// A set of the transfers whose number is a multiple of this.
pub const JOURNAL_PERIOD: usize = 4;
const JOURNAL: &str = "journal";
/// At most one of them exists, and once one has, exactly one.
const TOKENS: [&str; 3] = ["token/a", "token/b", "token/c"];
/// They change without being read, and add up to 0.
const COUNTERS: [&str; 3] = ["x", "y", "z"];
const TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Default)]
pub struct Books {
    pub ledger: Vec<Entry>,
    pub violation: Option<Violation>,
    token_since: Option<Duration>,
    /// Its id, and when it was begun and done.
    pub cut: Option<(u64, Duration, Duration)>,
    pub last: Option<(BTreeMap<usize, Account>, BTreeSet<usize>)>,
}

#[derive(Clone)]
pub struct Teller {
    pub process: Process,
    pub books: Rc<RefCell<Books>>,
}

/// What a reader found, by key.
pub type Found = BTreeMap<Bytes, Bytes>;

fn account(number: usize) -> Bytes {
    format!("account{number}").into()
}

fn get(key: impl Into<Bytes>) -> Operation {
    GetRequest { namespace: BANK.into(), key: key.into(), ..Default::default() }.into()
}

fn put(key: impl Into<Bytes>, value: impl Into<Bytes>) -> PutRequest {
    PutRequest {
        namespace: BANK.into(),
        key: key.into(),
        value: value.into(),
        ..Default::default()
    }
}

fn guard(key: impl Into<Bytes>, test: Test) -> Guard {
    Guard {
        namespace: BANK.into(),
        key: key.into(),
        condition: Some(Condition { test: Some(test) }),
    }
}

fn record(outcome: Outcome) -> Record {
    GetResponse::try_from(outcome).ok().and_then(|got| got.record).unwrap_or_default()
}

fn number(text: &[u8]) -> i64 {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).unwrap_or(0)
}

impl Books {
    fn fail(&mut self, violation: String) {
        self.violation.get_or_insert(violation);
    }

    /// Takes a read of every key that was made between two moments.
    pub fn audit(
        &mut self,
        found: &Found,
        began: Duration,
        by: Duration,
    ) -> BTreeMap<usize, Account> {
        let value = |key: &[u8]| found.get(key).cloned().unwrap_or_default();
        let reads: BTreeMap<_, _> =
            (0..ACCOUNTS).map(|n| (n, Account::parse(&value(&account(n))))).collect();
        let balances: i64 = reads.values().map(|account| i64::from(account.balance)).sum();
        let counted: i64 = COUNTERS.iter().map(|key| number(&value(key.as_bytes()))).sum();
        let tokens = TOKENS.iter().filter(|key| found.contains_key(key.as_bytes())).count();
        if balances != 0
            || counted != 0
            || tokens > 1
            || (tokens == 0 && self.token_since.is_some_and(|at| at < began))
        {
            self.fail(format!(
                "a reader saw balances of {balances}, counters of {counted} and {tokens} tokens"
            ));
        }
        self.ledger.push(Entry {
            began,
            fate: Fate::Committed { by },
            reads: reads.clone(),
            writes: false,
        });
        reads
    }
}

impl Teller {
    fn coordinator(&self) -> Coordinator<Process> {
        Coordinator::new(self.process.clone(), if self.below(10) == 0 { ms(300) } else { TIMEOUT })
    }

    fn below(&self, end: usize) -> usize {
        self.process.below(end)
    }

    fn count(&self, path: &'static str) {
        self.process.count_path(path);
    }

    fn routed(&self, operation: Operation) -> (u32, Operation) {
        (operation.shard(self.process.count()).ok().flatten().unwrap_or(0), operation)
    }

    async fn call(&self, operation: impl Into<Operation>) -> Outcome {
        let calls = vec![self.routed(operation.into())];
        self.process.call_all(calls, self.process.now() + TIMEOUT).await.remove(0)
    }

    pub async fn work(self) {
        match self.below(12) {
            0..5 => self.transfer().await,
            5..7 => _ = self.audit().await,
            7 => self.read_one().await,
            8 => self.count_blindly().await,
            9 => self.move_token().await,
            _ => _ = self.write_fenced().await,
        }
    }

    async fn transfer(&self) {
        let (mut coordinator, began) = (self.coordinator(), self.process.now());
        let accounts: BTreeSet<_> = (0..2 + self.below(2)).map(|_| self.below(ACCOUNTS)).collect();
        loop {
            let ended = self.try_transfer(&mut coordinator, &accounts, began).await;
            if coordinator.end_run(ended.err().as_ref()).await != Ok(true) {
                return;
            }
            self.count(if coordinator.has_pins() { "keys_pinned_first" } else { "conflicts" });
        }
    }

    async fn try_transfer(
        &self,
        coordinator: &mut Coordinator<Process>,
        accounts: &BTreeSet<usize>,
        began: Duration,
    ) -> Result<(), Error> {
        let found = coordinator
            .read(accounts.iter().map(|&n| self.routed(get(account(n)))).collect())
            .await?;
        let (id, mut request, mut reads) =
            (self.books.borrow().ledger.len(), TxnRequest::default(), BTreeMap::new());
        for (place, (&n, found)) in accounts.iter().zip(found.into_iter().map(record)).enumerate() {
            let mut new = Account::parse(&found.value);
            reads.insert(n, new.clone());
            new.balance += if place == 0 { 1 - accounts.len() as i16 } else { 1 };
            new.transfers.push(id as u16);
            request.guards.push(guard(account(n), Test::Version(found.version)));
            request.success.push(put(account(n), new.to_bytes()).into());
        }
        if id.is_multiple_of(JOURNAL_PERIOD) {
            let elements = vec![Element::new(id.to_string().into(), Some(Bytes::new()))];
            let (namespace, kind) = (BANK.into(), CollectionKind::Set.into());
            request.success.push(
                PutElementsRequest {
                    namespace,
                    key: JOURNAL.into(),
                    kind,
                    elements,
                    ..Default::default()
                }
                .into(),
            );
        }
        self.books.borrow_mut().ledger.push(Entry {
            began,
            fate: Fate::Unknown,
            reads,
            writes: true,
        });
        let result = coordinator.commit(request).await;
        self.books.borrow_mut().ledger[id].fate = match &result {
            Ok(_) => Fate::Committed { by: self.process.now() },
            Err(error) if error.code().is_ambiguous() => Fate::Unknown,
            Err(_) => Fate::Refused,
        };
        result.map(|_| self.count("transfers"))
    }

    async fn audit(&self) -> Option<BTreeMap<usize, Account>> {
        let named = TOKENS.into_iter().chain(COUNTERS).map(Bytes::from);
        let (keys, began): (Vec<_>, _) =
            ((0..ACCOUNTS).map(account).chain(named).collect(), self.process.now());
        let request =
            TxnRequest { success: keys.iter().cloned().map(get).collect(), ..Default::default() };
        let records = self.coordinator().run(request).await.ok()?.outcomes.into_iter().map(record);
        let found = keys
            .into_iter()
            .zip(records)
            .filter(|(_, r)| r.version != 0)
            .map(|(key, r)| (key, r.value));
        self.count("audits");
        Some(self.books.borrow_mut().audit(&found.collect(), began, self.process.now()))
    }

    async fn read_one(&self) {
        let (n, began) = (self.below(ACCOUNTS), self.process.now());
        let outcome = self.call(get(account(n))).await;
        if outcome.error().is_none() {
            let (fate, reads) = (
                Fate::Committed { by: self.process.now() },
                [(n, Account::parse(&record(outcome).value))].into(),
            );
            self.books.borrow_mut().ledger.push(Entry { began, fate, reads, writes: false });
        }
    }

    /// Each branch moves one between other counters, and may end in an error that must undo that.
    async fn count_blindly(&self) {
        let add = |key: &'static str, delta| {
            IncrementRequest {
                namespace: BANK.into(),
                key: key.into(),
                delta,
                ..Default::default()
            }
            .into()
        };
        let branch = |from, to| {
            let stale = CheckFenceRequest {
                fence: Some(
                    Fence { name: account(self.below(ACCOUNTS)), ..Default::default() }.into(),
                ),
            };
            [add(from, -1), add(to, 1)]
                .into_iter()
                .chain((self.below(4) == 0).then(|| stale.into()))
                .collect()
        };
        let ([x, y, z], guards) =
            (COUNTERS, vec![guard(TOKENS[self.below(3)], Test::Present(false))]);
        let request = TxnRequest {
            guards,
            success: branch(x, y),
            failure: branch(y, z),
            ..Default::default()
        };
        if self.coordinator().run(request).await.is_ok_and(|response| !response.succeeded) {
            self.count("failure_branches");
        }
    }

    /// Only its range guard keeps two movers from each leaving a token.
    async fn move_token(&self) {
        let (mut coordinator, prefix) = (self.coordinator(), Bytes::from("token/"));
        let Ok(items) = coordinator.list(BANK, &prefix, true).await else { return };
        let keys: Vec<_> = items.into_iter().map(|item| item.key).collect();
        let mut success: Vec<Operation> = match self.below(2) {
            0 => vec![
                DeletePrefixRequest {
                    namespace: BANK.into(),
                    prefix: prefix.clone(),
                    whole_namespace: false,
                }
                .into(),
            ],
            _ => keys
                .iter()
                .map(|key| {
                    DeleteRequest { namespace: BANK.into(), key: key.clone(), ..Default::default() }
                        .into()
                })
                .collect(),
        };
        success.push(put(TOKENS[self.below(3)], "").into());
        let range_guards = vec![RangeGuard { namespace: BANK.into(), prefix, keys }];
        if coordinator
            .commit(TxnRequest { range_guards, success, ..Default::default() })
            .await
            .is_ok()
        {
            self.books.borrow_mut().token_since.get_or_insert(self.process.now());
            self.count("ranges_guarded");
        }
    }

    /// Takes a lock on a lease that it never renews. No earlier holder's write may land after that.
    async fn write_fenced(&self) -> Option<()> {
        let (name, registers) = (Bytes::from("vault"), ["r1", "r2", "r4"]);
        let grant = GrantLeaseRequest {
            key: name.clone(),
            ttl_ms: 300,
            label: BANK.into(),
            ..Default::default()
        };
        let GrantLeaseResponse { lease_id, .. } = self.call(grant).await.try_into().ok()?;
        let claim = ClaimRequest {
            namespace: BANK.into(),
            name: name.clone(),
            lease_id,
            claim_id: 1,
            ..Default::default()
        };
        let token = ClaimResponse::try_from(self.call(claim).await)
            .ok()
            .filter(|claim| claim.token != 0)?
            .token;
        let register =
            *registers.iter().max_by_key(|key| shard_of(key.as_bytes(), self.process.count()))?;
        let read = async || {
            GetResponse::try_from(self.call(get(register)).await)
                .ok()
                .map(|got| got.record.unwrap_or_default())
        };

        let (before, fence) =
            (read().await?, Some(Fence { namespace: BANK.into(), name, token }.into()));
        let write = PutRequest { fence, return_previous: true, ..put(register, token.to_string()) };
        let written = self
            .coordinator()
            .run(TxnRequest { success: vec![write.into()], ..Default::default() })
            .await;
        let replaced =
            written.ok().and_then(|mut done| PutResponse::try_from(done.outcomes.pop()?).ok());
        replaced.iter().for_each(|_| self.count("fenced_across_shards"));
        for seen in replaced.and_then(|put| put.previous).into_iter().chain(read().await) {
            if seen.version != before.version && number(&seen.value) < token as i64 {
                self.books.borrow_mut().fail(format!(
                    "a write fenced by {:?} landed after token {token} was granted",
                    seen.value
                ));
            }
        }
        Some(())
    }

    pub async fn cut(self) {
        let began = self.process.now();
        if let Ok(cut) = commit::cut(&self.process, TIMEOUT).await {
            self.books.borrow_mut().cut = Some((cut, began, self.process.now()));
        }
    }

    pub async fn read_last(self) {
        let page = GetElementsRequest {
            namespace: BANK.into(),
            key: JOURNAL.into(),
            limit: 10_000,
            ..Default::default()
        };
        if let (Some(accounts), Ok(journal)) =
            (self.audit().await, GetElementsResponse::try_from(self.call(page).await))
        {
            let ids = journal.elements.iter().map(|element| number(&element.name) as usize);
            self.books.borrow_mut().last = Some((accounts, ids.collect()));
        }
    }
}
