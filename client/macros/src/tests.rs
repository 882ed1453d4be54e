//! The compile errors. What the attributes do is tested with the client, against a cluster.

use crate::expand::{Expand, cached, locked};

const FUNCTION: &str = "async fn f(&self, id: u64, (a, b): (u8, u8)) -> Result<u8> { Ok(1) }";

fn refusal(expand: Expand, arguments: &str, function: &str) -> String {
    let result = expand(arguments.parse().unwrap(), function.parse().unwrap());
    result.err().map(|error| error.to_string()).unwrap_or_default()
}

#[test]
fn each_mistake_in_the_arguments_is_named() {
    for (arguments, expected) in [
        (r#"key = "k""#, "`cache` is missing"),
        ("cache = c", "`key` is missing"),
        (
            r#"cache = c, key = "k", tll = "1s""#,
            "no argument `tll`; use one of cache, key, tags, ttl",
        ),
        (r#"cache = c, key = "k", key = "l""#, "`key` is given twice"),
        ("cache = c, key = id", "in quotes"),
        (
            r#"cache = c, key = "p:{ids}""#,
            "`{ids}` names no argument of this function, which has self, id, a, b",
        ),
        (r#"cache = c, key = "p:{}""#, "`{}` names no argument"),
        (r#"cache = c, key = "p:{id""#, "unmatched brace"),
        (r#"cache = c, key = "p:id}""#, "unmatched brace"),
        (r#"cache = c, key = "{a}{b}""#, "put a separator"),
        (r#"cache = c, key = "{id.len()}""#, "`len()` in `{id.len()}` is not a field's name"),
        (r#"cache = c, key = "k", ttl = 5"#, "`ttl` is not a duration"),
        (r#"cache = c, key = "k", ttl = "soon""#, "`ttl` is not a duration"),
        (r#"cache = c, key = "k", tags = "t""#, "as a list"),
        (r#"cache = c, key = "k", tags = ["{t}"]"#, "`{t}` names no argument"),
    ] {
        let message = refusal(cached, arguments, FUNCTION);
        assert!(message.contains(expected), "{arguments}: {message:?}");
    }
    assert_eq!(
        refusal(cached, r#"cache = c, key = "{{{id}}}:{self.x.0:?}", ttl = TTL"#, FUNCTION),
        ""
    );
    assert!(
        refusal(locked, r#"client = c, name = "n", fence = a.b"#, FUNCTION).contains("plain name")
    );
}

#[test]
fn a_function_must_be_async_and_return_a_result() {
    for (function, expected) in [
        ("fn f() -> Result<u8> { Ok(1) }", "goes on an `async fn`"),
        ("struct S;", "goes on an `async fn`"),
        ("async fn f() -> u8 { 1 }", "returns a `Result`"),
        ("async fn f() {}", "returns a `Result`"),
    ] {
        let message = refusal(locked, r#"client = c, name = "n""#, function);
        assert!(message.contains(expected), "{function}: {message:?}");
    }
}
