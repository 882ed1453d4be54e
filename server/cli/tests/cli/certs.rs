//! `certs`, and the files that credentials come in.

use std::fs;

use crate::harness::*;

#[test]
fn renewing_keeps_the_authority_and_never_makes_another_by_mistake() {
    let dir = tempfile::tempdir().unwrap();
    let run = |line| ringkeep(line).current_dir(&dir).run();
    let read = |name| fs::read_to_string(dir.path().join(name)).unwrap();
    assert!(run("certs c db1").ok().contains("NEW authority"));
    run("certs next").ok();
    let (first, both) =
        (read("c/node-db1/cert.pem"), read("c/client/ca.pem") + &read("next/client/ca.pem"));
    fs::write(dir.path().join("c/client/ca.pem"), &both).unwrap();

    assert!(!run("certs c db1").ok().contains("NEW authority"));
    assert!(read("c/node-db1/cert.pem") != first && read("c/client/ca.pem") == both);
    let modes = ["authority/ca.key", "admin/key.pem", "node-db1/key.pem", "client/ca.pem"];
    assert_eq!(
        modes.map(|name| mode_for_others(dir.path().join("c").join(name))),
        [0, 0, 0, 0o044]
    );

    run("certs 10.0.0.1 10.0.0.2").fails(2, "the directory comes first");
    run("certs c db1 --valid-for 30y").fails(2, "10y at most");
    run("certs c/admin db1").fails(3, "not their authority");
    fs::remove_dir_all(dir.path().join("c/authority")).unwrap();
    run("certs c db2").fails(3, "not their authority");
}

#[test]
fn a_password_is_read_as_editors_save_it_and_setting_it_again_changes_nothing() {
    let (dir, address) = (tempfile::tempdir().unwrap(), free_address());
    let command = |line: &str| {
        let mut command = ringkeep(&format!("{line} --endpoints {address} --timeout 60s"));
        command.current_dir(&dir);
        command
    };
    command("certs c localhost").run().ok();
    let serve = format!("serve --data-dir d --tls-dir c/node-localhost --listen {address}");
    let _node = Running::start(&mut command(&serve));
    command(&format!("cluster init {address} --replicas 1 --shards 1 --tls-dir c/admin"))
        .run()
        .ok();
    let set = || {
        command("user set app --right write:* --password-stdin --tls-dir c/admin")
            .feed(b"pass word\n")
            .ok()
    };
    let version =
        || command("cluster status --json --tls-dir c/admin").run().json(0)["map_version"].clone();
    assert_eq!((set(), version()), (set(), version()));

    let put = |saved: &[u8]| {
        fs::write(dir.path().join("password"), saved).unwrap();
        command("put k v --tls-dir c/client --user app --password-file password").run()
    };
    put(b"\xef\xbb\xbfpass word \r\n \r\n").ok();
    put(b"password").fails(3, "password is wrong");
    put(b"\n").fails(2, "it is empty");
    put(b"\xff\xfep\0").fails(2, "UTF-8");
}
