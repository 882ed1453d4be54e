//! What is measured. To add a case, write its file and list it in [`ALL`].

mod idle;
mod large;
mod throughput;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use crate::Options;
use crate::cluster::Cluster;
use crate::report::Figure;

/// In the order in which they run. Those that leave background work behind come late.
pub const ALL: &[Case] =
    &[idle::CASE, throughput::GET_256, throughput::PUT_1, throughput::PUT_256, large::CASE];

type Figures<'a> = LocalBoxFuture<'a, Result<Vec<Figure>>>;

pub struct Case {
    /// For `--cases`.
    pub name: &'static str,
    /// Runs only when named, once, and on a cluster of its own.
    pub long: bool,
    pub run: for<'a> fn(&'a mut Cluster, &'a Options) -> Figures<'a>,
}
