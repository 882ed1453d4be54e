//! `follow --check` passes exactly when the follower can replicate.

use super::{Product, Rig, says};
use crate::harness::until;

on_products!(the_check_logs_in_as_a_replica: postgres postgres18);
async fn the_check_logs_in_as_a_replica(product: Product) {
    let mut rig = Rig::new(product, "", "").await;

    // As on Amazon RDS, the role may replicate though `pg_roles` denies it.
    rig.sql
        .run("CREATE SCHEMA rds; CREATE VIEW rds.pg_roles AS SELECT rolname, false AS rolreplication, rolsuper FROM pg_roles; \
              GRANT USAGE ON SCHEMA rds TO follower; GRANT SELECT ON rds.pg_roles TO follower; \
              ALTER ROLE follower SET search_path = rds, pg_catalog")
        .await;
    rig.check().succeeded();
    rig.sql.run("CREATE ROLE rds_replication; ALTER ROLE follower NOREPLICATION").await;
    assert_eq!(rig.problems()[0]["fix"], "GRANT rds_replication TO \"follower\";");
    rig.sql.run("DROP ROLE rds_replication").await;
    rig.mend().await;

    // Only SCRAM takes ² for 2.
    rig.password = "pass²word";
    rig.set_rules("");
    for method in ["md5", "scram-sha-256"] {
        rig.sql
            .run(&format!(
                "SET password_encryption = '{method}'; ALTER ROLE follower PASSWORD 'pass²word'"
            ))
            .await;
        rig.check().succeeded();
    }

    rig.sql.run("ALTER SYSTEM SET max_wal_senders = 0").await;
    rig.sql = rig.database.restart().await;
    let problem = &rig.problems()[0];
    assert_eq!(problem["severity"], "error");
    assert!(problem["fix"].as_str().unwrap().contains("max_wal_senders = 4"), "{problem}");

    // One connection is enough, even for a copy that takes over from a leader that hangs.
    rig.sql.run("ALTER SYSTEM SET max_wal_senders = 1").await;
    rig.sql = rig.database.restart().await;
    let leader = rig.follow().await;
    let mut standby = rig.spawn();
    says(&mut standby, "standing by").await;
    leader.signal(rustix::process::Signal::STOP);
    says(&mut standby, "following the database").await;
    rig.catch_up().await;
}

on_products!(the_check_opens_the_binlog: mariadb mysql);
async fn the_check_opens_the_binlog(product: Product) {
    let mut rig = Rig::new(product, "", "").await;
    rig.sql.run("REVOKE REPLICATION SLAVE ON *.* FROM follower").await;
    assert_eq!(rig.problems()[0]["message"], "the user may not read the binlog");
    let to = if product == Product::Mariadb { "FOR" } else { "TO" };
    rig.sql
        .run(&format!(
            "CREATE ROLE copier; GRANT REPLICATION SLAVE ON *.* TO copier; GRANT copier TO follower; \
             SET DEFAULT ROLE copier {to} follower"
        ))
        .await;
    rig.check().succeeded();

    // Enough for the check's own questions, and too few to read the binlog beside them.
    rig.sql.run("ALTER USER follower WITH MAX_USER_CONNECTIONS 3").await;
    until("the limit to be reported", async || {
        rig.check().stdout.contains("a replication connection fails")
    })
    .await;
}
