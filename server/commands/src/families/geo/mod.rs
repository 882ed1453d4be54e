//! The `GEO` commands, on sorted sets whose scores are [`place`]s.

mod place;
pub mod search;

use self::place::Place;
use super::sorted::Adding;
use super::sorted::set::SortedSet;
use crate::call::{Answer, Call, error, syntax_error, word};
use crate::draft::Draft;
use crate::reply::Reply;

/// How many metres it has.
fn parse_unit(text: &[u8]) -> Answer<f64> {
    match &word(text)[..] {
        b"M" => Ok(1.0),
        b"KM" => Ok(1_000.0),
        b"FT" => Ok(0.3048),
        b"MI" => Ok(1_609.34),
        _ => Err(error("unsupported unit provided. please use M, KM, FT, MI")),
    }
}

fn show_distance(distance: f64) -> Reply {
    format!("{distance:.4}").into()
}

fn show_place(Place { longitude, latitude }: Place) -> Reply {
    let show =
        |degrees: f64| format!("{degrees:.17}").trim_end_matches('0').trim_end_matches('.').into();
    Reply::bulks([longitude, latitude].map(show).map(Reply::Decimal))
}

/// Of the members at these arguments.
fn places(draft: &mut Draft, call: &Call, members: &[bytes::Bytes]) -> Answer<Vec<Option<Place>>> {
    let scores = SortedSet::load(draft, call.key(1))?.scores(draft, members)?;
    Ok(scores.into_iter().map(|score| score.map(Place::of_score)).collect())
}

pub fn geoadd(draft: &mut Draft, call: &Call) -> Answer {
    let (mut how, mut rest) = (Adding::default(), &call.args[2..]);
    while let [option, after @ ..] = rest {
        *match &word(option)[..] {
            b"NX" => &mut how.only_new,
            b"XX" => &mut how.only_present,
            b"CH" => &mut how.counts_changes,
            _ => break,
        } = true;
        rest = after;
    }
    let (triples @ [_, ..], [], false) =
        (rest.as_chunks().0, rest.as_chunks::<3>().1, how.only_new && how.only_present)
    else {
        return Err(syntax_error());
    };
    let scored = |[longitude, latitude, member]: &[bytes::Bytes; 3]| {
        Ok((member.clone(), Place::parse(longitude, latitude)?.score()))
    };
    let given = triples.iter().map(scored).collect::<Answer<_>>()?;
    how.run(draft, call.key(1), given)
}

pub fn geopos(draft: &mut Draft, call: &Call) -> Answer {
    let all = places(draft, call, &call.args[2..])?.into_iter();
    Ok(Reply::bulks(all.map(|place| place.map_or(Reply::NilArray, show_place))))
}

pub fn geohash(draft: &mut Draft, call: &Call) -> Answer {
    Ok(Reply::bulks(
        places(draft, call, &call.args[2..])?.into_iter().map(|place| place.map(Place::letters)),
    ))
}

pub fn geodist(draft: &mut Draft, call: &Call) -> Answer {
    let unit = match &call.args[4..] {
        [] => 1.0,
        [unit] => parse_unit(unit)?,
        _ => return Err(syntax_error()),
    };
    let both = places(draft, call, &call.args[2..4])?;
    Ok(both[0].zip(both[1]).map(|(from, to)| show_distance(from.distance_to(to) / unit)).into())
}
