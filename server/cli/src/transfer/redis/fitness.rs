//! Whether a Redis server has all of its keys to give. One that does not may still answer `SCAN`,
//! with some of them or with none.

use redis::InfoDict;

/// Judges by the reply to `INFO`. The error follows the server's address in a sentence.
pub fn check_server(info: &InfoDict) -> Result<(), String> {
    let field = |name| info.get::<String>(name).unwrap_or_default();
    let is_set = |name| field(name) == "1";
    if [field("redis_mode"), field("server_mode")].contains(&"sentinel".into()) {
        return Err("is a Sentinel, which has no keys; give the address of the primary".into());
    }
    if is_set("loading") || is_set("async_loading") {
        return Err("is still loading its data; try again when it has finished".into());
    }
    if field("role") != "slave" || field("master_link_status") == "up" {
        return Ok(());
    }
    let primary = format!("{}:{}", field("master_host"), field("master_port"));
    Err(match is_set("master_sync_in_progress") {
        true => format!(
            "is a replica that is still copying its primary, {primary}; wait for that, or import \
             from the primary"
        ),
        false => format!(
            "is a replica whose link to its primary, {primary}, is down, so its keys may be old or \
             missing; import from the primary. If that is gone for good, run REPLICAOF NO ONE on \
             the replica first"
        ),
    })
}

/// Judges a member of a cluster by its reply to `CLUSTER NODES`. The keys of a slot that is on the
/// move can pass from a primary that has yet to be read to one that has been.
pub fn check_slots(nodes: &str) -> Result<(), String> {
    let moving = nodes.split_whitespace().find_map(|word| {
        let word = word.strip_prefix('[')?;
        word.split_once("->-").or_else(|| word.split_once("-<-"))
    });
    moving.map_or(Ok(()), |(slot, _)| {
        Err(format!("is moving slot {slot}; finish the resharding, and try again"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_server_with_all_its_keys_is_fit() {
        let check = |info: &str| check_server(&InfoDict::new(&info.replace(' ', "\r\n")));
        assert_eq!(check("redis_mode:standalone loading:0 role:master"), Ok(()));
        assert_eq!(check("role:slave master_link_status:up"), Ok(()));
        for (info, cause) in [
            ("role:slave master_host:a master_port:1 master_link_status:down", "a:1, is down"),
            ("role:slave master_link_status:down master_sync_in_progress:1", "still copying"),
            ("role:master loading:1", "loading"),
            ("role:slave async_loading:1", "loading"),
            ("redis_mode:sentinel", "Sentinel"),
            ("server_mode:sentinel", "Sentinel"),
        ] {
            assert!(check(info).unwrap_err().contains(cause), "{info}");
        }
    }
}
