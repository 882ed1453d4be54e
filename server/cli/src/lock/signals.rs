//! The signals that are meant for the command, and whether it has had them already.

use std::{fs, thread};

use futures_util::FutureExt;
use rustix::process::Signal;
use signal_hook::iterator::{SignalsInfo, exfiltrator::WithOrigin};
use signal_hook::low_level::{emulate_default_handler, siginfo::Cause};
use tokio::sync::mpsc;

use crate::failure::{Exit, Failure, Result};

const PASSED_ON: [Signal; 6] =
    [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

#[derive(Clone, Copy)]
pub struct Received {
    pub signal: Signal,
    /// It is from a key such as Ctrl-C, so the terminal sent it to the whole process group.
    pub typed: bool,
}

pub struct Signals {
    queue: mpsc::Receiver<Received>,
    saw_ctrl_c: bool,
}

impl Signals {
    /// From now on, none of them ends this process.
    pub fn listen() -> Result<Self> {
        let failure = |error| Failure::other(format!("cannot listen for signals: {error}"));
        // A handler would undo `nohup`, for the command too.
        let wanted = PASSED_ON.into_iter().filter(|&s| s != Signal::HUP || !is_ignored(s));
        let mut source =
            SignalsInfo::<WithOrigin>::new(wanted.map(Signal::as_raw)).map_err(failure)?;
        let (sender, queue) = mpsc::channel(PASSED_ON.len());
        let relay = move || {
            for origin in &mut source {
                let Some(signal) = Signal::from_named_raw(origin.signal) else { continue };
                let has_key = signal == Signal::INT || signal == Signal::QUIT;
                let typed = has_key && origin.cause == Cause::Kernel;
                let _ = sender.blocking_send(Received { signal, typed });
            }
        };
        thread::Builder::new().spawn(relay).map_err(failure)?;
        Ok(Self { queue, saw_ctrl_c: false })
    }

    pub async fn next(&mut self) -> Received {
        let received = self.queue.recv().await.expect("the relay never ends");
        self.saw_ctrl_c |= received.typed && received.signal == Signal::INT;
        received
    }

    /// A shell leaves a loop or a script at Ctrl-C only if its child died of the signal.
    pub fn die_if_interrupted(mut self, exit: Exit) {
        // The command's end may have been seen before the signal that caused it.
        while self.next().now_or_never().is_some() {}
        if self.saw_ctrl_c && exit == Exit::by_signal(Signal::INT.as_raw()) {
            let _ = emulate_default_handler(Signal::INT.as_raw());
        }
    }
}

fn is_ignored(signal: Signal) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
}
