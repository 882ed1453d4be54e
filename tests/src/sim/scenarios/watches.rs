//! Watches at the edge of a shard's history, and through a partition. Client 0 writes.

use ringkeep_proto::v1::*;
use ringkeep_routing::keeper::Id;

use super::{LONG, response, stage};
use crate::sim::client::Command;
use crate::sim::network::End;
use crate::sim::{Checked, Sim, ms};

const WATCH: Id = 1;

/// What a reader has been given.
#[derive(Debug, Default, PartialEq)]
struct Heard {
    revisions: Vec<u64>,
    end: Option<ErrorCode>,
}

impl Sim {
    /// Returns the versions written.
    fn put_many(&mut self, count: usize, value_bytes: usize) -> Checked<Vec<u64>> {
        let value = vec![b'v'; value_bytes].into();
        let put = PutRequest { key: "key".into(), value, ..Default::default() };
        (0..count).map(|_| Ok(response::<PutResponse>(self.call(put.clone())?)?.version)).collect()
    }

    /// A new client with a watch on all keys, whose first batch has come.
    fn watcher(&mut self, position: Option<u64>) -> Checked<usize> {
        let client = self.add_client(0, false);
        let filter = Filter { prefix: true, ..Default::default() };
        let positions = position.map(|position| vec![position]);
        self.command(client, [Command::Watch { id: WATCH, filter, shards: 0..1, positions }]);
        self.run_until("it is in place", LONG, |sim| !sim.clients[client].batches.is_empty())?;
        Ok(client)
    }

    /// Reads until the watch has given `revision`, or has ended.
    fn read_up_to(&mut self, client: usize, revision: u64) -> Checked<Heard> {
        let mut heard = Heard::default();
        self.run_until("the watch catches up or ends", LONG, |sim| {
            for (_, batch) in std::mem::take(&mut sim.clients[client].batches) {
                match batch {
                    Ok(batch) => {
                        heard.revisions.extend(batch.changes.iter().map(|(_, c)| c.revision))
                    }
                    Err(error) => heard.end = Some(error.code()),
                }
                sim.command(client, [Command::Read { id: WATCH, eager: false }]);
            }
            heard.end.is_some() || heard.revisions.last() >= Some(&revision)
        })?;
        Ok(heard)
    }
}

#[test]
fn a_watch_resumes_from_the_oldest_kept_change_and_from_no_earlier() {
    stage(
        |plan| plan.config.history_bytes = 8 << 10,
        |sim| {
            let versions = sim.put_many(100, 100)?;
            let kept = response::<ReadChangesResponse>(sim.call(ReadChangesRequest::default())?)?;
            let dropped = kept.dropped_position;
            assert!((1..50).contains(&dropped), "8 KiB holds over 50 of them: {kept:?}");
            for position in [dropped - 1, dropped, dropped + 1] {
                let watcher = sim.watcher(Some(position))?;
                let expected = match position < dropped {
                    true => Heard { revisions: Vec::new(), end: Some(ErrorCode::Resync) },
                    false => Heard { revisions: versions[position as usize..].to_vec(), end: None },
                };
                assert_eq!(sim.read_up_to(watcher, versions[99])?, expected);
            }
            Ok(())
        },
    );
}

#[test]
fn a_reader_that_stops_has_little_buffered_and_then_catches_up_or_resyncs() {
    // The history holds 128 of these values, and a watch's buffer 32.
    for (writes, end) in [(100, None), (200, Some(ErrorCode::Resync))] {
        stage(
            |plan| plan.config.history_bytes = 1 << 20,
            |sim| {
                let watcher = sim.watcher(None)?;
                let versions = sim.put_many(writes, 8 << 10)?;
                let heard = sim.read_up_to(watcher, versions[writes - 1])?;
                let given = if end.is_some() { 32 } else { writes };
                assert_eq!(heard, Heard { revisions: versions[..given].to_vec(), end });
                Ok(())
            },
        );
    }
}

#[test]
fn a_watch_leaves_an_isolated_node_within_seconds_and_with_no_gap() {
    for watcher_reaches_it in [true, false] {
        stage(
            |_| (),
            |sim| {
                let watcher = sim.watcher(None)?;
                let mut versions = sim.put_many(5, 1)?;
                let (isolated, start) = (sim.shard_leader(), sim.now);
                sim.isolate(isolated, LONG);
                if !watcher_reaches_it {
                    sim.cut(End::Client(watcher), End::Host(isolated), LONG);
                    sim.cut(End::Host(isolated), End::Client(watcher), LONG);
                }
                versions.extend(sim.put_many(5, 1)?);
                let heard = sim.read_up_to(watcher, versions[9])?;
                assert_eq!(heard, Heard { revisions: versions, end: None });
                assert!(sim.now < start + ms(3_000), "it took {:?}", sim.now - start);
                Ok(())
            },
        );
    }
}
