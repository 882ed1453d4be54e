//! Several tasks on one connection, as in Node, while one of them waits.

use ringkeep_storage::EngineKind::Fjall;

use super::connect;
use super::wire::encode;
use crate::harness::{Cluster, Spec, run, until};

/// Longer than any test.
const HOUR: u32 = 3_600_000;

#[test]
fn a_renewal_or_an_unlock_ends_the_waits_ahead_of_it() {
    run(async {
        let cluster = Cluster::start(Spec::single(Fjall)).await;
        let (client, mut shared) = (cluster.client().await, connect(&cluster, 0));
        let waiters = async || client.describe_lock("a").await.unwrap().unwrap().waiter_count;
        let lease = shared.say(&format!("RK.LOCK a {HOUR}")).items[1].text();
        let wait = format!("RK.LOCK a {HOUR} WAIT {HOUR}");

        shared.post(&wait);
        until("the second task to wait", async || waiters().await == 1).await;
        shared.post(&format!("INCR n\n{wait}\nRK.RENEW {lease}"));
        assert_eq!(shared.replies(4), ["nils", ":1", "nils", ":3240000"]);
        assert_eq!(waiters().await, 0);

        connect(&cluster, 0).expect(&format!("RK.GET row {HOUR} => [+LOAD ..."));
        shared.post(&format!("RK.GET row {HOUR}\nRK.RENEW {lease}"));
        assert_eq!(shared.replies(2), ["[+BUSY nil]", ":3240000"]);

        shared.post(&format!("{wait}\nRK.UNLOCK {lease}"));
        assert_eq!(shared.replies(2), ["nils", "+OK"]);
        // One that need not wait is not ended.
        shared.expect(&format!("{wait} => [:...\nRK.RENEW {lease} => -LOCKLOST ..."));
    });
}

#[test]
fn a_fill_passes_waits_and_nothing_else() {
    run(async {
        let cluster = Cluster::start(Spec::single(Fjall)).await;
        let (mut shared, mut other) = (connect(&cluster, 0), connect(&cluster, 0));
        let get = |key: &str| format!("RK.GET {key} {HOUR}");

        let ticket = shared.say(&get("row")).items[1].text();
        let value = "v".repeat(1 << 20);
        shared.post(&format!("{0}\n{0}\nRK.EXTEND row {ticket} {HOUR}\n{0}", get("row")));
        shared.send(&encode(&["RK.FILL", "row", &ticket, "600000", &value])).unwrap();
        let hit = format!("[+HIT {value}]");
        assert!(shared.replies(5) == [&hit, &hit, ":1", &hit, ":1"]);

        // The delete voids the ticket, so the value must not be seen even for a moment.
        let ticket = shared.say(&get("old")).items[1].text();
        shared
            .post(&format!("{}\nDEL old\nRK.FILL old {ticket} 600000 stale\nGET old", get("old")));
        assert_eq!(shared.replies(4), ["[+BUSY nil]", ":0", ":0", "nil"]);

        // A lock's wait goes on while a fill passes it, and holds up the rest.
        let lease = other.say(&format!("RK.LOCK a {HOUR}")).items[1].text();
        let [first, second] = ["first", "second"].map(|key| shared.say(&get(key)).items[1].text());
        shared.post(&format!("RK.LOCK a {HOUR} WAIT {HOUR}\nRK.FILL first {first} 600000 1"));
        shared.post(&format!("SET plain 1\nRK.FILL second {second} 600000 2"));
        other.expect(&format!("{} => [+HIT 1]\nMGET plain second => [nil nil]", get("first")));
        other.expect(&format!("RK.UNLOCK {lease} => +OK"));
        assert_eq!(shared.read().items.len(), 3);
        assert_eq!(shared.replies(3), [":1", "+OK", ":1"]);
    });
}
