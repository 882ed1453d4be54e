//! The TTLs of a hash's fields. A shard removes a field when it is due, so none here has expired.

use bytes::Bytes;
use foldhash::HashMap;
use ringkeep_proto::v1::CollectionKind::Hash;
use ringkeep_proto::v1::Element;

use super::expiry::{Conditions, Form, invalid};
use super::unordered;
use crate::call::{Answer, Call, error, parse_integer, syntax_error, unknown_option, word};
use crate::draft::{Draft, Expiry, Key};
use crate::reply::Reply;

const NO_FIELD: i64 = -2;
const NO_TTL: i64 = -1;

/// What a command does to a field's TTL.
#[derive(Clone, Copy, PartialEq)]
enum Life {
    Kept,
    /// 0 for none.
    Until(u64),
    Over,
}

/// Some fields of one hash, as a command leaves them. One may be named twice.
struct Fields<'a> {
    key: Key,
    now: HashMap<&'a Bytes, Option<(Bytes, u64)>>,
    changes: Vec<Element>,
}

impl<'a> Fields<'a> {
    fn load(
        draft: &mut Draft,
        key: Key,
        names: impl Iterator<Item = &'a Bytes> + Clone,
    ) -> Answer<Self> {
        let values = draft.elements(&key, Hash, &Vec::from_iter(names.clone().cloned()))?;
        let field = |(name, value): (_, Option<_>)| {
            (name, value.map(|v| (v, draft.deadline_of(&key, name))))
        };
        let now = names.zip(values).map(field).collect();
        Ok(Self { key, now, changes: Vec::new() })
    }

    /// Its value and deadline.
    fn get(&self, name: &Bytes) -> Option<(Bytes, u64)> {
        self.now[name].clone()
    }

    fn set(&mut self, name: &'a Bytes, value: Bytes, life: Life) {
        let field = match life {
            Life::Kept => Some((value, self.get(name).map_or(0, |(_, deadline_us)| deadline_us))),
            Life::Until(deadline_us) => Some((value, deadline_us)),
            Life::Over => None,
        };
        if self.now.insert(name, field.clone()).flatten() != field {
            let (value, deadline_us) = field.unzip();
            let deadline_us = deadline_us.unwrap_or(0);
            self.changes.push(Element { deadline_us, ..Element::new(name.clone(), value) });
        }
    }

    /// `life` is what the command has given them.
    fn save(self, draft: &mut Draft, life: Life) -> Answer<()> {
        match life {
            Life::Kept => {}
            Life::Until(0) => draft.announce(&self.key, "hpersist"),
            Life::Until(_) => draft.announce(&self.key, "hexpire"),
            Life::Over => draft.announce(&self.key, "hexpired"),
        }
        unordered::change(draft, &self.key, Hash, self.changes).map(drop)
    }
}

/// Splits the arguments from this one on into options, and what follows `FIELDS` and its count.
fn split(call: &Call, from: usize, args_per_field: usize) -> Answer<(&[Bytes], &[Bytes])> {
    let args = &call.args[from..];
    let at = args[..args.len() - 1].iter().position(|arg| word(arg) == b"FIELDS");
    let at = at.ok_or_else(|| {
        error("Mandatory argument FIELDS is missing or not at the right position")
    })?;
    let (count, fields) = (parse_integer(&args[at + 1])?, &args[at + 2..]);
    if count < 1 || count.checked_mul(args_per_field as i64) != Some(fields.len() as i64) {
        return Err(error(
            "numfields should be greater than 0 and match the provided number of fields",
        ));
    }
    Ok((&args[..at], fields))
}

/// Also returns the moment, in milliseconds.
fn parse_life(draft: &Draft, call: &Call, form: Form, text: &[u8]) -> Answer<(Life, i64)> {
    let number =
        Some(parse_integer(text)?).filter(|&number| number >= 0).ok_or_else(|| invalid(call))?;
    let at_ms = form.moment(draft, call, number)?;
    Ok((
        form.expiry(draft, at_ms)?.map_or(Life::Over, |expiry| Life::Until(expiry.deadline_us)),
        at_ms,
    ))
}

pub fn expire(draft: &mut Draft, call: &Call, form: Form) -> Answer {
    let (options, names) = split(call, 3, 1)?;
    let conditions = Conditions::parse(options)?;
    let (life, at_ms) = parse_life(draft, call, form, &call.args[2])?;
    let mut fields = Fields::load(draft, call.key(1), names.iter())?;
    let expire = |name| match fields.get(name) {
        None => NO_FIELD,
        Some((_, old_us)) if !conditions.allow((old_us != 0).then_some(old_us), at_ms) => 0,
        Some((value, _)) => {
            fields.set(name, value, life);
            if life == Life::Over { 2 } else { 1 }
        }
    };
    let reply = Reply::bulks(names.iter().map(expire));
    fields.save(draft, life).map(|()| reply)
}

/// For the commands that take no option.
fn only_fields(call: &Call) -> Answer<&[Bytes]> {
    match split(call, 2, 1)? {
        ([], names) => Ok(names),
        ([option, ..], _) => Err(unknown_option(option)),
    }
}

pub fn ttl(draft: &mut Draft, call: &Call, form: Form) -> Answer {
    let names = only_fields(call)?;
    let fields = Fields::load(draft, call.key(1), names.iter())?;
    Ok(Reply::bulks(names.iter().map(|name| match fields.get(name) {
        None => NO_FIELD,
        Some((_, 0)) => NO_TTL,
        Some((_, deadline_us)) => {
            let left_ms = deadline_us.saturating_sub(draft.now_us).div_ceil(1_000);
            form.show(Expiry { deadline_us, left_ms, is_relative: false })
        }
    })))
}

pub fn hpersist(draft: &mut Draft, call: &Call) -> Answer {
    let names = only_fields(call)?;
    let mut fields = Fields::load(draft, call.key(1), names.iter())?;
    let persist = |name| match fields.get(name) {
        None => NO_FIELD,
        Some((_, 0)) => NO_TTL,
        Some((value, _)) => {
            fields.set(name, value, Life::Until(0));
            1
        }
    };
    let reply = Reply::bulks(names.iter().map(persist));
    fields.save(draft, Life::Until(0)).map(|()| reply)
}

/// The options of `HSETEX` and `HGETEX`.
#[derive(Default)]
struct Options<'a> {
    life: Option<GivenLife<'a>>,
    /// Whether the key, and each of the fields, must be present or absent.
    key_is_present: Option<bool>,
    fields_are_present: Option<bool>,
}

/// A time is parsed only once the key has been looked at, as in Valkey.
#[derive(Clone, Copy, PartialEq)]
enum GivenLife<'a> {
    Plain(Life),
    Time(Form, &'a Bytes),
}

impl<'a> Options<'a> {
    fn parse(args: &'a [Bytes], sets: bool) -> Answer<Self> {
        fn set_once<T: PartialEq + Copy>(option: &mut Option<T>, value: T) -> Answer<()> {
            option
                .replace(value)
                .is_none_or(|old| old == value)
                .then_some(())
                .ok_or_else(syntax_error)
        }
        let (mut options, mut args) = (Self::default(), args.iter());
        while let Some(option) = args.next() {
            let (name, life) = (word(option), &mut options.life);
            match (&name[..], Form::of_option(&name)) {
                (_, Some(form)) => {
                    set_once(life, GivenLife::Time(form, args.next().ok_or_else(syntax_error)?))
                }
                (b"PERSIST", _) if !sets => set_once(life, GivenLife::Plain(Life::Until(0))),
                (b"KEEPTTL", _) if sets => set_once(life, GivenLife::Plain(Life::Kept)),
                (b"NX" | b"XX", _) if sets => set_once(&mut options.key_is_present, name == b"XX"),
                (b"FNX" | b"FXX", _) if sets => {
                    set_once(&mut options.fields_are_present, name == b"FXX")
                }
                _ => Err(unknown_option(option)),
            }?;
        }
        Ok(options)
    }

    fn life_or(&self, draft: &Draft, call: &Call, default: Life) -> Answer<Life> {
        Ok(match self.life {
            None => default,
            Some(GivenLife::Plain(life)) => life,
            Some(GivenLife::Time(form, text)) => parse_life(draft, call, form, text)?.0,
        })
    }
}

pub fn hsetex(draft: &mut Draft, call: &Call) -> Answer {
    let ((options, pairs), key) = (split(call, 2, 2)?, call.key(1));
    let (options, pairs) = (Options::parse(options, true)?, pairs.as_chunks::<2>().0);
    let mut fields = Fields::load(draft, key.clone(), pairs.iter().map(|[name, _]| name))?;
    let is_present = draft.head(&key)?.is_some();
    if options.key_is_present.is_some_and(|wanted| wanted != is_present) {
        return Ok(false.into());
    }
    let life = options.life_or(draft, call, Life::Until(0))?;
    let all_are = |wanted| pairs.iter().all(|[name, _]| fields.get(name).is_some() == wanted);
    if !options.fields_are_present.is_none_or(all_are) {
        return Ok(false.into());
    }
    for [name, value] in pairs {
        fields.set(name, value.clone(), life);
    }
    // A new value loses its TTL without an event for that.
    fields.save(draft, if life == Life::Until(0) { Life::Kept } else { life }).map(|()| true.into())
}

pub fn hgetex(draft: &mut Draft, call: &Call) -> Answer {
    let (options, names) = split(call, 2, 1)?;
    let options = Options::parse(options, false)?;
    let mut fields = Fields::load(draft, call.key(1), names.iter())?;
    let life = options.life_or(draft, call, Life::Kept)?;
    let get = |name| {
        fields.get(name).map(|(value, _)| value).inspect(|v| fields.set(name, v.clone(), life))
    };
    let reply = Reply::bulks(names.iter().map(get));
    fields.save(draft, life).map(|()| reply)
}
