//! Small collections, whose elements are all in their header, in the order that they were added. Most
//! are small, so most cost one read and one write, and a short queue leaves no deletions behind.

use bytes::Bytes;
use ringkeep_proto::collection::{pack, unpack};
use ringkeep_proto::v1::{CollectionKind, PutElementsRequest};

use crate::format::layout::Header;

/// Of elements, and of their bytes. Changing one changes what a log means.
fn bounds(kind: CollectionKind) -> (usize, u64) {
    match kind {
        // As many as keep their order in Valkey.
        CollectionKind::Hash | CollectionKind::Set => (512, 16 << 10),
        _ => (128, 4 << 10),
    }
}

/// Makes the changes in the header. Returns false, and leaves that alone, if the result is not small
/// or the request is not for a small collection.
pub fn put(header: &mut Header, request: &PutElementsRequest) -> bool {
    let (max_elements, max_bytes) = bounds(request.kind());
    if request.elements.len() > max_elements || request.elements.iter().any(|e| e.deadline_us != 0)
    {
        return false;
    }
    let mut all: Vec<_> = unpack(&header.packed).map(|(name, old)| (name, old, None)).collect();
    for element in &request.elements {
        let at = all.iter().position(|(name, ..)| *name == element.name);
        let old = at.map(|at| value_of(&all[at]));
        let new = match (&element.value, element.splice) {
            (Some(middle), Some(splice)) => match old.and_then(|old| splice.apply(old, middle)) {
                None => return false,
                new => new,
            },
            (new, _) => new.clone(),
        };
        match (at, new) {
            (Some(at), None) => drop(all.remove(at)),
            (Some(at), new) => all[at].2 = new,
            (None, None) => {}
            (None, new) => all.push((&element.name, &[], new)),
        }
    }
    let bytes = all.iter().map(|one| (one.0.len() + value_of(one).len()) as u64).sum();
    if all.len() > max_elements || bytes > max_bytes {
        return false;
    }
    let mut packed = Vec::with_capacity(bytes as usize + 4 * all.len());
    all.iter().for_each(|one| pack(&mut packed, one.0, value_of(one)));
    (header.collection.length, header.bytes) = (all.len() as u64, bytes);
    header.packed = packed.into();
    true
}

/// Of an element's name, its old value, and its new one if it has that.
fn value_of<'a>((_, old, new): &'a (&[u8], &[u8], Option<Bytes>)) -> &'a [u8] {
    new.as_deref().unwrap_or(old)
}

pub fn elements(packed: &Bytes) -> impl Iterator<Item = (Bytes, Bytes)> {
    unpack(packed).map(|(name, value)| (packed.slice_ref(name), packed.slice_ref(value)))
}
