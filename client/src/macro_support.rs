//! What the code from [`#[cached]`](crate::cached) and [`#[locked]`](crate::locked) calls. An
//! application has no need to.
//!
//! Most of it keeps two sets of arguments from sharing a key. With `"{a}:{b}"`, both `("x:y", "z")`
//! and `("x", "y:z")` give `x:y:z`. Only one reading of a key is cached: the one in which each
//! string but the last ends at the first separator after its start.

/// Calling `as_text` on a reference to this picks [`IsText`] for a string, and otherwise [`IsNotText`].
pub struct Argument<'a, T: ?Sized>(pub &'a T);

/// An [`Argument`] that is a string.
pub trait IsText<'a> {
    /// The string.
    fn as_text(&self) -> Option<&'a str>;
}

impl<'a, T: AsRef<str> + ?Sized> IsText<'a> for Argument<'a, T> {
    fn as_text(&self) -> Option<&'a str> {
        Some(self.0.as_ref())
    }
}

/// Any other [`Argument`].
pub trait IsNotText<'a> {
    /// Always `None`.
    fn as_text(&self) -> Option<&'a str> {
        None
    }
}

impl<'a, T: ?Sized> IsNotText<'a> for &Argument<'a, T> {}

/// Takes each argument, if it is a string, with the text that follows it in `template`.
pub fn is_ambiguous(template: &str, arguments: &[(Option<&str>, &str)]) -> bool {
    let strings = arguments.iter().filter_map(|&(text, separator)| Some((text?, separator)));
    let is_ambiguous = (strings.rev().skip(1))
        .any(|(text, separator)| [text, separator].concat().find(separator) != Some(text.len()));
    if is_ambiguous {
        tracing::warn!(
            template,
            "an argument holds the separator that follows it, so other arguments could give the \
             same key and the call is not cached; quote it in the template, as in {{name:?}}"
        );
    }
    is_ambiguous
}

/// Names the output type of an async block, which has no syntax for that.
pub fn returning<T, F: Future<Output = T>>(future: F) -> F {
    future
}
