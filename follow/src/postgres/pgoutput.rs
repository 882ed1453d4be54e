//! Decodes the messages of PostgreSQL's `pgoutput`, version 1. Columns are found by the names that
//! the log itself gives.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytes::{Buf, Bytes};

use crate::database::{Event, Image};
use crate::rules::Rules;
use crate::value::{Cell, Spelling};

pub struct Decoder {
    rules: Arc<Rules>,
    /// For each rule, its table's id and the spelling of each of its columns.
    tables: Vec<(u32, Vec<Spelling>)>,
    relations: HashMap<u32, Vec<Binding>>,
}

#[derive(Debug, PartialEq)]
pub enum Message {
    Begin {
        xid: u32,
    },
    Changes(Vec<Event>),
    /// `end` is the offset after it in the log.
    Commit {
        end: u64,
    },
}

/// A rule on a relation.
struct Binding {
    rule: usize,
    /// Where each of its columns is, and whether the replica identity has that.
    columns: Vec<Option<(usize, bool)>>,
}

enum Field {
    Null,
    /// A large value that an update left as it was.
    Unchanged,
    Text(Bytes),
}

fn name(message: &mut Bytes) -> Result<Bytes> {
    let length = message.iter().position(|&byte| byte == 0).context("a name has no end")?;
    Ok(message.split_to(length + 1).slice(..length))
}

fn tuple(message: &mut Bytes) -> Result<Vec<Field>> {
    let field = |message: &mut Bytes| {
        Ok(match message.try_get_u8()? {
            b'n' => Field::Null,
            b'u' => Field::Unchanged,
            b't' => match message.try_get_u32()? as usize {
                length if length <= message.len() => Field::Text(message.split_to(length)),
                _ => bail!("a value is cut short"),
            },
            other => bail!("a value is of the unknown kind {other}"),
        })
    };
    (0..message.try_get_u16()?).map(|_| field(message)).collect()
}

impl Decoder {
    pub fn new(rules: Arc<Rules>, tables: Vec<(u32, Vec<Spelling>)>) -> Self {
        Self { rules, tables, relations: HashMap::new() }
    }

    pub fn decode(&mut self, mut message: Bytes) -> Result<Message> {
        let (kind, mut events) = (message.try_get_u8()?, Vec::new());
        match kind {
            b'B' => {
                let (_commit_offset, _time) = (message.try_get_u64()?, message.try_get_u64()?);
                return Ok(Message::Begin { xid: message.try_get_u32()? });
            }
            b'C' => {
                let (_flags, _commit_offset) = (message.try_get_u8()?, message.try_get_u64()?);
                return Ok(Message::Commit { end: message.try_get_u64()? });
            }
            b'R' => self.learn(&mut message)?,
            b'I' | b'U' | b'D' => {
                let bindings = self.bindings(message.try_get_u32()?)?;
                let (mut old, mut new, mut is_whole) = (None, None, false);
                while message.has_remaining() {
                    match message.try_get_u8()? {
                        b'N' => new = Some(tuple(&mut message)?),
                        part => (is_whole, old) = (part == b'O', Some(tuple(&mut message)?)),
                    }
                }
                // An update that keeps the identity sends no old row.
                let old = old.as_ref().or(new.as_ref().filter(|_| kind == b'U'));
                for binding in bindings {
                    let old = old.map(|fields| self.image(binding, fields, is_whole, None));
                    let new =
                        new.as_ref().map(|fields| self.image(binding, fields, true, old.as_ref()));
                    events.push(Event::Row { rule: binding.rule, old, new });
                }
            }
            b'T' => {
                let (count, _options) = (message.try_get_u32()?, message.try_get_u8()?);
                for _ in 0..count {
                    let gap = |&Binding { rule, .. }| Event::Gap {
                        rule,
                        cause: "the table was truncated".into(),
                    };
                    events.extend(self.bindings(message.try_get_u32()?)?.iter().map(gap));
                }
            }
            // Types and origins.
            _ => {}
        }
        Ok(Message::Changes(events))
    }

    fn bindings(&self, relation: u32) -> Result<&[Binding]> {
        Ok(self.relations.get(&relation).context("a change is of an unknown table")?)
    }

    fn learn(&mut self, message: &mut Bytes) -> Result<()> {
        let (id, schema, table) = (message.try_get_u32()?, name(message)?, name(message)?);
        let (_identity, mut columns) = (message.try_get_u8()?, Vec::new());
        for _ in 0..message.try_get_u16()? {
            columns.push((message.try_get_u8()? & 1 == 1, name(message)?));
            let _type_and_modifier = message.try_get_u64()?;
        }
        let find = |wanted: &String| {
            let at = columns.iter().position(|(_, name)| name == wanted)?;
            Some((at, columns[at].0))
        };
        // By id too, since a migration may change a table while it has another name.
        let rules = self.rules.all.iter().enumerate().filter(|&(index, rule)| {
            self.tables[index].0 == id || (schema == rule.schema && table == rule.table)
        });
        let bindings = rules.map(|(index, rule)| Binding {
            rule: index,
            columns: rule.columns.iter().map(find).collect(),
        });
        self.relations.insert(id, bindings.collect());
        Ok(())
    }

    /// Unless the fields are whole, only those of the identity mean anything.
    fn image(
        &self,
        binding: &Binding,
        fields: &[Field],
        is_whole: bool,
        old: Option<&Image>,
    ) -> Image {
        let cell = |(index, place): (usize, &Option<(usize, bool)>)| {
            let field = place
                .filter(|&(_, is_identity)| is_whole || is_identity)
                .and_then(|(at, _)| fields.get(at));
            match field {
                None => Cell::Unknown,
                Some(Field::Null) => Cell::Null,
                Some(Field::Unchanged) => old.map_or(Cell::Unknown, |old| old[index].clone()),
                Some(Field::Text(text)) => self.tables[binding.rule].1[index].apply(Some(text)),
            }
        };
        binding.columns.iter().enumerate().map(cell).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELATION: &[u8] = b"R\0\0\0\x01public\0t\0d\0\x02\0c\0TYPEMODS\x01id\0TYPEMODS";
    const UPDATE: &[u8] = b"U\0\0\0\x01K\0\x02nt\0\0\0\x011N\0\x02t\0\0\0\x01xu";
    const TRUNCATE: &[u8] = b"T\0\0\0\x01\0\0\0\0\x01";
    const BEGIN: &[u8] = b"B_OFFSET___TIME__\0\0\0\x07";
    const COMMIT: &[u8] = b"C\0_OFFSET_\0\0\0\0\0\0\x01\0__TIME__";

    fn decoder() -> Decoder {
        let text =
            "name = 'a'\ndatabase = 'postgres://a@a/a'\n[[rule]]\ntable = 't'\nkeys = ['{id}:{c}']";
        let mut decoder = Decoder::new(
            Rules::parse(text, "".as_ref()).unwrap().into(),
            vec![(1, vec![Spelling::AsIs; 2])],
        );
        assert_eq!(decoder.decode(RELATION.into()).unwrap(), Message::Changes(Vec::new()));
        decoder
    }

    #[test]
    fn a_null_outside_the_identity_is_unknown_and_an_unchanged_value_is_the_old_one() {
        let [one, x] = ["1", "x"].map(|text| Cell::Value(text.into()));
        let (old, new) = (Some(vec![one.clone(), Cell::Unknown]), Some(vec![one, x]));
        let row = Event::Row { rule: 0, old, new };
        assert_eq!(decoder().decode(UPDATE.into()).unwrap(), Message::Changes(vec![row]));
    }

    #[test]
    fn a_transaction_begins_with_its_id_and_ends_with_the_offset_after_it() {
        assert_eq!(decoder().decode(BEGIN.into()).unwrap(), Message::Begin { xid: 7 });
        assert_eq!(decoder().decode(COMMIT.into()).unwrap(), Message::Commit { end: 256 });
    }

    #[test]
    fn damaged_messages_give_errors_and_never_a_panic() {
        let (mut rng, mut decoder, mut errors) = (fastrand::Rng::with_seed(1), decoder(), 0);
        for _ in 0..20_000 {
            let whole = [RELATION, UPDATE, TRUNCATE, BEGIN, COMMIT];
            let mut bytes = whole[rng.usize(..whole.len())].to_vec();
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
            bytes.truncate(rng.usize(..2 * bytes.len()));
            errors += u32::from(decoder.decode(bytes.into()).is_err());
        }
        assert!(errors > 5_000, "{errors}");
    }
}
