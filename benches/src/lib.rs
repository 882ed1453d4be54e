//! Ringkeep's benchmarks.
