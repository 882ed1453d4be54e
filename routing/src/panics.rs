//! Lets a bug in the handling of one call fail only that call.
//!
//! A node exits on a panic, because its replicated state may be half changed. Code that works for
//! a single caller has no such state: it reaches a shard only by sending it messages. That code
//! runs in [`contain`] or [`contain_async`], and the node's panic hook asks [`is_contained`]. The
//! mark lasts for one poll on one thread, so it never covers another task.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use ringkeep_proto::v1::{Error, ErrorCode};

thread_local! {
    static CONTAINED: Cell<bool> = const { Cell::new(false) };
}

#[derive(Debug)]
pub struct Panicked;

impl Panicked {
    /// For work that may have sent a write.
    pub fn unknown(self) -> Error {
        let message =
            "the call met a bug, and may or may not have taken effect; see the node's log";
        Error::new(ErrorCode::OutcomeUnknown, message)
    }

    /// For work that has sent no write. The code is final, since a retry would meet the same bug.
    pub fn refusal(self) -> Error {
        Error::invalid("the call met a bug, and changed nothing; see the node's log")
    }
}

/// For a panic hook: whether a panic on this thread will fail only one call.
pub fn is_contained() -> bool {
    CONTAINED.get()
}

pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T, Panicked> {
    let outer = CONTAINED.replace(true);
    let result = catch_unwind(AssertUnwindSafe(work));
    CONTAINED.set(outer);
    result.map_err(|_| Panicked)
}

pub fn contain_async<F: Future>(work: F) -> Contained<F> {
    Contained { work }
}

pin_project! {
    /// An `async fn` would be twice as large, and every call would copy it about.
    pub struct Contained<F> {
        #[pin]
        work: F,
    }
}

impl<F: Future> Future for Contained<F> {
    type Output = Result<F::Output, Panicked>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match contain(|| self.project().work.poll(context)) {
            Ok(polled) => polled.map(Ok),
            Err(panicked) => Poll::Ready(Err(panicked)),
        }
    }
}
