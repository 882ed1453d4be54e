//! `import` and `export`.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

#[test]
fn an_export_imports_as_the_same_data() {
    let cluster = Cluster::new(1);
    let text = (0..2_500).map(|n| json!({ "key": format!("k{n:04}"), "value": format!("é\n{n}") }));
    let binary = json!({ "key_base64": "/wA=", "value_base64": "gIE=" });
    let clean = lines([json!({ "key": "", "value": "" })].into_iter().chain(text).chain([binary]));
    let messy = format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n"));
    fs::write(cluster.dir.path().join("in.jsonl"), messy).unwrap();

    assert_eq!(cluster.run("import in.jsonl --json").json(0), json!({ "imported": 2_502 }));
    assert_eq!(cluster.run("export out.jsonl --json").json(0), json!({ "exported": 2_502 }));
    assert!(fs::read_to_string(cluster.dir.path().join("out.jsonl")).unwrap() == clean);
    for (from, namespace) in [("-", "a"), ("/dev/stdin", "b")] {
        cluster.command(&format!("import {from} -n {namespace}")).feed(clean.as_bytes()).ok();
        assert!(cluster.run(&format!("export - -n {namespace}")).ok() == clean);
    }
    assert_eq!(cluster.run("export - --prefix k24").ok().lines().count(), 100);
}

#[test]
fn the_last_record_of_a_key_wins_with_its_ttl() {
    let cluster = Cluster::new(1);
    let records = (0..5_000).map(|n| {
        json!({ "key": (n % 2).to_string(), "value": n.to_string(), "ttl_ms": (n + 1) * 1_000 })
    });
    let input = lines(records.chain([json!({ "key": "1", "value": "last" })]));
    cluster.command("import -").feed(input.as_bytes()).ok();
    let export = cluster.run("export -").ok();
    let records: Vec<Value> = export.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(records[0]["value"], "4998");
    assert!(matches!(records[0]["ttl_ms"].as_u64(), Some(4_000_000..=4_999_000)));
    assert_eq!(records[1], json!({ "key": "1", "value": "last" }));
}

#[test]
fn a_bad_line_stops_an_import_before_anything_is_written() {
    let cluster = Cluster::new(1);
    let good = lines((0..3_000).map(|n| json!({ "key": n.to_string(), "value": "" })));
    let too_large = json!({ "key": "k", "value": "v".repeat((8 << 20) + 1) }).to_string();
    for (bad, says) in [("{\"key\": \"k\"", "line 3002: EOF"), (&too_large, "line 3002: the value")]
    {
        let input = format!("{good}\n{bad}");
        fs::write(cluster.dir.path().join("in.jsonl"), &input).unwrap();
        cluster.run("import in.jsonl").fails(3, says);
        cluster.command("import -").feed(input.as_bytes()).fails(3, says);
    }
    cluster.run("import absent.jsonl").fails(3, "absent.jsonl");
    assert_eq!(cluster.run("import . --json").error(3)["kind"], "refused");
    assert_eq!(cluster.run("scan").ok(), "");
}

#[test]
fn a_failed_export_leaves_the_old_file() {
    let cluster = Cluster::new(1);
    let dir = cluster.dir.path().join("exports");
    cluster.run("export exports/old").fails(3, "exports/old");
    fs::create_dir(&dir).unwrap();
    fs::write(dir.join("old"), "precious").unwrap();
    cluster
        .run(&format!("export exports/old --prefix {}", "k".repeat(9_000)))
        .fails(3, "unchanged");
    assert_eq!(fs::read_to_string(dir.join("old")).unwrap(), "precious");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
}

#[test]
fn every_kind_goes_out_as_it_came_in() {
    let cluster = Cluster::new(1);
    let numbers = |range: std::ops::Range<u32>| Vec::from_iter(range.map(|n| n.to_string()));
    let records = [
        json!({ "key": "a", "hash": { "name": "Zoë", "": "" } }),
        json!({ "key": "b", "hash_base64": { "/w==": "gIE=" } }),
        json!({ "key": "c", "set": ["only"] }),
        json!({ "key": "d", "list": numbers(0..1_000) }),
        json!({ "key": "d", "list": numbers(1_000..1_500), "continued": true }),
        json!({ "key": "e", "list": ["z", "a", "z"] }),
    ];
    let earlier = [
        json!({ "key": "a", "value": "replaced" }),
        json!({ "key": "c", "set": ["replaced"], "ttl_ms": 9_000_000 }),
    ];
    cluster
        .command("import -")
        .feed(lines(earlier.into_iter().chain(records.clone())).as_bytes())
        .ok();
    assert!(cluster.run("export -").ok() == lines(records));

    let timed = lines([json!({ "key": "t", "set": ["a"], "ttl_ms": 9_000_000 })]);
    cluster.command("import - --dry-run -n other").feed(timed.as_bytes()).ok();
    assert_eq!(cluster.run("export - -n other").ok(), "");
    cluster.command("import - -n other").feed(timed.as_bytes()).ok();
    assert!(matches!(
        cluster.run("export - -n other").json(0)["ttl_ms"].as_u64(),
        Some(8_000_000..=9_000_000)
    ));
}

#[test]
fn exports_and_backups_are_private_even_in_place_of_a_public_file() {
    let cluster = Cluster::new(1);
    cluster.run("put k secret").ok();
    for (n, line) in ["export", "backup", "cluster recover"].into_iter().enumerate() {
        let file = cluster.dir.path().join(format!("file-{n}"));
        for _ in 0..2 {
            cluster.command(line).arg(&file).run().ok();
            assert_eq!(mode_for_others(&file), 0, "{line}");
            set_mode(&file, 0o644);
        }
    }
}
