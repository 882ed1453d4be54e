//! The commands on namespaces.

use clap::{Args, Subcommand, ValueEnum};

use super::Caution;
use crate::parse;

#[derive(Subcommand)]
pub enum Namespaces {
    /// Show each namespace's policy, budget and size
    List,
    /// Set a namespace's policy or budget; what is not given stays as it is
    ///
    /// A budget counts one copy of the keys and values, over the whole cluster. A cache that is
    /// over its new budget evicts at once. On a terminal, a change that puts keys at risk is asked
    /// about first.
    Set {
        /// The namespace; it needs no creation
        #[arg(value_parser = parse::namespace)]
        name: String,
        #[command(flatten)]
        settings: NamespaceSettings,
        #[command(flatten)]
        caution: Caution,
    },
    /// Delete every key of a namespace; its settings, locks and Bloom filters stay
    Flush {
        /// The namespace
        #[arg(value_parser = parse::namespace)]
        name: String,
        #[command(flatten)]
        caution: Caution,
    },
}

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct NamespaceSettings {
    /// What happens at the budget
    #[arg(long)]
    pub policy: Option<Policy>,
    /// The budget, such as 64MiB, or none
    #[arg(long, value_name = "SIZE", value_parser = parse::budget)]
    pub max_bytes: Option<parse::Budget>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Policy {
    /// Refuse writes, but not deletes
    Store,
    /// Evict the keys that are least used
    Cache,
}
