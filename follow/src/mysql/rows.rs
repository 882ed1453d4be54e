//! Turns a binlog's rows into images. Columns are found by the names that the log itself gives.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use bytes::Bytes;
use mysql_async::binlog::events::{OptionalMetadataField, RowsEventData, TableMapEvent};
use mysql_async::binlog::row::BinlogRow;
use mysql_async::binlog::value::BinlogValue;
use mysql_async::consts::{ColumnFlags, ColumnType};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row, Value};
use ringkeep_proto::limits::MAX_KEY_BYTES;

use super::catalog::{Cascade, Column, Table};
use crate::database::Event;
use crate::rules::Rule;
use crate::value::{Cell, Spelling, uuid};

/// Text to convert in one query, which must fit the server's `max_allowed_packet`.
const MAX_CONVERSIONS: usize = 500;
const MAX_CONVERTED_BYTES: usize = 256 << 10;
/// A character takes at most 4 bytes, so longer text fits no key in any character set.
const MAX_TEXT_BYTES: usize = 4 * MAX_KEY_BYTES;

type Pair = (Option<BinlogRow>, Option<BinlogRow>);

pub async fn decode(
    conn: &mut Conn,
    rules: &[Rule],
    tables: &[(Table, Vec<Cascade>)],
    map: &TableMapEvent<'_>,
    changed: &RowsEventData<'_>,
) -> Result<Vec<Event>> {
    // The server may fold the case of names. A table that differs only so costs a few misses.
    let is_this = |schema: &str, table: &str| {
        schema.as_bytes().eq_ignore_ascii_case(map.database_name_raw())
            && table.as_bytes().eq_ignore_ascii_case(map.table_name_raw())
    };
    let (mut events, mut pairs) = (Vec::new(), None);
    for (index, (rule, (table, cascades))) in rules.iter().zip(tables).enumerate() {
        let cascades: Vec<_> =
            cascades.iter().filter(|parent| is_this(&parent.schema, &parent.table)).collect();
        let is_own = is_this(&rule.schema, &rule.table);
        if !is_own && cascades.is_empty() {
            continue;
        }
        let gap = |cause: &str| Event::Gap { rule: index, cause: cause.into() };
        let Ok(pairs) =
            pairs.get_or_insert_with(|| changed.rows(map).collect::<Result<Vec<Pair>, _>>())
        else {
            events.push(gap("its rows in the binlog cannot be decoded"));
            continue;
        };
        if cascades.iter().any(|cascade| pairs.iter().any(|pair| sets_off(cascade, pair))) {
            events
                .push(gap("a foreign key may have changed its rows, which the binlog leaves out"));
        }
        if is_own {
            let columns: Vec<_> = rule.columns.iter().map(|name| table.column(name)).collect();
            let first = events.len();
            events.extend(pairs.iter().map(|(old, new)| {
                let cell = |row, column: &Option<&Column>| cell(map, row, (*column)?);
                let image = |row| {
                    columns
                        .iter()
                        .map(|column| cell(row, column).unwrap_or(Cell::Unknown))
                        .collect()
                };
                // A minimal image of an update has only the columns that changed.
                let after = |row| {
                    let either = |column| cell(row, column).or_else(|| cell(old.as_ref()?, column));
                    columns.iter().map(|column| either(column).unwrap_or(Cell::Unknown)).collect()
                };
                Event::Row {
                    rule: index,
                    old: old.as_ref().map(image),
                    new: new.as_ref().map(after),
                }
            }));
            for (at, column) in columns.iter().enumerate() {
                if let Some(charset) = column.and_then(|column| column.charset.as_deref()) {
                    convert(conn, charset, &mut events[first..], at).await?;
                }
            }
        }
    }
    Ok(events)
}

fn find<'a>(
    row: &'a BinlogRow,
    name: &str,
) -> Option<(&'a mysql_async::Column, &'a BinlogValue<'a>)> {
    let at = row
        .columns_ref()
        .iter()
        .position(|column| column.name_ref().eq_ignore_ascii_case(name.as_bytes()))?;
    Some((&row.columns_ref()[at], row.as_ref(at)?))
}

fn sets_off(cascade: &Cascade, pair: &Pair) -> bool {
    match pair {
        (None, _) => false,
        (Some(_), None) => cascade.on_delete,
        (Some(old), Some(new)) => {
            let has_names =
                new.columns_ref().iter().all(|column| !column.name_ref().starts_with(b"@"));
            let value = |row| find(row, &cascade.column).map(|(_, value)| value);
            cascade.on_update
                && (!has_names || value(new).is_some_and(|new| Some(new) != value(old)))
        }
    }
}

/// `None` if the row does not have the column. Text is still in the column's character set.
fn cell(map: &TableMapEvent, row: &BinlogRow, column: &Column) -> Option<Cell> {
    let (logged, value) = find(row, &column.name)?;
    let BinlogValue::Value(value) = value else { return Some(Cell::Unknown) };
    let is_signed = !logged.flags().contains(ColumnFlags::UNSIGNED_FLAG);
    let text: Option<Vec<u8>> = match (logged.column_type(), value) {
        (_, Value::NULL) => return Some(Cell::Null),
        (ColumnType::MYSQL_TYPE_ENUM, &Value::Int(number)) => label(map, &column.name, number),
        // The decoder does not extend its sign.
        (ColumnType::MYSQL_TYPE_INT24, Value::Int(number)) if is_signed => {
            Some((number << 40 >> 40).to_string().into())
        }
        (ColumnType::MYSQL_TYPE_TIMESTAMP, Value::Int(seconds)) => timestamp(&seconds.to_string()),
        (ColumnType::MYSQL_TYPE_TIMESTAMP2, Value::Bytes(seconds)) => {
            str::from_utf8(seconds).ok().and_then(timestamp)
        }
        (ColumnType::MYSQL_TYPE_YEAR, Value::Bytes(year)) if year == b"1900" => Some("0".into()),
        (_, Value::Int(number)) => Some(number.to_string().into()),
        (_, Value::UInt(number)) => Some(number.to_string().into()),
        (ColumnType::MYSQL_TYPE_NEWDATE, Value::Date(y, m, d, ..)) => {
            Some(format!("{y:04}-{m:02}-{d:02}").into())
        }
        (_, Value::Date(y, m, d, hour, minute, second, micros)) => Some(
            format!("{y:04}-{m:02}-{d:02} {hour:02}:{minute:02}:{second:02}.{micros:06}").into(),
        ),
        (_, Value::Bytes(bytes)) => {
            // The log drops the zeros at the end of a value of fixed length.
            let mut bytes = bytes.clone();
            bytes.resize(bytes.len().max(column.fixed_bytes()), 0);
            Some(if column.type_name == "uuid" { uuid(&bytes).into() } else { bytes })
        }
        _ => None,
    };
    Some(text.map_or(Cell::Unknown, |text| column.spelling().apply(Some(&text))))
}

/// From seconds since 1970, with or without a fraction.
fn timestamp(seconds: &str) -> Option<Vec<u8>> {
    let (whole, fraction) = seconds.split_once('.').unwrap_or((seconds, "0"));
    let time = match whole.parse::<i64>().ok()? as u32 {
        0 => "0000-00-00 00:00:00".into(),
        whole => humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(whole.into()))
            .to_string(),
    };
    Some(format!("{}.{fraction}", time.replace('T', " ").trim_end_matches('Z')).into())
}

fn label(map: &TableMapEvent, column: &str, number: i64) -> Option<Vec<u8>> {
    let Some(index) = usize::try_from(number).ok()?.checked_sub(1) else { return Some(Vec::new()) };
    let (mut place, mut enums) = (None, None);
    for field in map.iter_optional_meta() {
        match field.ok()? {
            OptionalMetadataField::ColumnName(names) => {
                place = names.iter_names().position(|name| {
                    name.is_ok_and(|name| name.name().eq_ignore_ascii_case(column))
                });
            }
            OptionalMetadataField::EnumStrValue(all) => enums = Some(all),
            _ => {}
        }
    }
    let is_enum = |&at: &usize| map.get_column_type(at) == Ok(Some(ColumnType::MYSQL_TYPE_ENUM));
    let enums = enums?;
    let labels = enums.iter_values().nth((0..place?).filter(is_enum).count())?.ok()?;
    Some(labels.values().get(index)?.value_raw().into())
}

/// Has the server turn a column's text into UTF-8, so that it is exactly what an application reads.
async fn convert(
    conn: &mut Conn,
    charset: &str,
    events: &mut [Event],
    column: usize,
) -> Result<()> {
    let extends_ascii = !matches!(charset, "ucs2" | "utf16" | "utf16le" | "utf32" | "swe7");
    let mut cells = BTreeMap::<Bytes, Vec<&mut Cell>>::new();
    for event in events.iter_mut().filter(|_| !charset.starts_with("utf8")) {
        let Event::Row { old, new, .. } = event else { continue };
        for cell in old.iter_mut().chain(new).map(|image| &mut image[column]) {
            if let Cell::Value(text) = cell
                && text.len() <= MAX_TEXT_BYTES
                && !(extends_ascii && text.is_ascii())
            {
                cells.entry(text.clone()).or_default().push(cell);
            }
        }
    }
    let longest = cells.keys().map(Bytes::len).max().unwrap_or(0);
    let per_query = MAX_CONVERSIONS.min(MAX_CONVERTED_BYTES / longest.max(1));
    for chunk in Vec::from_iter(cells).chunks_mut(per_query) {
        let expression = |(text, _): &(Bytes, _)| {
            format!("CONVERT(CONVERT(X'{}' USING {charset}) USING utf8mb4) AS t", hex::encode(text))
        };
        let query = format!("SELECT {}", Vec::from_iter(chunk.iter().map(expression)).join(", "));
        let row: Row = conn.query_first(query).await?.context("a conversion has no result")?;
        for ((_, cells), value) in chunk.iter_mut().zip(row.unwrap()) {
            let converted = match value {
                Value::Bytes(text) => Spelling::AsIs.apply(Some(&text)),
                _ => Cell::Unknown,
            };
            cells.iter_mut().for_each(|cell| **cell = converted.clone());
        }
    }
    Ok(())
}
