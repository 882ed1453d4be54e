//! Ringkeep's simulator, fault harness and history checker.
