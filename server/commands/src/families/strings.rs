//! Strings and counters.

use bytes::Bytes;

use super::bitmap::Bitmap;
use super::expiry::{self, Form, expire_or_delete};
use crate::call::{
    Answer, Call, Stop, at_least, error, every, parse_integer, syntax_error, unknown_option, word,
};
use crate::draft::{Draft, Expiry, Key};
use crate::float;
use crate::reply::{OK, Reply};

#[derive(Default)]
struct Options<'a> {
    condition: Option<Condition<'a>>,
    ttl: Option<Ttl<'a>>,
    get: bool,
}

#[derive(Clone, Copy)]
enum Condition<'a> {
    Absent,
    Present,
    Equal(&'a Bytes),
}

#[derive(Clone, Copy)]
enum Ttl<'a> {
    Keep,
    Remove,
    Set(Form, &'a Bytes),
}

/// What a write does to the key's TTL.
#[derive(Clone, Copy)]
enum Life {
    Kept,
    New(Option<Expiry>),
    Over,
}

impl<'a> Options<'a> {
    /// An option may be repeated, but for `IFEQ`, and excludes the others of its group.
    fn parse(args: &'a [Bytes], allowed: &[&[u8]]) -> Answer<Self> {
        let (mut options, mut args) = (Self::default(), args.iter());
        let (mut condition_word, mut ttl_word) = (None, None);
        while let Some(option) = args.next() {
            let name = word(option);
            let form = Form::of_option(&name);
            if form.is_none() && !allowed.contains(&&name[..]) {
                return Err(unknown_option(option));
            }
            let mut value = || args.next().ok_or_else(syntax_error);
            match (&name[..], form) {
                (b"GET", _) => options.get = true,
                (b"NX", _) => options.condition = Some(Condition::Absent),
                (b"XX", _) => options.condition = Some(Condition::Present),
                (b"IFEQ", _) if options.condition.is_some() => return Err(syntax_error()),
                (b"IFEQ", _) => options.condition = Some(Condition::Equal(value()?)),
                (_, Some(form)) => options.ttl = Some(Ttl::Set(form, value()?)),
                (b"KEEPTTL", _) => options.ttl = Some(Ttl::Keep),
                _ => options.ttl = Some(Ttl::Remove),
            }
            let group = match &name[..] {
                b"GET" => continue,
                b"NX" | b"XX" | b"IFEQ" => &mut condition_word,
                _ => &mut ttl_word,
            };
            if group.replace(name.clone()).is_some_and(|earlier| earlier != name) {
                return Err(syntax_error());
            }
        }
        Ok(options)
    }

    fn life(&self, draft: &Draft, call: &Call) -> Answer<Life> {
        Ok(match self.ttl {
            None | Some(Ttl::Remove) => Life::New(None),
            Some(Ttl::Keep) => Life::Kept,
            Some(Ttl::Set(form, text)) => {
                form.parse(draft, call, text)?.map_or(Life::Over, |e| Life::New(Some(e)))
            }
        })
    }

    /// Does all the reads that [`write`] needs.
    fn allow(&self, draft: &mut Draft, key: &Key) -> Answer<bool> {
        match (self.condition, self.ttl) {
            (None, Some(Ttl::Keep)) => draft.head(key).map(|_| true),
            (None, _) => Ok(true),
            (Some(Condition::Absent), _) => Ok(draft.head(key)?.is_none()),
            (Some(Condition::Present), _) => Ok(draft.head(key)?.is_some()),
            (Some(Condition::Equal(value)), _) => Ok(draft.string(key)?.as_ref() == Some(value)),
        }
    }
}

fn write(draft: &mut Draft, key: Key, value: Bytes, life: Life) {
    match life {
        Life::Kept => draft.update(&key, value),
        Life::New(expiry) => draft.replace(key, value, expiry),
        Life::Over => draft.delete(key),
    }
}

/// Returns whether it wrote, and the old value if that was asked for.
fn set_with(
    draft: &mut Draft,
    call: &Call,
    value_at: usize,
    options: Options,
) -> Answer<(bool, Option<Bytes>)> {
    let (key, life) = (call.key(1), options.life(draft, call)?);
    let old = if options.get { draft.string(&key)? } else { None };
    let writes = options.allow(draft, &key)?;
    if writes {
        write(draft, key, call.args[value_at].clone(), life);
    }
    Ok((writes, old))
}

pub fn set(draft: &mut Draft, call: &Call) -> Answer {
    let options = Options::parse(&call.args[3..], &[b"NX", b"XX", b"IFEQ", b"GET", b"KEEPTTL"])?;
    let gets = options.get;
    let (wrote, old) = set_with(draft, call, 2, options)?;
    Ok(if wrote && !gets { OK } else { old.into() })
}

pub fn setnx(draft: &mut Draft, call: &Call) -> Answer {
    let options = Options { condition: Some(Condition::Absent), ..Default::default() };
    Ok(set_with(draft, call, 2, options)?.0.into())
}

/// Whether a `SET` has no option but a TTL.
pub fn only_overwrites(args: &[Bytes]) -> bool {
    match args {
        [_, _, _] => true,
        [_, _, _, option, _] => Form::of_option(&word(option)).is_some(),
        _ => false,
    }
}

pub fn setex(draft: &mut Draft, call: &Call, form: Form) -> Answer {
    let ttl = Some(Ttl::Set(form, &call.args[2]));
    set_with(draft, call, 3, Options { ttl, ..Default::default() }).map(|_| OK)
}

pub fn getset(draft: &mut Draft, call: &Call) -> Answer {
    Ok(set_with(draft, call, 2, Options { get: true, ..Default::default() })?.1.into())
}

/// Writes all of the pairs in `pairs`, or none.
fn set_all(
    draft: &mut Draft,
    call: &Call,
    pairs: std::ops::Range<usize>,
    options: Options,
) -> Answer<bool> {
    if !pairs.len().is_multiple_of(2) {
        return Err(call.wrong_arity());
    }
    let (life, keys) = (options.life(draft, call)?, pairs.step_by(2));
    let writes =
        !every(keys.clone().map(|at| options.allow(draft, &call.key(at))))?.contains(&false);
    keys.filter(|_| writes)
        .for_each(|at| write(draft, call.key(at), call.args[at + 1].clone(), life));
    Ok(writes)
}

pub fn mset(draft: &mut Draft, call: &Call) -> Answer {
    set_all(draft, call, 1..call.args.len(), Options::default()).map(|_| OK)
}

pub fn msetnx(draft: &mut Draft, call: &Call) -> Answer {
    let options = Options { condition: Some(Condition::Absent), ..Default::default() };
    set_all(draft, call, 1..call.args.len(), options).map(Into::into)
}

pub fn msetex(draft: &mut Draft, call: &Call) -> Answer {
    let count = at_least(1, &call.args[1], "invalid numkeys value or out of range")?;
    let end = (count as usize).saturating_mul(2).saturating_add(2);
    let options = Options::parse(
        call.args.get(end..).ok_or_else(syntax_error)?,
        &[b"NX", b"XX", b"KEEPTTL"],
    )?;
    set_all(draft, call, 2..end, options).map(Into::into)
}

pub fn get(draft: &mut Draft, call: &Call) -> Answer {
    draft.string(&call.key(1)).map(Into::into)
}

pub fn mget(draft: &mut Draft, call: &Call) -> Answer {
    let get = |at| match draft.string(&call.key(at)) {
        Err(Stop::Refused(_)) => Ok(None),
        value => value,
    };
    every((1..call.args.len()).map(get)).map(Reply::bulks)
}

pub fn getdel(draft: &mut Draft, call: &Call) -> Answer {
    let value = draft.string(&call.key(1))?;
    draft.delete(call.key(1));
    Ok(value.into())
}

pub fn delifeq(draft: &mut Draft, call: &Call) -> Answer {
    let is_equal = draft.string(&call.key(1))?.as_ref() == Some(&call.args[2]);
    if is_equal {
        draft.delete(call.key(1));
    }
    Ok(is_equal.into())
}

pub fn getex(draft: &mut Draft, call: &Call) -> Answer {
    let (options, key) = (Options::parse(&call.args[2..], &[b"PERSIST"])?, call.key(1));
    let expiry = match options.ttl {
        Some(Ttl::Set(form, text)) => Some(form.parse(draft, call, text)?),
        _ => None,
    };
    let Some(value) = draft.string(&key)? else { return Ok(Reply::Nil) };
    match expiry {
        Some(expiry) => expire_or_delete(draft, key, expiry),
        None if options.ttl.is_some() => _ = expiry::remove(draft, &key)?,
        None => {}
    }
    Ok(value.into())
}

pub fn strlen(draft: &mut Draft, call: &Call) -> Answer {
    Ok(Bitmap::load(draft, call.key(1))?.len().into())
}

pub fn getrange(draft: &mut Draft, call: &Call) -> Answer {
    let (start, end, string) =
        (call.integer(2)?, call.integer(3)?, Bitmap::load(draft, call.key(1))?);
    string.read(draft, span(string.len(), start, end)).map(Into::into)
}

/// From `start` up to and with `end`. A negative one counts from the end, and stops at the first place.
pub fn span(length: u64, start: i64, end: i64) -> std::ops::Range<u64> {
    let [from, to] =
        [start, end].map(|at| if at < 0 { at + length as i64 } else { at }.max(0) as u64);
    let to = length.min(to + 1);
    if from >= to || (start < 0 && end < 0 && start > end) { 0..0 } else { from..to }
}

/// Writes `part` at an offset, after padding with zeros.
fn splice(draft: &mut Draft, mut string: Bitmap, offset: u64, part: &[u8]) -> Answer {
    string.stay_plain();
    string.write(draft, offset, part)?;
    let length = string.len();
    string.save(draft).map(|()| length.into())
}

pub fn setrange(draft: &mut Draft, call: &Call) -> Answer {
    let offset = u64::try_from(call.integer(2)?).map_err(|_| error("offset is out of range"))?;
    let (string, part) = (Bitmap::load(draft, call.key(1))?, &call.args[3]);
    if part.is_empty() { Ok(string.len().into()) } else { splice(draft, string, offset, part) }
}

pub fn append(draft: &mut Draft, call: &Call) -> Answer {
    let string = Bitmap::load(draft, call.key(1))?;
    let offset = string.len();
    splice(draft, string, offset, &call.args[2])
}

pub fn add(counter: i64, step: i64) -> Answer<i64> {
    counter.checked_add(step).ok_or_else(|| error("increment or decrement would overflow"))
}

fn step(call: &Call) -> Answer<i64> {
    call.args.get(2).map_or(Ok(1), |text| parse_integer(text))
}

pub fn incr(draft: &mut Draft, call: &Call) -> Answer {
    count(draft, call.key(1), step(call)?)
}

pub fn decr(draft: &mut Draft, call: &Call) -> Answer {
    let step = step(call)?.checked_neg().ok_or_else(|| error("decrement would overflow"))?;
    count(draft, call.key(1), step)
}

fn count(draft: &mut Draft, key: Key, step: i64) -> Answer {
    let sum = add(draft.string(&key)?.map_or(Ok(0), |old| parse_integer(&old))?, step)?;
    draft.update(&key, sum.to_string().into());
    Ok(sum.into())
}

pub fn incrbyfloat(draft: &mut Draft, call: &Call) -> Answer {
    let old = draft.string(&call.key(1))?.map(|old| float::parse_argument(&old)).transpose()?;
    let sum = Bytes::from(float::add(old, float::parse_argument(&call.args[2])?)?);
    draft.update(&call.key(1), sum.clone());
    Ok(sum.into())
}
