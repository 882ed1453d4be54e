//! Spots the wildcards and placeholders of other languages in a template.
//!
//! Taken as text, they would give keys that nothing is cached under, and the cache would stay
//! stale with no sign. A key that really has such a character has it in braces, as `{*}`.

/// The characters that can start one. Alone in braces, each stands for itself.
pub const SIGNS: [&str; 6] = ["*", "$", "%", "#", "?", "<"];
/// Suggested when the placeholder names no column.
const SOME_COLUMN: &str = "id";

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn first_word(text: &str) -> &str {
    text.split(|c| !is_word(c)).next().unwrap_or_default()
}

/// The length of the placeholder that `rest` starts with, and the name in it, if any.
fn find<'a>(before: &str, rest: &'a str) -> Option<(usize, Option<&'a str>)> {
    let (sign, after) = rest.split_at_checked(1)?;
    let starts_part = !before.ends_with(is_word);
    let enclosed = |open: &str, close: &str| {
        let name = after.strip_prefix(open)?.split_once(close)?.0;
        let is_name = name.starts_with(is_word)
            && name.chars().all(|c| is_word(c) || matches!(c, '.' | ':' | ' '));
        is_name.then(|| (1 + open.len() + name.len() + close.len(), name.rsplit('.').next()))
    };
    let word = first_word(after);
    match sign {
        "*" => Some((1, None)),
        "?" if before.ends_with(':') && (after.is_empty() || after.starts_with(':')) => {
            Some((1, None))
        }
        "<" => enclosed("", ">"),
        // In `USER#{id}` it is a separator.
        "#" if starts_part => enclosed("{", "}"),
        "$" if starts_part && !word.is_empty() => {
            Some((1 + word.len(), Some(word).filter(|word| word.parse::<u32>().is_err())))
        }
        "$" => enclosed("{", "}"),
        "%" if after.is_empty() && starts_part => Some((1, None)),
        "%" => enclosed("{", "}").or(enclosed("(", ")s")).or(enclosed("(", ")d")).or_else(|| {
            // A URL's escape, such as `%2d` or `%d0`, has two hexadecimal digits.
            let format = after.split(|c: char| !c.is_alphanumeric()).next()?;
            let letter = format.trim_start_matches(|c: char| c.is_ascii_digit());
            let is_format = matches!(letter, "s" | "d" | "i" | "u" | "v")
                && (format == letter
                    || (format.starts_with('0') && format.len() > 2 && letter == "d"));
            is_format.then_some((1 + format.len(), None))
        }),
        _ => None,
    }
}

/// Fails if a placeholder starts at the byte `at` of the template, which is outside its columns.
pub fn refuse(template: &str, at: usize) -> Result<(), String> {
    let (before, rest) = template.split_at(at);
    let Some((length, name)) = find(before, rest) else { return Ok(()) };
    let ((found, after), sign) = (rest.split_at(length), &rest[..1]);
    let right = format!("{before}{{{}}}{after}", name.unwrap_or(SOME_COLUMN));
    let prefix = match found == sign && after.is_empty() && !before.is_empty() {
        true => format!(", or prefixes = [{before:?}] for all keys that start so"),
        false => String::new(),
    };
    Err(format!(
        "{template:?} would never match, since {found} is taken as text; write {right:?} with the \
         column's name{prefix}. For a real {sign}, write {{{sign}}}"
    ))
}

#[cfg(test)]
mod tests {
    use crate::template::Template;
    use crate::value::Cell;

    #[test]
    fn another_language_s_placeholder_is_refused_with_the_right_spelling() {
        for (text, right) in [
            ("product:*", r#""product:{id}" with the column's name, or prefixes = ["product:"]"#),
            ("product:%", r#"prefixes = ["product:"]"#),
            ("é:*:page", r#""é:{id}:page" with the column's name. For a real *, write {*}"#),
            ("product:${sku}", r#""product:{sku}""#),
            ("product${row.sku}", r#""product{sku}""#),
            ("product:$sku:a", r#""product:{sku}:a""#),
            ("product:$1", r#""product:{id}""#),
            ("product:#{sku}", r#""product:{sku}""#),
            ("product:%{sku}", r#""product:{sku}""#),
            ("product:%(sku)s", r#""product:{sku}""#),
            ("product:<sku>", r#""product:{sku}""#),
            ("product:%s", r#""product:{id}""#),
            ("product_%d_page", r#""product_{id}_page""#),
            ("product:%05d", r#""product:{id}""#),
            ("product:?", r#""product:{id}""#),
        ] {
            let error = Template::parse(text, &mut Vec::new()).unwrap_err();
            assert!(error.contains(right), "{error}");
        }
    }

    #[test]
    fn the_same_characters_can_be_text() {
        for (text, key) in [
            ("a:{*}:{$}{id}:{%}s:{#}{id}:{?}:{<}b>", "a:*:$7:%s:#7:?:<b>"),
            ("USER#{id}", "USER#7"),
            ("/a%2d%d0%b0%0d%20s/?id={id}", "/a%2d%d0%b0%0d%20s/?id=7"),
            ("Outer$Inner:{a$b}:50%", "Outer$Inner:7:50%"),
            ("{{cart}}:a<5:$", "{cart}:a<5:$"),
        ] {
            let template = Template::parse(text, &mut Vec::new()).unwrap();
            assert_eq!(template.render(&[Cell::Value("7".into())]), Ok(Some(key.into())), "{text}");
        }
    }
}
