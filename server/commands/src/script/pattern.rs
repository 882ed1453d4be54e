//! Lua 5.1's patterns (its manual, 5.4.1). Its own matcher is C that no limit can stop: a short
//! pattern can run for years, and a long one overflows the stack.

use std::ops::Range;

use mlua::Error;

const MAX_DEPTH: usize = 200;
const MAX_CAPTURES: usize = 32;
const STEPS_PER_CHECK: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Capture {
    /// `()`.
    Position(usize),
    /// Its start, and its end once it is closed.
    Text(usize, Option<usize>),
}

pub struct Matcher<'a> {
    text: &'a [u8],
    pub captures: Vec<Capture>,
    steps: usize,
    /// Called now and then. Its error ends the match.
    check: &'a dyn Fn() -> mlua::Result<()>,
}

/// Where the match ends, if there is one.
type Matched = mlua::Result<Option<usize>>;

fn is_of_class(byte: u8, class: u8) -> bool {
    let is_in = match class.to_ascii_lowercase() {
        b'a' => byte.is_ascii_alphabetic(),
        b'c' => byte.is_ascii_control(),
        b'd' => byte.is_ascii_digit(),
        b'l' => byte.is_ascii_lowercase(),
        b'p' => byte.is_ascii_punctuation(),
        b's' => byte.is_ascii_whitespace() || byte == 0x0B,
        b'u' => byte.is_ascii_uppercase(),
        b'w' => byte.is_ascii_alphanumeric(),
        b'x' => byte.is_ascii_hexdigit(),
        b'z' => byte == 0,
        _ => return byte == class,
    };
    is_in == class.is_ascii_lowercase()
}

/// Splits off the item that stands for one byte.
fn split_item(pattern: &[u8]) -> mlua::Result<(&[u8], &[u8])> {
    let length = match pattern {
        [b'%'] => return Err(Error::runtime("malformed pattern (ends with '%')")),
        [b'%', ..] => 2,
        [b'[', rest @ ..] => {
            // The first member may be a bracket.
            let mut at = 1 + usize::from(rest.starts_with(b"^"));
            loop {
                at += if pattern.get(at) == Some(&b'%') { 2 } else { 1 };
                match pattern.get(at) {
                    None => return Err(Error::runtime("malformed pattern (missing ']')")),
                    Some(b']') => break at + 1,
                    Some(_) => {}
                }
            }
        }
        _ => 1,
    };
    Ok(pattern.split_at(length))
}

fn item_takes(item: &[u8], byte: u8) -> bool {
    let (mut members, is_negated) = match item {
        [b'.'] => return true,
        [b'%', class] => return is_of_class(byte, *class),
        [b'[', b'^', members @ .., b']'] => (members, true),
        [b'[', members @ .., b']'] => (members, false),
        _ => return item == [byte],
    };
    loop {
        let is_in;
        (is_in, members) = match members {
            [] => return is_negated,
            [b'%', class, rest @ ..] => (is_of_class(byte, *class), rest),
            [from, b'-', to, rest @ ..] => ((*from..=*to).contains(&byte), rest),
            [own, rest @ ..] => (*own == byte, rest),
        };
        if is_in {
            return !is_negated;
        }
    }
}

impl<'a> Matcher<'a> {
    pub fn new(text: &'a [u8], check: &'a dyn Fn() -> mlua::Result<()>) -> Self {
        Self { text, captures: Vec::new(), steps: 0, check }
    }

    /// The first match that starts in `starts`.
    pub fn search(
        &mut self,
        pattern: &[u8],
        starts: impl Iterator<Item = usize>,
    ) -> mlua::Result<Option<Range<usize>>> {
        for start in starts {
            self.captures.clear();
            if let Some(end) = self.rest(start, pattern, 0)? {
                return Ok(Some(start..end));
            }
        }
        Ok(None)
    }

    pub fn spend(&mut self, steps: usize) -> mlua::Result<()> {
        self.steps += steps + 1;
        if self.steps >= STEPS_PER_CHECK {
            self.steps = 0;
            (self.check)()?;
        }
        Ok(())
    }

    fn takes(&mut self, item: &[u8], at: usize) -> mlua::Result<bool> {
        self.spend(item.len())?;
        Ok(self.text.get(at).is_some_and(|&byte| item_takes(item, byte)))
    }

    fn rest(&mut self, mut at: usize, mut pattern: &[u8], depth: usize) -> Matched {
        if depth > MAX_DEPTH {
            return Err(Error::runtime("pattern too complex"));
        }
        loop {
            self.spend(0)?;
            let next;
            (next, pattern) = match pattern {
                [] => return Ok(Some(at)),
                [b'$'] => return Ok((at == self.text.len()).then_some(at)),
                [b'(', b')', rest @ ..] => {
                    return self.open(Capture::Position(at), at, rest, depth);
                }
                [b'(', rest @ ..] => return self.open(Capture::Text(at, None), at, rest, depth),
                [b')', rest @ ..] => return self.close(at, rest, depth),
                [b'%', b'b', open, close, rest @ ..] => (self.balanced(at, *open, *close)?, rest),
                [b'%', b'b', ..] => return Err(Error::runtime("unbalanced pattern")),
                [b'%', b'f', rest @ ..] if rest.starts_with(b"[") => {
                    let (set, rest) = split_item(rest)?;
                    let [before, here] = [at.wrapping_sub(1), at]
                        .map(|at| item_takes(set, *self.text.get(at).unwrap_or(&0)));
                    self.spend(set.len())?;
                    ((!before && here).then_some(at), rest)
                }
                [b'%', b'f', ..] => {
                    return Err(Error::runtime("missing '[' after '%f' in pattern"));
                }
                [b'%', digit @ b'0'..=b'9', rest @ ..] => (self.repeated(at, *digit)?, rest),
                _ => match split_item(pattern)? {
                    (item, [count @ (b'*' | b'+' | b'?'), rest @ ..]) => {
                        return self.longest(at, item, *count, rest, depth);
                    }
                    (item, [b'-', rest @ ..]) => return self.shortest(at, item, rest, depth),
                    (item, rest) => (self.takes(item, at)?.then_some(at + 1), rest),
                },
            };
            let Some(next) = next else { return Ok(None) };
            at = next;
        }
    }

    fn longest(&mut self, at: usize, item: &[u8], count: u8, rest: &[u8], depth: usize) -> Matched {
        let mut end = at;
        while (count != b'?' || end == at) && self.takes(item, end)? {
            end += 1;
        }
        let mut ends = (at + usize::from(count == b'+')..=end).rev();
        ends.find_map(|end| self.rest(end, rest, depth + 1).transpose()).transpose()
    }

    fn shortest(&mut self, mut at: usize, item: &[u8], rest: &[u8], depth: usize) -> Matched {
        loop {
            let matched = self.rest(at, rest, depth + 1)?;
            if matched.is_some() || !self.takes(item, at)? {
                return Ok(matched);
            }
            at += 1;
        }
    }

    fn open(&mut self, capture: Capture, at: usize, rest: &[u8], depth: usize) -> Matched {
        if self.captures.len() >= MAX_CAPTURES {
            return Err(Error::runtime("too many captures"));
        }
        self.captures.push(capture);
        let matched = self.rest(at, rest, depth + 1)?;
        self.captures.pop_if(|_| matched.is_none());
        Ok(matched)
    }

    fn close(&mut self, at: usize, rest: &[u8], depth: usize) -> Matched {
        let open =
            self.captures.iter().enumerate().rev().find_map(|(index, capture)| match *capture {
                Capture::Text(start, None) => Some((index, start)),
                _ => None,
            });
        let (index, start) = open.ok_or_else(|| Error::runtime("invalid pattern capture"))?;
        self.captures[index] = Capture::Text(start, Some(at));
        let matched = self.rest(at, rest, depth + 1)?;
        self.captures[index] = Capture::Text(start, matched.map(|_| at));
        Ok(matched)
    }

    fn balanced(&mut self, at: usize, open: u8, close: u8) -> Matched {
        let Some(inside) = self.text[at..].strip_prefix(&[open]) else { return Ok(None) };
        let mut unclosed = 1;
        let length = inside.iter().position(|&byte| {
            unclosed += if byte == close { -1 } else { i64::from(byte == open) };
            unclosed == 0
        });
        self.spend(length.unwrap_or(inside.len()))?;
        Ok(length.map(|length| at + length + 2))
    }

    fn repeated(&mut self, at: usize, digit: u8) -> Matched {
        let earlier = match self.captures.get(usize::from(digit).wrapping_sub(b'1'.into())) {
            Some(&Capture::Text(start, Some(end))) => &self.text[start..end],
            Some(Capture::Position(_)) => return Ok(None),
            _ => return Err(Error::runtime("invalid capture index")),
        };
        self.spend(earlier.len())?;
        Ok(self.text[at..].starts_with(earlier).then_some(at + earlier.len()))
    }
}
