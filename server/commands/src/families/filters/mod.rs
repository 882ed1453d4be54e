//! The `BF.` commands, on Bloom filters that are keys.

mod filter;

use bytes::Bytes;

use self::filter::{Filter, Shape};
use crate::call::{Answer, Call, Stop, at_least, error, syntax_error, unknown_option, word};
use crate::draft::Draft;
use crate::float;
use crate::reply::{OK, Reply};

/// What `BF.INFO` tells.
pub struct Facts {
    pub capacity: u64,
    pub bytes: u64,
    pub layers: usize,
    pub items: u64,
    pub error_rate: f64,
    pub expansion: Option<u64>,
}

/// As valkey-bloom has it.
fn default_shape() -> Shape {
    Shape { error_rate: 0.01, capacity: 100, expansion: 2, ..Shape::default() }
}

pub fn parse_error_rate(text: &[u8]) -> Answer<f64> {
    let rate = float::double(text).filter(|&rate| rate > 0.0 && rate < 1.0);
    rate.ok_or_else(|| error("bad error rate; it must be between 0 and 1"))
}

/// Also returns whether the filter must be there already, and the items.
fn parse_options(mut args: &[Bytes], mut shape: Shape) -> Answer<(Shape, bool, &[Bytes])> {
    let (mut must_exist, mut is_fixed) = (false, false);
    while let [option, rest @ ..] = args {
        let (name, value) = (word(option), || rest.first().ok_or_else(syntax_error));
        match &name[..] {
            b"CAPACITY" => shape.capacity = at_least(1, value()?, "bad capacity")?,
            b"ERROR" => shape.error_rate = parse_error_rate(value()?)?,
            b"EXPANSION" => shape.expansion = at_least(1, value()?, "bad expansion")?,
            b"NONSCALING" => is_fixed = true,
            b"NOCREATE" => must_exist = true,
            b"ITEMS" => break,
            _ => return Err(unknown_option(option)),
        }
        args = &rest[usize::from(!name.starts_with(b"NO"))..];
    }
    shape.expansion *= u64::from(!is_fixed);
    Ok((shape, must_exist, args.get(1..).unwrap_or_default()))
}

/// A filter that is full gives an error in the place of each new item. With no `shape`, it makes none.
fn add_all(
    draft: &mut Draft,
    call: &Call,
    shape: Option<Shape>,
    items: &[Bytes],
) -> Answer<Vec<Reply>> {
    let stored = Filter::load(draft, call.key(1))?;
    let items_before = stored.as_ref().map(|filter| filter.shape.items);
    let new = || Filter::new(call.key(1), shape.ok_or_else(|| error("not found"))?);
    let mut filter = stored.map_or_else(new, Ok)?;
    filter.prefetch(draft, items)?;
    let add = |item: &Bytes| match filter.add(draft, item) {
        Err(Stop::Refused(text)) => Ok(Reply::Error(text)),
        added => added.map(Reply::from),
    };
    let replies = items.iter().map(add).collect::<Answer<_>>()?;
    if items_before != Some(filter.shape.items) {
        filter.save(draft);
    }
    Ok(replies)
}

pub fn reserve(draft: &mut Draft, call: &Call) -> Answer {
    let (error_rate, capacity) =
        (parse_error_rate(&call.args[2])?, at_least(1, &call.args[3], "bad capacity")?);
    let given = Shape { error_rate, capacity, ..default_shape() };
    let (shape, false, []) = parse_options(&call.args[4..], given)? else {
        return Err(syntax_error());
    };
    if Filter::load(draft, call.key(1))?.is_some() {
        return Err(error("item exists"));
    }
    Filter::new(call.key(1), shape)?.save(draft);
    Ok(OK)
}

pub fn insert(draft: &mut Draft, call: &Call) -> Answer {
    let (shape, must_exist, items) = parse_options(&call.args[2..], default_shape())?;
    add_all(draft, call, (!must_exist).then_some(shape), items).map(Reply::Array)
}

pub fn add(draft: &mut Draft, call: &Call) -> Answer {
    match add_all(draft, call, Some(default_shape()), &call.args[2..])?.remove(0) {
        Reply::Error(text) => Err(Stop::Refused(text)),
        reply => Ok(reply),
    }
}

pub fn madd(draft: &mut Draft, call: &Call) -> Answer {
    add_all(draft, call, Some(default_shape()), &call.args[2..]).map(Reply::Array)
}

fn test_all(draft: &mut Draft, call: &Call) -> Answer<Vec<bool>> {
    let items = &call.args[2..];
    let Some(filter) = Filter::load(draft, call.key(1))? else {
        return Ok(vec![false; items.len()]);
    };
    filter.prefetch(draft, items)?;
    items.iter().map(|item| filter.may_have(draft, item)).collect()
}

pub fn exists(draft: &mut Draft, call: &Call) -> Answer {
    Ok(test_all(draft, call)?.pop().into())
}

pub fn mexists(draft: &mut Draft, call: &Call) -> Answer {
    test_all(draft, call).map(Reply::bulks)
}

pub fn card(draft: &mut Draft, call: &Call) -> Answer {
    Ok(Filter::load(draft, call.key(1))?.map_or(0, |filter| filter.shape.items).into())
}

/// It leaves a key of another type alone.
pub fn delete(draft: &mut Draft, call: &Call) -> Answer {
    let kind = draft.head(&call.key(1))?.and_then(|head| head.kind());
    let is_filter = kind == Some(ringkeep_proto::v1::CollectionKind::Filter);
    if is_filter {
        draft.delete(call.key(1));
    }
    Ok(is_filter.into())
}

pub fn info(draft: &mut Draft, call: &Call) -> Answer {
    let shape = Filter::load(draft, call.key(1))?.ok_or_else(|| error("not found"))?.shape;
    let facts = Facts {
        capacity: shape.total_capacity(),
        bytes: shape.bytes(),
        layers: shape.layers.len(),
        items: shape.items,
        error_rate: shape.error_rate,
        expansion: Some(shape.expansion).filter(|&times| times > 0),
    };
    facts.reply_to(call)
}

impl Facts {
    pub fn reply_to(self, call: &Call) -> Answer {
        let fields: [(&[u8], _, Reply); _] = [
            (b"CAPACITY", "Capacity", self.capacity.into()),
            (b"SIZE", "Size", self.bytes.into()),
            (b"FILTERS", "Number of filters", self.layers.into()),
            (b"ITEMS", "Number of items inserted", self.items.into()),
            (b"ERROR", "Error rate", self.error_rate.to_string().into()),
            (b"EXPANSION", "Expansion rate", self.expansion.into()),
        ];
        let mut fields = fields.into_iter();
        match &call.args[2..] {
            [] => {
                Ok(Reply::Map(fields.flat_map(|(_, name, v)| [Reply::status(name), v]).collect()))
            }
            [one] => {
                let found = fields.find(|(option, ..)| **option == word(one));
                found.map(|(.., value)| value).ok_or_else(|| unknown_option(one))
            }
            _ => Err(call.wrong_arity()),
        }
    }
}
