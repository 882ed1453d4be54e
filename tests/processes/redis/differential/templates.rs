//! Draws random commands, edge values and mistakes included. It stays clear of stated limits, and
//! of whatever would make the data depend on randomness or timing.

use fastrand::Rng;

/// A word with `$` is a hole, `a|b` is a choice, and `x?` may be left out with the rest of its group,
/// whose words are joined by commas. `x*` comes one to four times.
/// `LSET` gets no huge index, since Valkey cuts that to 32 bits and sets another item.
/// `MSETEX` gets no past moment, since Valkey then counts the dead keys until it comes across them.
const TEMPLATES: &str = "
    append $s $v; decr $s; decrby $s $i; delifeq $s $v; get $s; getdel $s; getrange $s $i $i; getset $s $v
    getex $s ex,$t|px,$tms|exat,$at|pxat,$atms|persist? persist|ex,$t|nx??; incr $s; incrby $s $i; incrbyfloat $s $f
    lcs $s $s len|idx? withmatchlen? minmatchlen,$i?; mget $s*; mset $s,$v*; msetnx $s,$v*; psetex $s $tms $v
    msetex 2 $s $v $s $v nx|xx? ex,$t|pxat,$latems|keepttl?; msetex $n $s $v; setex $s $t $v; setnx $s $v; strlen $s
    set $s $v; set $s $v; set $s $v nx|xx|ifeq,$v? get? ex,$t|px,$tms|exat,$at|pxat,$atms|keepttl? nx|ex,$t|get|persist??
    setrange $s $o $v; substr $s $i $i
    copy $k $k replace? db,$db??; del $k*; unlink $k; exists $k*; touch $k*; type $k; rename $k $k; renamenx $k $k
    expire $k $t nx|xx|gt|lt? gt|nx??; pexpire $k $tms xx|lt?; expireat $k $at nx|gt?; pexpireat $k $atms gt|lt?
    expiretime $k; pexpiretime $k; ttl $k; pttl $k; persist $k; keys $p; dbsize; randomkey
    scan 0 count 1000 match,$p? type,$type?; flushdb?? sync?
    hset $h $m,$v*; hset $h $m,$v*; hmset $h $m $v; hsetnx $h $m $v; hget $h $m; hmget $h $m*; hdel $h $m*; hlen $h
    hexists $h $m; hstrlen $h $m; hgetall $h; hkeys $h; hvals $h; hincrby $h $m $i; hincrbyfloat $h $m $f
    hrandfield $h $n? withvalues?; hscan $h 0|x count 1000 match,$p? novalues?; hgetdel $h fields $n $m $m?
    sadd $e $m*; sadd $e $m*; srem $e $m*; scard $e; sismember $e $m; smismember $e $m*; smembers $e; smove $e $e $m
    spop $e 0|-1|x|1000; srandmember $e $n?; sscan $e 0 count 1000 match,$p? count,0??; sinter $e*; sunion $e*; sdiff $e*
    sinterstore $e $e*; sunionstore $e $e*; sdiffstore $e $e*; sintercard 2|2|1|0|3 $e $e limit,$i?
    lpush $l $m*; rpush $l $m*; rpush $l $m*; lpushx $l $m; rpushx $l $m*; lpop $l $i??; rpop $l $i??; llen $l
    lindex $l $i; lset $l $n|100 $v; lrange $l $i $i; lrange $l 0 -1; ltrim $l 0|1|$i -1|-2|$i; lrem $l $i $m; rpoplpush $l $l
    linsert $l before|after $m $v; lmove $l $l left|right left|right; lpos $l $m rank,$i? count,$i? maxlen,$i?
    lmpop 2|2|1|0 $l $l left|right count,$i?
    multi; exec; exec; discard??; watch $k*; unwatch; ping $v?; echo $v; eval $lua 1 $s $v $i";

const SCRIPTS: &[&str] = &[
    "return {KEYS[1], ARGV[1], tonumber(ARGV[2]), true, false, 3.9, {ok = 'fine'}, {err = 'NO good'}, nil, 1}",
    "local old = redis.call('get', KEYS[1]) redis.call('set', KEYS[1], ARGV[1]) return {old, redis.call('strlen', KEYS[1])}",
    "if redis.call('get', KEYS[1]) == ARGV[1] then return redis.call('del', KEYS[1]) end return 0",
    "redis.call('append', KEYS[1], 1 / 4) return redis.call('incrby', KEYS[1], ARGV[2])",
    "return cjson.encode({ARGV[1], 1e100, 0.1, {}, {a = cjson.null}, cjson.decode('[1, \"\\\\u00e9\", {\"b\": true}]')})",
    "return {ARGV[1]:gsub('%w', '%0-'), redis.sha1hex(ARGV[1]), string.format('%q', ARGV[2]), ARGV[2]:find('%d+')}",
    "return {pcall(redis.call, 'lpush', KEYS[1])} and redis.error_reply('MY own')",
    "return {{map = {a = 1}}, {set = {a = true}}, {double = 1.5}, redis.status_reply('a b')}",
    "error(ARGV[2])",
    "return (",
];

fn hole(rng: &mut Rng, name: &str, other_database: usize) -> Vec<u8> {
    let mut pick =
        |choices: &str| rng.choice(choices.split(';').collect::<Vec<_>>()).unwrap().to_owned();
    let text = match name {
        "k" => pick("s;h;e;l") + &pick("0;1;2;3"),
        "s" | "h" | "e" | "l" => {
            pick(&format!("{}s;h;e;l", format!("{name};").repeat(30))) + &pick("0;1;2;3")
        }
        "v" => return pick(
            ";0;1;-1;007;1.5; 1;a;b;abcab;x/y\r\n;9223372036854775807;-9223372036854775808;1e3;\0",
        )
        .bytes()
        .map(|b| if b == b'x' { 0xFF } else { b })
        .collect(),
        "m" => pick("a;b;c;d;e;f;1;-1;;a*"),
        "i" => pick(
            "0;0;1;1;2;3;7;-1;-1;-2;-3;-9;100;+1;01;x;;1.0;9223372036854775807;-9223372036854775807;-9223372036854775808;9223372036854775808",
        ),
        "n" => pick("0;1;1;2;2;5;-1;-7;x"),
        "o" => pick("0;1;5;-1;x;40;9999999999"),
        "f" => pick(
            "0.1;-0.3;1;1e3;1e-20;1.7e30;.5;5.;+2;-0;inf;-inf;nan;x;; 1;0x1f;1e5000;3.14159265358979323846",
        ),
        "p" => pick("*;*;s*;?1;[he]*;[^s]?;[a-f];a\\*;*[1-0];[;\\;h0;**2"),
        "type" => pick("string;hash;set;LIST;zset;other"),
        "db" => pick(&format!("{other_database};{other_database};16;-1;x")),
        "lua" => rng.choice(SCRIPTS).unwrap().to_string(),
        _ if rng.u8(..6) == 0 => {
            rng.choice(["0", "-1", "x", "-9223372036854775808"]).unwrap().into()
        }
        "t" | "at" if rng.u8(..20) == 0 => i64::MAX.to_string(),
        "at" | "atms" if rng.u8(..8) == 0 => "1".into(),
        "t" => rng.u64(10_000..900_000_000).to_string(),
        "tms" => rng.u64(10_000_000..900_000_000_000).to_string(),
        "at" => (4_000_000_000 + rng.u64(..3)).to_string(),
        "atms" | "latems" => (4_000_000_000_000 + 500 * rng.u64(..5)).to_string(),
        _ => panic!("no hole is called {name}"),
    };
    text.into()
}

/// A command's name comes first, in lower case.
pub fn draw(rng: &mut Rng, other_database: usize) -> Vec<Vec<u8>> {
    let templates: Vec<_> = TEMPLATES.trim().split([';', '\n']).collect();
    let mut args = Vec::new();
    for (place, group) in rng.choice(templates).unwrap().split_whitespace().enumerate() {
        let times = match group.split_at(group.trim_end_matches(['?', '*']).len()).1 {
            "*" => rng.usize(1..=4),
            "?" => rng.usize(..2),
            "??" => (rng.u8(..8) == 0).into(),
            _ => 1,
        };
        if (place, times) == (0, 0) {
            return draw(rng, other_database);
        }
        for _ in 0..times {
            let choices: Vec<_> = group.trim_end_matches(['?', '*']).split('|').collect();
            for word in rng.choice(choices).unwrap().split(',') {
                args.push(
                    word.strip_prefix('$')
                        .map_or_else(|| word.into(), |name| hole(rng, name, other_database)),
                );
            }
        }
    }
    match rng.u8(..100) {
        0 if args.len() > 1 && args[0] != b"spop" => drop(args.pop()),
        1 => args.push(b"bogus".into()),
        _ => {}
    }
    args
}
