//! Ctrl-C and SIGTERM, for commands that have something to put away.

use tokio::signal::unix::{SignalKind, signal};

use crate::failure::{Failure, Result};

/// Completes at the first SIGINT or SIGTERM after this call. From now on, neither ends the process.
pub fn stop_requested() -> Result<impl Future<Output = ()>> {
    let listen = |kind| {
        signal(kind).map_err(|error| Failure::other(format!("cannot listen for signals: {error}")))
    };
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Runs `work`, or drops it and fails if a stop is requested first.
pub async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let stop = stop_requested()?;
    tokio::select! {
        biased;
        () = stop => Err(Failure::other("interrupted")),
        result = work => result,
    }
}
