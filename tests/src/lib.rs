//! What holds Ringkeep to its promises: a workload, a checker for the histories that it makes, and
//! a deterministic simulator. The real-process tests in `processes/` share the first two.

pub mod history;
pub mod sim;
pub mod workload;
