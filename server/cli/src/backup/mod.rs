//! `backup`, `restore` and `cluster recover`, and the backups that nodes take by themselves.
//!
//! A backup is one [`file`], which may be under [`encryption`], in some [`place`]. It takes its name
//! only when it is whole, and is checked in full before a restore writes anything.

mod contents;
mod encryption;
mod file;
pub mod place;
pub mod recover;
pub mod restore;
mod s3;
pub mod save;
pub mod schedule;
