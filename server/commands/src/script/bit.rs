//! `bit`, with the functions of Lua BitOp. Each works on 32 bits, and gives a signed number.

use mlua::{Lua, Table, Variadic};

/// Adding 2^52 + 2^51 rounds a number into the low bits of a double.
fn bits(number: f64) -> u32 {
    (number + 6_755_399_441_055_744.0).to_bits() as u32
}

pub fn library(lua: &Lua) -> mlua::Result<Table> {
    type Binary = fn(u32, u32) -> u32;
    type Unary = fn(u32) -> u32;
    let unary: [(_, Unary); 3] = [("tobit", |x| x), ("bnot", |x| !x), ("bswap", u32::swap_bytes)];
    let folded: [(_, Binary); 3] =
        [("band", |a, b| a & b), ("bor", |a, b| a | b), ("bxor", |a, b| a ^ b)];
    let shifts: [(_, Binary); 5] = [
        ("lshift", u32::wrapping_shl),
        ("rshift", u32::wrapping_shr),
        ("arshift", |x, by| (x as i32).wrapping_shr(by) as u32),
        ("rol", u32::rotate_left),
        ("ror", u32::rotate_right),
    ];
    let library = lua.create_table()?;
    for (name, run) in unary {
        library.raw_set(name, lua.create_function(move |_, x: f64| Ok(run(bits(x)) as i32))?)?;
    }
    for (name, run) in folded {
        let fold = move |_: &Lua, (first, rest): (f64, Variadic<f64>)| {
            Ok(rest.into_iter().map(bits).fold(bits(first), run) as i32)
        };
        library.raw_set(name, lua.create_function(fold)?)?;
    }
    for (name, run) in shifts {
        let shift = move |_: &Lua, (x, by): (f64, f64)| Ok(run(bits(x), bits(by)) as i32);
        library.raw_set(name, lua.create_function(shift)?)?;
    }
    let tohex = |_: &Lua, (x, digits): (f64, Option<f64>)| {
        let digits = digits.map_or(8, |digits| bits(digits) as i32);
        let text = if digits < 0 { format!("{:08X}", bits(x)) } else { format!("{:08x}", bits(x)) };
        Ok(text[8 - digits.unsigned_abs().min(8) as usize..].to_owned())
    };
    library.raw_set("tohex", lua.create_function(tohex)?).map(|()| library)
}
