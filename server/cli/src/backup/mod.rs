//! `backup`, `restore` and `cluster recover`.

mod file;
pub mod recover;
pub mod restore;
pub mod save;
