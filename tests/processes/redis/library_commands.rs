//! The `RK.` commands that the Python and Node libraries build on. `tests/libraries` has the rest.

use super::{connect, start};
use crate::harness::run;

#[test]
fn a_claim_can_be_repeated_through_another_node_and_ends_with_its_lease() {
    run(async {
        let cluster = start().await;
        let [mut first, mut second] = [0, 1].map(|n| connect(&cluster, n));
        let [a, b] = [(); 2].map(|()| first.say("RK.LEASE k 3600000").items[0].text());
        let token = first.say(&format!("RK.CLAIM k {a}")).number();
        second.expect(&format!(
            "RK.CLAIM k {a} => :{token}
             RK.CLAIM k {b} QUEUE => nil
             RK.CLAIM k {b} QUEUE => nil
             RK.GRANTED {b} 20 => nil
             RK.REVOKE {a} => +OK
             RK.CLAIM k {a} => -LOCKLOST..."
        ));
        assert!(first.say(&format!("RK.GRANTED {b} 60000")).number() > token);
    });
}

#[test]
fn each_command_of_a_batch_has_its_own_reply() {
    run(async {
        let cluster = start().await;
        let mut wire = connect(&cluster, 0);
        wire.expect(
            "SET k v => +OK
             RK.BATCH 3000 => []
             RK.BATCH 3000 3 RK.GET k 3000 2 GET k 1 RK.GET 2 RK.BATCH 1 => [[+HIT v] -ERR \\'GET\\' cannot be in a batch -ERR wrong number...
             RK.BATCH 3000 4 RK.GET k 3000 => -ERR each command of a batch follows...
             RK.BATCH 0 3 RK.INVALIDATE KEY k => [-TRYAGAIN...
             GET k => v",
        );
        let many = |count| format!("RK.BATCH 3000{}", " 3 RK.GET k 3000".repeat(count));
        assert!(wire.say(&many(1_001)).text().contains("at most 1,000 commands"));
        wire.call(&["SET", "k", &"v".repeat(1 << 20)]);
        let replies = wire.say(&many(200)).items;
        let refused = replies.iter().filter(|reply| reply.text.starts_with(b"TRYAGAIN")).count();
        assert!(replies.len() == 200 && refused >= 184, "{refused}");
    });
}
