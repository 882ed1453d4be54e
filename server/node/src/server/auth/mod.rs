//! Who is calling, and what they may do.
//!
//! [`tls`] loads and reloads the node's certificates, and tells from a caller's certificate whether
//! it is a node or the administrator. Users give a password, which [`passwords`] checks against a
//! slow hash, few at a time. [`gate`] turns either into a `Caller`, and enforces its rights.
//!
//! The gate must be the only way in, on every port. A gRPC or HTTP request passes it before its
//! body is read, and rights are judged by the users that the node knows at each call. A node
//! without TLS checks no one.

pub mod audit;
pub mod gate;
pub mod passwords;
pub mod tls;
