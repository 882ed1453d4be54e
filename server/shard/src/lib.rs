//! Ringkeep's replicated state machine.
