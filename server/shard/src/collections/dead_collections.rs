//! Sweeps the elements of deleted collections, in the order that those were deleted.
//!
//! Each has a mark in the table. The mark's number is drawn like a collection's id, and so only
//! rises; its value is the key of the next element to sweep. Neither the marks nor the elements are
//! therefore read twice. A mark of level 1 has the collection's id for its number, and no value.

use bytes::Bytes;

use super::range_of;
use crate::format::layout::{DEAD_COLLECTIONS, Summary, numbered_key, split_numbered};
use crate::kv::sweep::delete_range;
use crate::{Fault, Table};

// Changing one of these changes what a log means.
/// In a sweep, beyond its keys.
const SWEPT_ELEMENTS: usize = 2_048;
const SWEPT_ELEMENTS_AT_LEVEL_1: usize = 512;

fn mark_key(number: u64) -> Bytes {
    numbered_key(DEAD_COLLECTIONS, number, &[])
}

pub fn discard(summary: &mut Summary, table: &mut impl Table, id: u64) {
    match summary.is_level_1() {
        true => table.put_new(mark_key(id), Bytes::new()),
        false => table.put_new(mark_key(summary.take_collection_id()), range_of(id).0),
    }
    summary.has_dead_collections = true;
}

pub fn sweep(summary: &mut Summary, table: &mut impl Table, max_keys: usize) -> Result<(), Fault> {
    if !summary.has_dead_collections {
        return Ok(());
    }
    let is_level_1 = summary.is_level_1();
    let mut left = max_keys + if is_level_1 { SWEPT_ELEMENTS_AT_LEVEL_1 } else { SWEPT_ELEMENTS };
    let marks = table.range(&mark_key(summary.next_dead_collection), &[DEAD_COLLECTIONS + 1])?;
    for (key, next_element) in marks.take(left).collect::<Result<Vec<_>, Fault>>()? {
        let number = split_numbered(key)?.0;
        let from = if next_element.is_empty() { range_of(number).0 } else { next_element };
        let to = range_of(split_numbered(from.clone())?.0).1;
        if let Some(rest) = delete_range(table, &from, &to, &mut left)? {
            if !is_level_1 {
                table.put(mark_key(number), rest);
            }
            return Ok(());
        }
        table.delete(mark_key(number));
        if !is_level_1 {
            summary.next_dead_collection = number.saturating_add(1);
        }
    }
    summary.has_dead_collections = left == 0;
    Ok(())
}
