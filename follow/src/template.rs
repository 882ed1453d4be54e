//! Text with columns in braces, such as `product:{id}`.

use std::fmt;

use crate::placeholder;
use crate::value::Cell;

#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    text: String,
    /// Before the first column.
    pub head: String,
    /// Each column, by its place among its rule's, with the text after it.
    fields: Vec<(usize, Format, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Plain,
    Lower,
    Hex,
    Uuid,
}

/// The row image lacks this column.
#[derive(Debug, PartialEq)]
pub struct Missing(pub usize);

impl Template {
    /// Adds the columns that it names to `columns`.
    pub fn parse(text: &str, columns: &mut Vec<String>) -> Result<Self, String> {
        let mut template = Self { text: text.into(), head: String::new(), fields: Vec::new() };
        let mut rest = text;
        while let Some(next) = rest.chars().next() {
            let is_doubled = rest.starts_with("{{") || rest.starts_with("}}");
            if is_doubled || !matches!(next, '{' | '}') {
                placeholder::refuse(text, text.len() - rest.len())?;
                template.last_text().push(next);
                rest = &rest[if is_doubled { 2 } else { next.len_utf8() }..];
                continue;
            }
            let field = rest.strip_prefix('{').and_then(|rest| rest.split_once('}'));
            let Some((field, after)) = field.filter(|(field, _)| !field.contains('{')) else {
                return Err(format!(
                    "{text:?} has a lone brace; write {{column}}, or double the brace"
                ));
            };
            rest = after;
            if placeholder::SIGNS.contains(&field) {
                template.last_text().push_str(field);
                continue;
            }
            let (name, format) = field.split_once(':').unwrap_or((field, ""));
            let format = match format.trim() {
                "" => Format::Plain,
                "lower" => Format::Lower,
                "hex" => Format::Hex,
                "uuid" => Format::Uuid,
                other => {
                    return Err(format!("there is no format {other:?}; use lower, hex or uuid"));
                }
            };
            let name = name.trim();
            if name.is_empty() {
                return Err(format!("{text:?} has braces with no column's name in them"));
            }
            let column = columns.iter().position(|known| known == name).unwrap_or_else(|| {
                columns.push(name.into());
                columns.len() - 1
            });
            template.fields.push((column, format, String::new()));
        }
        if text.is_empty() { Err("a template must not be empty".into()) } else { Ok(template) }
    }

    fn last_text(&mut self) -> &mut String {
        self.fields.last_mut().map_or(&mut self.head, |(.., after)| after)
    }

    /// The text between its doubled braces, if it has no column. That may have been meant as one.
    pub fn braced_text(&self) -> Option<&str> {
        let (_, rest) = self.head.split_once('{').filter(|_| !self.has_columns())?;
        Some(rest.split_once('}')?.0)
    }

    pub fn has_columns(&self) -> bool {
        !self.fields.is_empty()
    }

    /// `None` if a column is NULL.
    pub fn render(&self, row: &[Cell]) -> Result<Option<Vec<u8>>, Missing> {
        let mut out = Vec::from(self.head.as_bytes());
        for &(column, format, ref after) in &self.fields {
            let value = match &row[column] {
                Cell::Value(value) => value,
                Cell::Null => return Ok(None),
                Cell::Unknown => return Err(Missing(column)),
            };
            match format {
                Format::Lower => out.extend(String::from_utf8_lossy(value).to_lowercase().bytes()),
                Format::Hex => out.extend(hex::encode(value).bytes()),
                Format::Uuid if value.len() == 16 => out.extend(crate::value::uuid(value).bytes()),
                Format::Plain | Format::Uuid => out.extend(value),
            }
            out.extend(after.bytes());
        }
        Ok(Some(out))
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_formats_and_braces() {
        let mut columns = Vec::new();
        let template =
            Template::parse("é{{{a}}}:{ b:lower}:{c:uuid}:{a:hex}", &mut columns).unwrap();
        assert_eq!((&template.head[..], columns.join(",")), ("é{", "a,b,c".into()));
        let mut row =
            [&b"7"[..], "ÀB".as_bytes(), &[0xAB; 16]].map(|v| Cell::Value(v.to_vec().into()));
        let rendered = "é{7}:àb:abababab-abab-abab-abab-abababababab:37";
        assert_eq!(template.render(&row), Ok(Some(rendered.into())));
        row[2] = Cell::Unknown;
        assert_eq!(template.render(&row), Err(Missing(2)));
        row[1] = Cell::Null;
        assert_eq!(template.render(&row), Ok(None));
        for bad in ["", "{", "a}", "{}", "{a{b}", "{a:b}", "{a}}"] {
            assert!(Template::parse(bad, &mut columns).is_err(), "{bad}");
        }
    }
}
