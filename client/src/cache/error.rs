//! Errors that keep the application's apart from the cluster's.

use std::fmt::{self, Debug, Display};

use crate::Error;

/// Why a read through the cache gave no answer. An unreachable cluster is not among the reasons:
/// the loader answers then.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum LoadError<E> {
    /// This caller's loader failed. Nothing was cached.
    Loader(E),
    /// The call timed out, or its key or settings are not valid.
    Cache(Error),
}

impl<E: From<Error>> LoadError<E> {
    /// Either kind as the loader's own error type, for `map_err`.
    pub fn merge(self) -> E {
        match self {
            Self::Loader(error) => error,
            Self::Cache(error) => error.into(),
        }
    }
}

impl<E> From<Error> for LoadError<E> {
    fn from(error: Error) -> Self {
        Self::Cache(error)
    }
}

impl<E: Display> Display for LoadError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Loader(error) => error.fmt(f),
            Self::Cache(error) => Display::fmt(error, f),
        }
    }
}

// `E` need not be an `Error`, since `anyhow::Error` and boxed errors are not.
impl<E: Display + Debug> std::error::Error for LoadError<E> {}

/// How far a failed [`Cache::update`](super::Cache::update) got.
#[non_exhaustive]
pub enum UpdateError<T, E> {
    /// The keys could not be held, so the write was not run.
    NotStarted(Error),
    /// The write failed. In case it commits all the same, the keys are invalidated now, and again
    /// after the hold's TTL.
    Write(E),
    /// The write succeeded, but the cluster could not be told. If the keys were held until the
    /// commit, nothing is stale. To be sure, [`invalidate`](super::Cache::invalidate) them later.
    #[non_exhaustive]
    NotInvalidated {
        /// What the write returned.
        output: T,
        /// What went wrong after it.
        error: Error,
    },
}

impl<T, E: Display> Display for UpdateError<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotStarted(error) => {
                write!(f, "the write was not run, since its cache keys could not be held: {error}")
            }
            Self::Write(error) => error.fmt(f),
            Self::NotInvalidated { error, .. } => {
                write!(f, "the write succeeded, but its invalidation was not confirmed: {error}")
            }
        }
    }
}

impl<T, E: Debug> Debug for UpdateError<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotStarted(error) => f.debug_tuple("NotStarted").field(error).finish(),
            Self::Write(error) => f.debug_tuple("Write").field(error).finish(),
            Self::NotInvalidated { error, .. } => {
                f.debug_struct("NotInvalidated").field("error", error).finish_non_exhaustive()
            }
        }
    }
}

impl<T, E: Display + Debug> std::error::Error for UpdateError<T, E> {}
