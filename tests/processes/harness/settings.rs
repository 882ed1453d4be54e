//! What `tests/faults` passes to the long runs.

use std::time::Duration;

use ringkeep_storage::EngineKind;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn duration(default: Duration) -> Duration {
    variable("FAULTS_DURATION").map_or(default, |text| {
        humantime::parse_duration(&text)
            .unwrap_or_else(|_| panic!("{text:?} is not a duration; write one like 90s or 20m"))
    })
}

pub fn engines(default: &[EngineKind]) -> Vec<EngineKind> {
    match variable("FAULTS_ENGINE").as_deref() {
        None => default.to_vec(),
        Some("both") => vec![EngineKind::Fjall, EngineKind::Sled],
        Some(name) => vec![name.parse().unwrap_or_else(|error| panic!("{error}"))],
    }
}

pub fn seed() -> u64 {
    variable("FAULTS_SEED").map_or_else(
        || fastrand::u64(..1 << 32),
        |text| text.parse().expect("FAULTS_SEED must be a whole number"),
    )
}
