//! Ringkeep's write-ahead log, engines and write-behind layer.
