//! Plays the lanes of the nodes' Redis ports. Whichever client acts next runs what the cores have
//! handed over, so a turn may outlive its node, or die without it.

use std::collections::VecDeque;

use ringkeep_commands::dispatch::turn::{Job, Turned, take_turn};
use ringkeep_proto::v1::{Error, ErrorCode, Outcome, outcome::Kind};

use super::connection::Connection;
use crate::sim::host::HandedOver;

/// The units of a turn that have no outcome yet.
pub struct Turn {
    connection: Connection,
    units: VecDeque<HandedOver>,
}

impl Turn {
    /// Takes the first of `waiting`, and the others of its lane.
    pub fn next(waiting: &mut Vec<HandedOver>, connect: impl Fn() -> Connection) -> Option<Self> {
        let lane = |one: &HandedOver| (one.host, one.unit.request.key.clone());
        let first = lane(waiting.first()?);
        let units = waiting.extract_if(.., |one| lane(one) == first).collect();
        Some(Self { connection: connect(), units })
    }

    pub async fn run(mut self) {
        let job = |HandedOver { unit, .. }: &HandedOver| Job::forwarded(unit.id, &unit.request);
        let jobs: Vec<_> = self.units.iter().map(|one| job(one).expect("it decodes")).collect();
        let (primary, connection) = (self.units[0].unit.shard, &self.connection);
        if jobs.len() > 1 {
            connection.process.count_path("turns_shared");
        }
        let answer = |turned| {
            let Turned::Outcome(outcome) = turned else { unreachable!("the job was forwarded") };
            if matches!(&outcome.kind, Some(Kind::Unit(response)) if response.is_logged) {
                connection.process.count_path("replies_in_a_decision");
            }
            let unit = self.units.pop_front().expect("each job has one answer");
            connection.shared.borrow_mut().ended_units.push((unit, outcome));
        };
        take_turn(connection, primary, jobs, answer).await;
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let lost = Outcome::from(Error::new(ErrorCode::OutcomeUnknown, "the port has closed"));
        let ended = &mut self.connection.shared.borrow_mut().ended_units;
        ended.extend(self.units.drain(..).map(|unit| (unit, lost.clone())));
    }
}
