//! The commands on certificates and users.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use ringkeep_proto::v1::Right;

use super::Caution;
use crate::parse;

#[derive(Args)]
pub struct Certs {
    /// Where the authority is, or is made; each certificate gets a directory in it
    pub dir: PathBuf,
    /// The name or IP address of each node that needs a certificate, or a new one
    #[arg(value_name = "HOST", value_parser = parse::host)]
    pub hosts: Vec<String>,
    /// Another name for all of these nodes, such as their load balancer's
    #[arg(long, value_name = "HOST", value_parser = parse::host)]
    pub also: Vec<String>,
    /// Make the administrator's certificate anew
    #[arg(long)]
    pub admin: bool,
    /// How long the certificates last
    #[arg(long, value_name = "DURATION", default_value = "2y", value_parser = parse::duration)]
    pub valid_for: Duration,
}

#[derive(Subcommand)]
pub enum Users {
    /// Show each user's rights
    List,
    /// Make a user, or change one; what is not given stays as it is
    ///
    /// A new user is given a random password, which is printed once, unless --password-stdin
    /// brings one.
    Set(SetUser),
    /// Delete a user; its open connections stop working too
    Delete {
        /// The user
        name: String,
        #[command(flatten)]
        caution: Caution,
    },
}

#[derive(Args)]
pub struct SetUser {
    /// The user
    pub name: String,
    /// read, write, admin or none, and a namespace or a pattern such as 'shop*' or '*'
    #[arg(long, value_name = "LEVEL:NAMESPACES", value_delimiter = ',', value_parser = parse::right)]
    pub right: Vec<Right>,
    /// The namespace that is its database 0 on the Redis port [default: default]
    #[arg(long, value_name = "NAME")]
    pub default_namespace: Option<String>,
    /// Read the password from standard input
    #[arg(long, conflicts_with = "new_password")]
    pub password_stdin: bool,
    /// Draw a new password, and print it
    #[arg(long)]
    pub new_password: bool,
}
