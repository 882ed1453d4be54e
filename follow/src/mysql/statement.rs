//! What a statement in the binlog may have changed. It errs toward "anything".

#[derive(Debug, PartialEq)]
pub enum Effect {
    /// Its transaction goes on.
    Within,
    /// It changes no row, and ends its transaction if it has one.
    Nothing,
    /// It changes only the tables or databases that it names.
    Schema,
    /// The rows of this XA transaction come before it, and take effect at its commit.
    XaEnd(String),
    XaCommit(String),
    /// Through triggers, views and functions, it can reach any table.
    Anything,
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '$'
}

/// The server runs what is in `/*! */`, so that is kept.
fn without_leading_comments(mut text: &str) -> &str {
    loop {
        text = text.trim_start();
        text = if let Some(rest) = text.strip_prefix("/*!").or(text.strip_prefix("/*M!")) {
            rest.trim_start_matches(|c: char| c.is_ascii_digit())
        } else if text.starts_with("/*") {
            text.split_once("*/").map_or("", |(_, rest)| rest)
        } else if text.starts_with('#') || text.starts_with("--") {
            text.split_once('\n').map_or("", |(_, rest)| rest)
        } else {
            return text;
        };
    }
}

/// In capitals, without the comments between them.
fn first_words(mut text: &str, count: usize) -> Vec<String> {
    let mut words = Vec::new();
    while words.len() < count {
        text = without_leading_comments(text);
        let Some(first) = text.chars().next() else { break };
        let word = text.split(|c| !is_word(c)).next().unwrap_or_default();
        words.extend((!word.is_empty()).then(|| word.to_ascii_uppercase()));
        text = &text[word.len().max(first.len_utf8())..];
    }
    words
}

/// Whether a `CREATE TABLE` may fill its table from a query, whose functions can write anywhere.
/// A row binlog has such a statement without its query.
fn has_query(text: &str) -> bool {
    // A word between two quotes is a name or a value.
    let text = text.to_ascii_lowercase().replace("'select'", "").replace("`select`", "");
    let has = |wanted| text.split(|c| !is_word(c)).any(|word| word == wanted);
    has("select") || (has("values") && !has("partition"))
}

pub fn effect(text: &str) -> Effect {
    let text = without_leading_comments(text);
    // MariaDB's way to give any statement a setting of its own.
    let upper = text.get(..13).map(str::to_ascii_uppercase);
    let inner = upper
        .filter(|start| start == "SET STATEMENT")
        .and_then(|_| text.to_ascii_uppercase().find(" FOR "));
    let text = inner.map_or(text, |at| without_leading_comments(&text[at + 5..]));
    let words = first_words(text, 5);
    let xid = || text.splitn(3, ' ').nth(2).unwrap_or_default().into();
    match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["XA", "END", ..] => Effect::XaEnd(xid()),
        ["XA", "COMMIT", ..] => Effect::XaCommit(xid()),
        [] | ["BEGIN" | "SAVEPOINT" | "RELEASE", ..] | ["ROLLBACK", "TO", ..] | ["XA", "START", ..] => {
            Effect::Within
        }
        ["COMMIT" | "ROLLBACK" | "XA" | "GRANT" | "REVOKE" | "FLUSH" | "OPTIMIZE", ..]
        // MariaDB's `ANALYZE UPDATE` and its like run their statement.
        | ["ANALYZE", "TABLE" | "TABLES", ..]
        | ["SET", "PASSWORD" | "DEFAULT", ..]
        | ["CREATE" | "ALTER" | "DROP" | "RENAME", "USER" | "ROLE", ..] => Effect::Nothing,
        ["CREATE", ref rest @ ..] if rest.contains(&"TABLE") && has_query(text) => Effect::Anything,
        ["CREATE" | "ALTER" | "DROP" | "RENAME" | "TRUNCATE" | "REPAIR", ..] => Effect::Schema,
        _ => Effect::Anything,
    }
}

/// Whether a statement on the schema may concern this table.
pub fn concerns(text: &str, schema: &str, table: &str) -> bool {
    let text = text.to_lowercase();
    let has = |name: &str| {
        let name = name.to_lowercase();
        // The statement may be in another character set, and a quote in a name is doubled.
        !name.is_ascii()
            || name.contains(['`', '"'])
            || text.match_indices(&name).any(|(at, _)| {
                !text[..at].ends_with(is_word) && !text[at + name.len()..].starts_with(is_word)
            })
    };
    has(table) || (has(schema) && (has("database") || has("schema")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statements_are_judged_by_their_first_words() {
        for (text, wanted) in [
            ("BEGIN", Effect::Within),
            ("# Dummy event", Effect::Within),
            ("ROLLBACK TO `a`", Effect::Within),
            ("ROLLBACK", Effect::Nothing),
            ("/* tool */ -- why\n truncate a", Effect::Schema),
            ("/*!40000 ALTER TABLE `a` DISABLE KEYS */", Effect::Schema),
            ("/* ALTER */ UPDATE v SET a = 1", Effect::Anything),
            ("SET STATEMENT a = 1 FOR DELETE FROM b", Effect::Anything),
            ("set statement a = 1 for ALTER TABLE b", Effect::Schema),
            ("ANALYZE TABLE a", Effect::Nothing),
            ("analyze update a set b = 1", Effect::Anything),
            ("ANALYZE /* table */ FORMAT=JSON DELETE FROM a", Effect::Anything),
            ("DROP /* user */ TABLE a", Effect::Schema),
            ("CREATE OR REPLACE TEMPORARY TABLE a AS SELECT f()", Effect::Anything),
            ("CREATE TABLE a (b ENUM('text', 'select'))", Effect::Schema),
            ("CREATE VIEW a AS SELECT f()", Effect::Schema),
            ("XA COMMIT X'61',X'',1", Effect::XaCommit("X'61',X'',1".into())),
        ] {
            assert_eq!(effect(text), wanted, "{text}");
        }
    }

    #[test]
    fn a_table_is_concerned_by_its_name_or_its_database() {
        for text in ["RENAME TABLE b TO `Item`", "DROP TABLE a,shop.item", "DROP DATABASE shop"] {
            assert!(concerns(text, "shop", "item"), "{text}");
        }
        for text in ["TRUNCATE shop.items", "DROP TABLE line_item", "DROP DATABASE shops"] {
            assert!(!concerns(text, "shop", "item"), "{text}");
        }
    }
}
