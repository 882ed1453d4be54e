//! Random leases and claims, against a lock that is one list.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use ringkeep_proto::v1::{operation::Kind, *};

use super::random::{LIMITS, Workload};
use super::{Replica, seeds};
use crate::format::layout::{CLAIMS, LEASE_KEYS, LEASES};
use crate::format::rows::RowId;
use crate::locks::{Claim, ClaimId};
use crate::{Command, Expiry, Limits, Write};

#[derive(Default)]
struct Model {
    leases: BTreeSet<u64>,
    /// In the order of arrival.
    claims: Vec<Entry>,
    holds: u32,
}

struct Entry {
    id: ClaimId,
    request: ClaimRequest,
    /// Claims that re-enter share a hold, and the permits that it takes.
    hold: Option<(u32, u64)>,
    broken: bool,
}

const ALL: u64 = u32::MAX as u64;

impl Entry {
    fn terms(&self) -> Terms {
        self.request.terms.clone().unwrap()
    }

    fn permits(&self) -> u64 {
        match self.terms() {
            Terms { size: 0, shared: false, .. } => ALL,
            terms => terms.permits.max(1).into(),
        }
    }
}

impl Model {
    fn on<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = &'a Entry> {
        self.claims.iter().filter(|other| other.request.name == entry.request.name)
    }

    fn own_hold(&self, entry: &Entry) -> Option<(u32, u64)> {
        let owner = Some(entry.terms().owner).filter(|owner| !owner.is_empty())?;
        let own = |e: &&Entry| e.id.0 == entry.id.0 && e.terms().owner == owner && !e.broken;
        self.on(entry).filter(own).filter_map(|e| e.hold).min()
    }

    fn fits(&self, entry: &Entry) -> bool {
        let holds: BTreeMap<_, _> = self.on(entry).filter_map(|e| e.hold).collect();
        let size = Some(u64::from(entry.terms().size)).filter(|&size| size > 0).unwrap_or(ALL);
        holds.values().sum::<u64>() + entry.permits() <= size
    }

    fn claim(&mut self, request: &ClaimRequest) -> Result<(), ErrorCode> {
        let id = (request.lease_id, request.claim_id);
        let mut entry = Entry { id, request: request.clone(), hold: None, broken: false };
        if let Some(same) = self.claims.iter().find(|other| other.id == id) {
            return (same.request.name == request.name)
                .then_some(())
                .ok_or(ErrorCode::InvalidArgument);
        }
        if self.on(&entry).any(|other| other.terms().size != entry.terms().size) {
            return Err(ErrorCode::SizeMismatch);
        }
        let waiters = self.on(&entry).filter(|other| other.hold.is_none()).count();
        entry.hold = match self.own_hold(&entry) {
            Some((_, permits)) if permits < entry.permits() => {
                return Err(ErrorCode::InvalidArgument);
            }
            Some(hold) => Some(hold),
            None if waiters == 0 && self.fits(&entry) => Some(self.new_hold(entry.permits())),
            None if !request.wait => return Ok(()),
            None if waiters >= LIMITS.lock_waiters as usize => return Err(ErrorCode::QueueFull),
            None => None,
        };
        self.claims.push(entry);
        Ok(())
    }

    fn new_hold(&mut self, permits: u64) -> (u32, u64) {
        self.holds += 1;
        (self.holds, permits)
    }

    fn remove(&mut self, gone: impl Fn(ClaimId) -> bool) {
        let names = self.claims.extract_if(.., |entry| gone(entry.id)).map(|e| e.request.name);
        let mut open: BTreeSet<_> = names.collect();
        for index in 0..self.claims.len() {
            let entry = &self.claims[index];
            if entry.hold.is_some() || !open.contains(&entry.request.name) {
                continue;
            }
            let permits = entry.permits();
            self.claims[index].hold = match self.own_hold(entry).filter(|own| own.1 >= permits) {
                None if self.fits(entry) => Some(self.new_hold(permits)),
                None => open.take(&entry.request.name).and(None),
                own => own,
            };
        }
    }

    fn run(&mut self, operation: &Operation, outcome: &Outcome) -> Result<(), ErrorCode> {
        let is_live = operation.lease_id().is_none_or(|id| self.leases.contains(&id));
        if let Some(fence) = operation.fence() {
            // Which token is the holder's is checked by the scripts.
            let is_held = |e: &Entry| e.request.name == fence.name && e.hold.is_some() && !e.broken;
            if !self.claims.iter().any(is_held) || outcome.error().is_some() {
                return Err(ErrorCode::StaleToken);
            }
        }
        match operation.kind.as_ref().unwrap() {
            Kind::Release(release) => {
                let id = (release.lease_id, release.claim_id);
                self.claims.iter().find(|entry| entry.id == id).ok_or(ErrorCode::NotHolder)?;
                self.remove(|other| other == id);
            }
            _ if !is_live => return Err(ErrorCode::LeaseEnded),
            Kind::GrantLease(_) => {
                let granted = GrantLeaseResponse::try_from(outcome.clone()).unwrap();
                assert!(self.leases.last().is_none_or(|&last| last < granted.lease_id));
                self.leases.insert(granted.lease_id);
            }
            Kind::RevokeLease(revoke) => self.end((revoke.lease_id, 0)),
            Kind::Claim(request) => return self.claim(request),
            Kind::BreakLock(request) => {
                let named = self.claims.iter_mut().filter(|e| e.request.name == request.name);
                named.for_each(|entry| entry.broken |= entry.hold.is_some());
            }
            _ => {}
        }
        Ok(())
    }

    fn end(&mut self, (lease_id, claim_id): ClaimId) {
        self.leases.retain(|&other| other != lease_id || claim_id != 0);
        self.remove(|id| id.0 == lease_id && [0, id.1].contains(&claim_id));
    }

    /// Who holds and who is broken must agree, and tokens must be in the order of the holds.
    fn check(&self, replica: &mut Replica) {
        replica.save();
        let row = |(key, row): (&bytes::Bytes, &bytes::Bytes)| {
            (ClaimId::from_key(key.clone()).unwrap(), Claim::decode(&row[..]).unwrap())
        };
        let stored: BTreeMap<_, _> = replica.tagged(CLAIMS).map(row).collect();
        assert_eq!(stored.len(), self.claims.len());
        for entry in &self.claims {
            let claim = &stored[&entry.id];
            assert_eq!(claim.broken_at_us.is_some(), entry.broken);
            assert_eq!(claim.token != 0, entry.hold.is_some());
            for other in self.on(entry) {
                assert_eq!(claim.token.cmp(&stored[&other.id].token), entry.hold.cmp(&other.hold));
            }
        }
    }
}

#[test]
fn locks_follow_the_model_and_survive_restarts() {
    let mut refusals = BTreeSet::new();
    for seed in seeds(100) {
        println!("seed {seed}");
        let (mut workload, mut model) = (Workload::new(seed), Model::default());
        let (mut replica, mut restarted) = (Replica::default(), Replica::default());
        for sequence in 1..300 {
            let operation = workload.coordination();
            let id = WriteId {
                client: 1,
                sequence,
                floor: sequence,
                expires_at_us: 999,
                predecessor: 0,
            };
            let timers: Vec<_> = replica.shard.timers().collect();
            let timer = workload.rng.choice(timers).filter(|_| workload.rng.u8(..12) == 0);
            let mut command = Command {
                time_us: sequence,
                writes: vec![Write {
                    id: Some(id),
                    operation: Some(operation.clone()),
                    unit: None,
                }],
                limits: Some(Limits { retry_entries: 99, ..LIMITS }),
                sweep_keys: workload.rng.u32(..2),
                ..Default::default()
            };
            let outcome = replica.apply(&command).remove(0);
            assert_eq!(restarted.apply(&command)[0], outcome);
            workload.observe(&outcome);
            let code = outcome.error().map(Error::code);
            assert_eq!(model.run(&operation, &outcome).err(), code, "{operation:?}");
            refusals.extend(code);

            if let Some((id, timer)) = timer {
                let is_current = replica.shard.timers().any(|now| now == (id, timer));
                let (lease_id, claim_id, renewals) = (id.0, id.1, timer.renewals);
                (command.writes, command.expiries) =
                    (vec![], vec![Expiry { lease_id, claim_id, renewals }]);
                replica.apply(&command);
                restarted.apply(&command);
                if is_current {
                    model.end(id);
                }
            }
            model.check(&mut replica);
            if workload.rng.u8(..10) == 0 {
                restarted.restart();
                assert_eq!(restarted.table, replica.table);
            }
        }

        replica.apply(&super::end_all(&replica.shard));
        replica.save();
        assert_eq!([LEASES, CLAIMS, LEASE_KEYS].map(|tag| replica.tagged(tag).count()), [0; 3]);
    }
    assert_eq!(refusals.len(), 6, "some refusal was never given: {refusals:?}");
}
