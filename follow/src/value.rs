//! A column's value, spelled as an application would spell it in a key.

use bytes::Bytes;

#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    Value(Bytes),
    Null,
    /// The log does not have it, or not in a form that can be spelled.
    Unknown,
}

/// What must be done to the database's own text for a value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spelling {
    AsIs,
    Boolean,
    /// PostgreSQL's `char(n)`.
    Padded,
    /// PostgreSQL's `bytea`.
    HexEscaped,
    /// In UTC, with no zone, and no zeros at the end of a fraction.
    Timestamp,
    /// No two programs agree on one, as for a float or JSON.
    None,
}

impl Spelling {
    pub fn apply(self, text: Option<&[u8]>) -> Cell {
        let Some(text) = text else { return Cell::Null };
        let without =
            |text: &[u8], end| text.len() - text.iter().rev().take_while(|&&b| b == end).count();
        Cell::Value(match self {
            Self::AsIs => Bytes::copy_from_slice(text),
            Self::Boolean => if text == b"t" { "true" } else { "false" }.into(),
            Self::Padded => Bytes::copy_from_slice(&text[..without(text, b' ')]),
            Self::HexEscaped => match text.strip_prefix(b"\\x").map(hex::decode) {
                Some(Ok(bytes)) => bytes.into(),
                _ => return Cell::Unknown,
            },
            Self::Timestamp => {
                let text = text.strip_suffix(b"+00").unwrap_or(text);
                let text = if text.contains(&b'.') { &text[..without(text, b'0')] } else { text };
                Bytes::copy_from_slice(text.strip_suffix(b".").unwrap_or(text))
            }
            Self::None => return Cell::Unknown,
        })
    }
}

/// Of 16 bytes.
pub fn uuid(bytes: &[u8]) -> String {
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-")
}
