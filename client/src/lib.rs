//! The Rust client for Ringkeep.
