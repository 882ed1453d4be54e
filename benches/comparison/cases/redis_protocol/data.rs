//! What the rows need in the store. It is written and checked outside the timing.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use redis::{Cmd, FromRedisValue, cmd};
use tokio::time::timeout;

use super::benchmark::{self, KEYS};
use crate::load::DRAIN_TIMEOUT;
use crate::systems::valkey::Connection;

/// The keys of `valkey-benchmark`'s own tests.
pub const LIST: &str = "mylist";
pub const SET: &str = "myset";
pub const SORTED_SET: &str = "myzset";
pub const HASH: &str = "myhash";

pub const LIMITER: &str = "limiter";
const LIMITER_SCRIPT: &str = "
    local count = redis.call('INCR', KEYS[1])
    if count == 1 then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
    if count > tonumber(ARGV[2]) then return 0 end
    return 1";
const LIMITER_WINDOW_MS: u64 = 1_000;
const LIMITER_CALLS_A_WINDOW: u64 = 100;

const RANGE_ELEMENTS: u64 = 100;

/// Stores every key that the tests of SET, GET and MSET can draw.
pub async fn fill_keys(node: SocketAddr) -> Result<()> {
    benchmark::fill(node, "MSET", "key:__rand_int__ __data__", KEYS).await?;
    let stored = ask::<Vec<Vec<u8>>>(node, cmd("KEYS").arg("key:*")).await?.len() as u64;
    ensure!(stored == KEYS, "{stored} keys are stored, and not {KEYS}");
    Ok(())
}

/// Returns the command to time. `-t lrange_100` sends the same, but only after a timed LPUSH.
pub async fn prepare_range(node: SocketAddr) -> Result<String> {
    push(node, RANGE_ELEMENTS).await?;
    let last = RANGE_ELEMENTS - 1;
    let range: Vec<Vec<u8>> = ask(node, cmd("LRANGE").arg(LIST).arg(0).arg(last)).await?;
    ensure!(range.len() as u64 == RANGE_ELEMENTS, "LRANGE gave {} elements", range.len());
    Ok(format!("LRANGE {LIST} 0 {last}"))
}

/// Loads the script on each node, and returns the command to time.
pub async fn prepare_limiter(nodes: &[SocketAddr]) -> Result<String> {
    let mut sha = String::new();
    for &node in nodes {
        sha = ask(node, cmd("SCRIPT").arg("LOAD").arg(LIMITER_SCRIPT)).await?;
    }
    Ok(format!("EVALSHA {sha} 1 {LIMITER} {LIMITER_WINDOW_MS} {LIMITER_CALLS_A_WINDOW}"))
}

/// What a row pops from.
#[derive(Clone, Copy)]
pub enum Collection {
    List,
    Set,
    SortedSet,
}

impl Collection {
    pub fn key(self) -> &'static str {
        match self {
            Self::List => LIST,
            Self::Set => SET,
            Self::SortedSet => SORTED_SET,
        }
    }

    pub fn pop_test(self) -> &'static str {
        match self {
            Self::List => "-t lpop",
            Self::Set => "-t spop",
            Self::SortedSet => "-t zpopmin",
        }
    }

    pub async fn len(self, node: SocketAddr) -> Result<u64> {
        let command = match self {
            Self::List => "LLEN",
            Self::Set => "SCARD",
            Self::SortedSet => "ZCARD",
        };
        ask(node, cmd(command).arg(self.key())).await
    }

    /// Brings it to `size` elements or more, and returns how many it has.
    pub async fn fill(self, node: SocketAddr, size: u64) -> Result<u64> {
        let missing = size.saturating_sub(self.len(node).await?);
        match self {
            _ if missing == 0 => {}
            Self::List => push(node, missing).await?,
            Self::SortedSet => {
                benchmark::fill(node, &format!("ZADD {SORTED_SET}"), "1 element:__rand_int__", size)
                    .await?
            }
            Self::Set => {
                benchmark::fill(node, &format!("SADD {SET}"), "element:__rand_int__", size).await?
            }
        }
        let len = self.len(node).await?;
        ensure!(len >= size, "{} has {len} elements after a fill to {size}", self.key());
        Ok(len)
    }
}

async fn push(node: SocketAddr, count: u64) -> Result<()> {
    benchmark::fill(node, &format!("LPUSH {LIST}"), "__data__", count).await
}

async fn ask<T: FromRedisValue>(node: SocketAddr, command: &Cmd) -> Result<T> {
    let reply = async { Connection::open(node).await?.run(command).await };
    timeout(DRAIN_TIMEOUT, reply).await.context("a call never returned")?
}
