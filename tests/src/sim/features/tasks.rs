//! Applications' tasks that each make one call after another. A task dies with its client.

use std::time::Duration;

use ringkeep_proto::v1::{Operation, Outcome};

use crate::sim::client::{Command, Scene, Seen};

pub struct Tasks<S>(Vec<Task<S>>);

struct Task<S> {
    client: usize,
    state: S,
    /// When its call is due, or was made.
    at: Duration,
    call: Option<Operation>,
}

impl<S> Default for Tasks<S> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<S> Tasks<S> {
    pub fn of(&self, client: usize) -> impl Iterator<Item = &S> {
        self.0.iter().filter(move |task| task.client == client).map(|task| &task.state)
    }

    pub fn push(&mut self, scene: &Scene, state: S, delay: Duration) {
        self.0.push(Task { client: scene.client, state, at: scene.now + delay, call: None });
    }

    /// Makes the calls that are due, each to a shard. A task that has none ends.
    pub fn act(
        &mut self,
        scene: &Scene,
        commands: &mut Vec<Command>,
        mut call: impl FnMut(&mut S) -> Option<(u32, Operation)>,
    ) {
        self.0.retain_mut(|task| {
            if task.client != scene.client || task.call.is_some() || scene.now < task.at {
                return true;
            }
            let Some((shard, operation)) = call(&mut task.state) else { return false };
            (task.at, task.call) = (scene.now, Some(operation.clone()));
            commands.push(Command::CallShard(shard, operation));
            true
        });
    }

    /// Takes out the task whose call has just ended. It goes on if it is pushed again.
    pub fn observe<'a>(&mut self, scene: &Scene, seen: Seen<'a>) -> Option<(S, &'a Outcome)> {
        match seen {
            Seen::Exit => self.0.retain(|task| task.client != scene.client),
            Seen::Outcome(ended) => {
                let is_its = |task: &Task<S>| {
                    (task.client, task.at) == (scene.client, ended.called)
                        && task.call.as_ref() == Some(&ended.operation)
                };
                return Some((
                    self.0.remove(self.0.iter().position(is_its)?).state,
                    &ended.outcome,
                ));
            }
            _ => {}
        }
        None
    }
}
