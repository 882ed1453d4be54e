//! A Ringkeep node: the Raft driver, its transport and its gRPC services.
