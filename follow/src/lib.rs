//! Keeps a cache true to a database, by reading the database's log. `docs/following.md` is the manual.
//!
//! A database turns its log into events, which say what happened to the rules' rows. A batch turns
//! those into invalidations. A pass sends each batch once its commits are visible, and only then
//! moves the stored position past it.

mod batch;
mod check;
mod database;
mod failures;
mod filters;
mod invalidate;
mod lead;
mod mysql;
mod pass;
mod placeholder;
mod postgres;
mod progress;
mod rules;
mod server;
mod template;
mod value;

pub use check::{Problem, Severity, check};
pub use lead::follow;
pub use rules::Rules;
