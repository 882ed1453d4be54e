//! An operator who changes the cluster while the faults go on, and afterwards does what it cannot
//! do by itself.

use std::time::Duration;

use ringkeep_node::core::Edit;
use ringkeep_proto::META_GROUP;
use ringkeep_proto::v1::{ChangeRequest, Member, MemberState};

use super::healing::Healing;
use super::host::Input;
use super::{Checked, Event, Sim, ms};

/// Once the faults stop, the lost nodes are replaced and every move ends within this.
const MENDING_BOUND: Duration = Duration::from_secs(60);

impl Sim {
    pub(super) fn operate(&mut self) {
        if !self.faults_are_on {
            return;
        }
        let pause = self.between(ms(0), ms(2_000));
        self.after(pause, Event::Operator);
        let map = self.map.clone();
        let active: Vec<_> =
            map.members.iter().filter(|m| m.state() == MemberState::Active).collect();
        let some_member = map.members[self.rng.usize(..map.members.len())].node_id;
        // A median needs two right clocks to outvote a wrong one.
        let fewest = if self.plan.wrong_wall.is_some() { 3 } else { 1 };
        let mut request = ChangeRequest::default();
        match self.rng.u8(..8) {
            0..3 => request.add = self.newcomers(),
            3..5 if active.len() > fewest => request.remove_node_ids.push(some_member),
            5 => {
                request.add = self.newcomers();
                let leavers = active.iter().take(request.add.len());
                request.remove_node_ids.extend(leavers.map(|member| member.node_id));
            }
            6 => request.weights = [(some_member, self.rng.u32(1..5))].into(),
            // Disks are lost only where every shard has three replicas or more.
            _ if self.plan.replication == 1 => request.replication = self.rng.choice([1, 3]),
            _ => request.replication = self.rng.choice([3, 5]),
        }
        self.change(request);
    }

    /// Some nodes that are no members: new ones, wiped ones, and those that were removed.
    fn newcomers(&mut self) -> Vec<Member> {
        let is_active = |id| self.map.member(id).is_some_and(|m| m.state() == MemberState::Active);
        let outside = self
            .hosts
            .iter()
            .filter(|h| !is_active(h.node_id) && !self.doomed.contains(&h.node_id));
        let mut members: Vec<_> = outside.map(|host| host.member()).collect();
        members.retain(|_| self.rng.u8(..3) > 0);
        members
    }

    /// As the admin service does. Returns whether the change was proposed, or holds already.
    pub(super) fn change(&mut self, request: ChangeRequest) -> bool {
        let Some(leader) = self.leader(META_GROUP) else { return false };
        let core = &mut self.hosts[leader].process.as_mut().expect("it leads").core;
        let Ok((meta, down)) = core.meta_to_edit() else { return false };
        let is_proposed = match meta.edited(&Edit::Change(request.clone()), &down) {
            Ok(None) => return true,
            Ok(Some(next)) => core.propose_meta(&next),
            Err(_) => false,
        };
        if is_proposed {
            self.headline(|| {
                format!("the operator proposes version {}: {request:x?}", meta.map.version + 1)
            });
            self.receive(leader, Input::Visit);
            let is_in_a_move = meta.map.moving_groups().next().is_some();
            self.count(if is_in_a_move { "changes_in_a_move" } else { "changes_proposed" });
        } else {
            self.count("changes_refused");
        }
        is_proposed
    }

    /// Waits until the lost members are replaced, and the moves have ended. A node that has not found
    /// its damage, or may not repair itself, gets a new disk.
    pub(super) fn mend(&mut self) -> Checked {
        self.run_until("the lost nodes are replaced, and nothing moves", MENDING_BOUND, |sim| {
            let lost = sim.map.members.iter().filter(|m| sim.doomed.contains(&m.node_id));
            let lost = Vec::from_iter(lost.cloned());
            lost.iter().for_each(|lost| sim.replace(lost));
            lost.is_empty() && sim.is_settled()
        })
    }

    fn replace(&mut self, lost: &Member) {
        let index = self.host_of(lost.node_id);
        let host = &self.hosts[index];
        if host.node_id == lost.node_id && host.healing != Healing::Repairing {
            self.kill(index);
            self.hosts[index].wipe(&self.plan, &mut self.rng);
            self.restart_after(index, ms(0));
        } else if host.healing == Healing::Joining
            && host.address() != lost.address
            && lost.state() != MemberState::Leaving
        {
            let (add, remove_node_ids) = (vec![host.member()], vec![lost.node_id]);
            self.change(ChangeRequest { add, remove_node_ids, ..Default::default() });
        }
    }

    /// Every member that runs has the latest map, and that will not change by itself.
    pub(super) fn is_settled(&self) -> bool {
        let is_informed = |member: &Member| {
            let host = &self.hosts[self.host_of(member.node_id)];
            self.doomed.contains(&member.node_id)
                || host
                    .core()
                    .and_then(|core| core.map())
                    .is_some_and(|map| map.version == self.map.version)
                    && member.address == host.address()
        };
        self.map.moving_groups().next().is_none()
            && self.map.members.iter().all(|m| m.state() == MemberState::Active && is_informed(m))
    }
}
