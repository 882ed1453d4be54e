//! `GEOSEARCH`, and the older commands that do the same.

use bytes::Bytes;

use super::place::{Place, Shape};
use super::{parse_unit, show_distance, show_place};
use crate::call::{Answer, Call, at_least, error, every, unknown_option, word};
use crate::draft::{Draft, Key};
use crate::families::sorted::set::{SortedSet, order_of};
use crate::float;
use crate::reply::Reply;

/// Where a command has its centre and shape.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Radius { may_store: bool },
    RadiusByMember { may_store: bool },
    Search,
    SearchAndStore,
}

#[derive(Clone, Copy)]
enum Centre<'a> {
    Place(Place),
    Member(&'a Bytes),
}

#[derive(Default)]
struct Query<'a> {
    centre: Option<Centre<'a>>,
    /// With the metres in its unit.
    shape: Option<(Shape, f64)>,
    with_distance: bool,
    with_hash: bool,
    with_place: bool,
    is_descending: Option<bool>,
    count: Option<usize>,
    takes_any: bool,
    target: Option<&'a Bytes>,
    stores_distance: bool,
}

/// Of a radius, or a width and a height, and then a unit.
fn parse_shape(args: &[Bytes]) -> Answer<(Shape, f64)> {
    let (unit, lengths) = args.split_last().expect("it has a unit");
    let lengths = lengths.iter().map(|text| float::double(text).filter(|&length| length >= 0.0));
    let lengths: Option<Vec<_>> = lengths.collect();
    let lengths = lengths.ok_or_else(|| {
        error("a radius, width or height must be a number, and cannot be negative")
    })?;
    let unit = parse_unit(unit)?;
    match lengths[..] {
        [width, height] => Ok((Shape::Box { width: width * unit, height: height * unit }, unit)),
        _ => Ok((Shape::Circle { radius: lengths[0] * unit }, unit)),
    }
}

impl<'a> Query<'a> {
    fn parse(args: &'a [Bytes], form: Form, is_absent: bool) -> Answer<Self> {
        let mut query = Self::default();
        let (mut rest, may_store) = match form {
            Form::Radius { may_store } => {
                query.centre = Some(Centre::Place(Place::parse(&args[2], &args[3])?));
                query.shape = Some(parse_shape(&args[4..6])?);
                (&args[6..], may_store)
            }
            Form::RadiusByMember { may_store } => {
                let no_shape = (Shape::Circle { radius: 0.0 }, 1.0);
                query.centre = Some(Centre::Member(&args[2]));
                query.shape = Some(if is_absent { no_shape } else { parse_shape(&args[3..5])? });
                (&args[5..], may_store)
            }
            Form::Search => (&args[2..], false),
            Form::SearchAndStore => {
                query.target = Some(&args[1]);
                (&args[3..], false)
            }
        };
        while let [option, after @ ..] = rest {
            rest = &after[query.take_option(option, after, form, may_store)?..];
        }
        if query.target.is_some() && (query.with_distance || query.with_hash || query.with_place) {
            return Err(error(
                "storing is not compatible with the WITHDIST, WITHHASH and WITHCOORD options",
            ));
        }
        if query.takes_any && query.count.is_none() {
            return Err(error("the ANY argument requires COUNT argument"));
        }
        Ok(query)
    }

    /// Returns how many of the arguments after it are its own.
    fn take_option(
        &mut self,
        option: &Bytes,
        after: &'a [Bytes],
        form: Form,
        may_store: bool,
    ) -> Answer<usize> {
        let (name, mut taken) = (word(option), 0);
        match (&name[..], after) {
            (b"WITHDIST", _) => self.with_distance = true,
            (b"WITHHASH", _) => self.with_hash = true,
            (b"WITHCOORD", _) => self.with_place = true,
            (b"ANY", _) => self.takes_any = true,
            (b"ASC" | b"DESC", _) => self.is_descending = Some(name == b"DESC"),
            (b"COUNT", [count, ..]) => {
                (self.count, taken) = (Some(at_least(1, count, "COUNT must be > 0")? as usize), 1)
            }
            (b"STORE" | b"STOREDIST", [target, ..]) if may_store => {
                (self.target, self.stores_distance, taken) = (Some(target), name == b"STOREDIST", 1)
            }
            (b"STOREDIST", _) if form == Form::SearchAndStore => self.stores_distance = true,
            (b"FROMMEMBER", [member, ..]) if self.centre.is_none() => {
                (self.centre, taken) = (Some(Centre::Member(member)), 1)
            }
            (b"FROMLONLAT", [longitude, latitude, ..]) if self.centre.is_none() => {
                (self.centre, taken) = (Some(Centre::Place(Place::parse(longitude, latitude)?)), 2)
            }
            (b"BYRADIUS", [_, _, ..]) | (b"BYBOX", [_, _, _, ..]) if self.shape.is_none() => {
                taken = if name == b"BYBOX" { 3 } else { 2 };
                self.shape = Some(parse_shape(&after[..taken])?);
            }
            _ => return Err(unknown_option(option)),
        }
        Ok(taken)
    }

    /// Each with its score, and its distance in the query's unit.
    fn find(&self, draft: &mut Draft, set: &SortedSet) -> Answer<Vec<(Bytes, f64, f64)>> {
        let (Some(centre), Some((shape, unit))) = (self.centre, self.shape) else {
            return Err(error(
                "give one of FROMMEMBER and FROMLONLAT, and one of BYRADIUS and BYBOX",
            ));
        };
        let centre = match centre {
            _ if set.len() == 0 => return Ok(Vec::new()),
            Centre::Place(place) => place,
            Centre::Member(member) => Place::of_score(
                set.score(draft, member)?
                    .ok_or_else(|| error("could not decode requested zset member"))?,
            ),
        };
        let candidates = every(shape.scores(centre).into_iter().map(|scores| {
            let [from, to] =
                [scores.start, scores.end].map(|score| set.rank_of(draft, order_of(score), &[]));
            set.members(draft, from?..to?)
        }))?;
        let within = |(member, score)| {
            Some((member, score, shape.reach(centre, Place::of_score(score))? / unit))
        };
        let mut found: Vec<_> = candidates.into_iter().flatten().filter_map(within).collect();
        let count = self.count.unwrap_or(usize::MAX);
        found.truncate(if self.takes_any { count } else { usize::MAX });
        match self.is_descending.or((self.count.is_some() && !self.takes_any).then_some(false)) {
            Some(false) => found.sort_by(|a, b| a.2.total_cmp(&b.2)),
            Some(true) => found.sort_by(|a, b| b.2.total_cmp(&a.2)),
            None => {}
        }
        found.truncate(count);
        Ok(found)
    }
}

pub fn search(draft: &mut Draft, call: &Call, form: Form) -> Answer {
    let set = SortedSet::load(draft, call.key(if form == Form::SearchAndStore { 2 } else { 1 }))?;
    let query = Query::parse(&call.args, form, set.len() == 0)?;
    let found = query.find(draft, &set)?.into_iter();
    if let Some(name) = query.target {
        let (count, target) =
            (found.len(), Key { namespace: call.namespace.clone(), name: name.clone() });
        let scored = |(member, score, distance)| {
            (member, if query.stores_distance { distance } else { score })
        };
        return SortedSet::replace(draft, target, found.map(scored).collect())
            .map(|()| count.into());
    }
    Ok(Reply::bulks(found.map(|(member, score, distance)| {
        let mut parts = vec![Reply::Bulk(member)];
        parts.extend(query.with_distance.then(|| show_distance(distance)));
        parts.extend(query.with_hash.then(|| Reply::Integer(score as i64)));
        parts.extend(query.with_place.then(|| show_place(Place::of_score(score))));
        if parts.len() == 1 { parts.remove(0) } else { Reply::Array(parts) }
    })))
}
