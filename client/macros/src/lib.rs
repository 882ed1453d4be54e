//! The `#[cached]` and `#[locked]` attributes. Use them through `ringkeep-client`.

mod arguments;
mod expand;
mod template;
#[cfg(test)]
mod tests;

use proc_macro::TokenStream;

/// Caches what an async function or method returns, as `Cache::get_or_load` does.
///
/// ```text
/// #[cached(cache = self.cache, key = "product:{id}", ttl = "10m", tags = ["shop:{self.shop}"])]
/// async fn product(&self, id: u64) -> anyhow::Result<Option<Product>> { … }
/// ```
///
/// | Argument | |
/// |---|---|
/// | `cache` | Any expression that gives a `Cache`, or a reference to one. Required |
/// | `key` | A template: `{id}` and `{user.name}` stand for arguments and their fields, and `{{` for a brace. Required |
/// | `tags` | A list of templates |
/// | `ttl`, `not_found_ttl` | Such as `"90s"`, or any expression that gives a `Duration` |
///
/// The function returns a `Result`, whose error is `From<ringkeep_client::Error>`. If its value is
/// written as `Option<…>`, `None` is cached as "not found". A call is not cached if other strings
/// could give its key, as `"a:b"` and `"c"` do for `"{x}:{y}"`; `{x:?}` quotes a string.
#[proc_macro_attribute]
pub fn cached(arguments: TokenStream, function: TokenStream) -> TokenStream {
    run(expand::cached, arguments, function)
}

/// Runs an async function or method under a lock, as `Acquire::run` does. If the lock is lost, the
/// function is stopped at its next `await`, and the error is `LockLost`.
///
/// ```text
/// #[locked(client = self.client, name = "stock:{id}", wait = "5s")]
/// async fn sell(&self, id: u64) -> anyhow::Result<u32> { … }
/// ```
///
/// | Argument | |
/// |---|---|
/// | `client` | Any expression that gives a `Client`, or a reference to one. Required |
/// | `name` | A template, as for `cached`. Required |
/// | `ttl`, `wait`, `max_hold` | As on `Acquire`, written as for `cached` |
/// | `fence` | A name under which the body sees the lock's `Fence` |
///
/// The function returns a `Result`, whose error is `From<ringkeep_client::Error>`.
#[proc_macro_attribute]
pub fn locked(arguments: TokenStream, function: TokenStream) -> TokenStream {
    run(expand::locked, arguments, function)
}

/// After an error the function stays, so that its callers add no errors of their own.
fn run(expand: expand::Expand, arguments: TokenStream, mut function: TokenStream) -> TokenStream {
    expand(arguments.into(), function.clone().into()).map_or_else(
        |error| {
            function.extend(TokenStream::from(error.into_compile_error()));
            function
        },
        Into::into,
    )
}
