//! `ringkeep cluster`. Each command asks the nodes one by one, and decides apart from asking.

pub mod admin;
mod change;
pub mod init;
mod status;
mod top;
mod verify;
mod wait;

use self::admin::CALL_TIMEOUT;
use crate::args::Cluster;
use crate::backup::recover;
use crate::failure::{Exit, Result};
use crate::output::Output;
use crate::settings::Settings;
use crate::target::Target;

pub async fn run(
    command: Cluster,
    settings: &Settings,
    target: &Target,
    out: Output,
) -> Result<Exit> {
    let admin = target.admin()?;
    match command {
        Cluster::Init { addresses, shape } => {
            init::run(&admin, &addresses, shape, target.timeout_or(init::DEFAULT_TIMEOUT), out)
                .await
        }
        Cluster::Status { check } => {
            status::run(&admin, check, target.timeout_or(CALL_TIMEOUT), out).await
        }
        Cluster::Top => top::run(&admin, target.timeout_or(CALL_TIMEOUT), out).await,
        Cluster::Verify => {
            verify::run(&admin, target.timeout_or(verify::DEFAULT_TIMEOUT), out).await
        }
        Cluster::Change(command) => change::run(command, &admin, target.timeout, out).await,
        Cluster::Wait => wait::run(&admin, target.timeout, out).await,
        Cluster::Recover(args) => {
            recover::run(args, settings, admin, target.timeout_or(CALL_TIMEOUT), out).await
        }
    }
}
