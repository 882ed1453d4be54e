//! `LCS`: the longest common subsequence of two strings.

use bytes::Bytes;

use crate::call::{
    Answer, Call, Stop, error, every, parse_integer, syntax_error, unknown_option, word,
};
use crate::draft::Draft;
use crate::reply::Reply;

/// The product of the lengths. The shorter is then at most 4,096, so a cell fits 16 bits.
const MAX_CELLS: usize = 1 << 24;

/// A stretch that the strings share: its start in each, and its length.
type Match = (usize, usize, usize);

pub fn lcs(draft: &mut Draft, call: &Call) -> Answer {
    // Its work grows with the product of the lengths.
    draft.afford(usize::MAX)?;
    let values = every([1, 2].into_iter().map(|at| draft.string(&call.key(at)))).map_err(
        |stop| match stop {
            Stop::Refused(_) => error("The specified keys must contain string values"),
            other => other,
        },
    )?;
    let [a, b] = [0, 1].map(|at| values[at].clone().unwrap_or_default());
    let (mut only_length, mut as_ranges, mut with_lengths, mut shortest) = (false, false, false, 0);
    let mut args = call.args[3..].iter();
    while let Some(option) = args.next() {
        match &word(option)[..] {
            b"LEN" => only_length = true,
            b"IDX" => as_ranges = true,
            b"WITHMATCHLEN" => with_lengths = true,
            b"MINMATCHLEN" => shortest = parse_integer(args.next().ok_or_else(syntax_error)?)?,
            _ => return Err(unknown_option(option)),
        }
    }
    if only_length && as_ranges {
        return Err(error("If you want both the length and indexes, please just use IDX."));
    }
    if a.len() * b.len() > MAX_CELLS {
        return Err(error("the product of the strings' lengths is past the limit of 16,777,216"));
    }
    let matches = matches(&a, &b);
    let common: Bytes =
        matches.iter().rev().flat_map(|&(at, _, length)| &a[at..at + length]).copied().collect();
    if !as_ranges {
        return Ok(if only_length { common.len().into() } else { common.into() });
    }
    let show = |&(in_a, in_b, length): &Match| {
        let ranges = [in_a, in_b].map(|start| Reply::bulks([start, start + length - 1]));
        Reply::Array(ranges.into_iter().chain(with_lengths.then(|| length.into())).collect())
    };
    let shown = matches.iter().filter(|&&(.., length)| length as i64 >= shortest).map(show);
    Ok(Reply::map([("matches", Reply::bulks(shown)), ("len", common.len().into())]))
}

/// From the ends of the strings backwards.
fn matches(a: &[u8], b: &[u8]) -> Vec<Match> {
    let width = b.len() + 1;
    let mut longest = vec![0u16; (a.len() + 1) * width];
    for (i, j) in (1..=a.len()).flat_map(|i| (1..=b.len()).map(move |j| (i, j))) {
        let at = i * width + j;
        longest[at] = match a[i - 1] == b[j - 1] {
            true => longest[at - width - 1] + 1,
            false => longest[at - width].max(longest[at - 1]),
        };
    }
    let (mut i, mut j, mut found) = (a.len(), b.len(), Vec::<Match>::new());
    while i > 0 && j > 0 {
        if a[i - 1] == b[j - 1] {
            let later = found.pop_if(|&mut (in_a, in_b, _)| (in_a, in_b) == (i, j));
            (i, j) = (i - 1, j - 1);
            found.push((i, j, 1 + later.map_or(0, |(.., length)| length)));
        } else if longest[(i - 1) * width + j] > longest[i * width + j - 1] {
            i -= 1;
        } else {
            j -= 1;
        }
    }
    found
}
