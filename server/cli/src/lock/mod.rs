//! `lock`: runs a command while holding a lock.
//!
//! This process holds and renews the lock. Its child, the [`supervisor`], runs the command, and is
//! there to stop it if this process is killed. The command stays in our process group, so that the
//! terminal, pipelines and job control treat it as they would without us.

mod descendants;
mod signals;
pub mod supervisor;

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use ringkeep_client::{Acquire, Client, DEFAULT_TIMEOUT, ErrorCode, LockGuard};
use tokio::time::{Instant, timeout_at};

use self::signals::Signals;
use self::supervisor::Supervisor;
use crate::args::Lock;
use crate::failure::{Exit, Failure, Kind, Result};
use crate::output::{Output, printable};
use crate::target::Target;

pub async fn run(args: Lock, target: &Target, out: Output) -> Result<Exit> {
    if let Some((size, permits)) = args.semaphore.zip(args.permits)
        && permits > size
    {
        let message = format!("--permits {permits} is more than the semaphore's size of {size}");
        return Err(Failure::usage(message));
    }
    let client = target.connect().await?;
    let mut signals = Signals::listen()?;
    let (exit, guard) = match wait_for_lock(&args, &client, &mut signals, out).await {
        Ok(Continue(guard)) => (run_command(&args, &guard, &mut signals, out).await, Some(guard)),
        Ok(Break(exit)) => (Ok(exit), None),
        Err(failure) => (Err(failure), None),
    };
    // Waiting past the TTL gains nothing: by then the lease ends by itself.
    let deadline = Instant::now() + args.ttl.min(target.timeout_or(DEFAULT_TIMEOUT));
    if let Some(guard) = guard
        && let Err(failure) = release(guard, deadline).await
        && exit.is_ok()
    {
        out.warning(&failure);
    }
    // Takes a waiter out of the queue, and ends the lease.
    let _ = timeout_at(deadline, client.close()).await;
    exit.inspect(|&exit| signals.die_if_interrupted(exit))
}

fn acquire<'a>(args: &Lock, client: &'a Client) -> Acquire<'a> {
    let name = args.name.clone();
    let mut acquire = match args.semaphore {
        Some(size) => client.semaphore(name, size).permits(args.permits.unwrap_or(1)),
        None if args.shared => client.read_lock(name),
        None => client.lock(name),
    };
    if let Some(wait) = args.wait.or(args.no_wait.then_some(Duration::ZERO)) {
        acquire = acquire.wait(wait);
    }
    if let Some(max_hold) = args.max_hold {
        acquire = acquire.max_hold(max_hold);
    }
    acquire.ttl(args.ttl)
}

async fn wait_for_lock(
    args: &Lock,
    client: &Client,
    signals: &mut Signals,
    out: Output,
) -> Result<ControlFlow<Exit, LockGuard>> {
    let acquired = tokio::select! {
        biased;
        received = signals.next() => return Ok(Break(Exit::by_signal(received.signal.as_raw()))),
        acquired = acquire(args, client).into_future() => acquired,
    };
    match acquired {
        Err(error) if error.code() == ErrorCode::NotAcquired => {
            let name = printable(&args.name);
            let message = format!("lock \"{name}\" was not obtained; see `ringkeep locks`");
            out.error(&Failure { message, ..error.into() });
            Ok(Break(Exit::No))
        }
        acquired => Ok(Continue(acquired?)),
    }
}

/// Returns only once the command has ended.
async fn run_command(
    args: &Lock,
    guard: &LockGuard,
    signals: &mut Signals,
    out: Output,
) -> Result<Exit> {
    let mut started = None;
    // `run` reads the clock before each step, so nothing starts or counts as done after a pause
    // that outlasted the lease.
    let ran = guard.run(async {
        let supervisor = started.insert(Supervisor::start(args, guard.token(), out)?);
        loop {
            tokio::select! {
                exit = supervisor.wait() => return exit,
                received = signals.next() => if !received.typed || descendants::all_left_our_group() {
                    supervisor.pass_on(received.signal);
                },
            }
        }
    });
    let lost = match ran.await {
        Ok(exit) => return exit,
        Err(lost) => Failure::from(lost),
    };
    let Some(supervisor) = started else { return Err(lost.and("The command was not started.")) };
    Err(match supervisor.stop().await {
        // The supervisor may have said that it could not.
        Ok(exit) if exit.status() == Exit::Failed.status() => lost,
        Ok(_) => lost.and("The command was stopped, if it was still running."),
        Err(failure) => lost.and(failure.message),
    })
}

async fn release(guard: LockGuard, deadline: Instant) -> Result<()> {
    let cause = match timeout_at(deadline, guard.release()).await {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(error)) => error.into(),
        Err(_) => Failure::other("the cluster did not answer in time"),
    };
    let message = format!("the lock may be held until its TTL has run: {}", cause.message);
    Err(Failure { kind: Kind::Failed, code: "not_released", message })
}
