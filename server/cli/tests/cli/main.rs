//! Black-box tests: the real binary, on loopback ports and temporary directories.

mod certs;
mod cluster;
mod dev;
mod harness;
mod keys;
mod lock;
mod locks;
mod namespaces;
mod plans;
mod transfer;
mod usage;
mod watch;
