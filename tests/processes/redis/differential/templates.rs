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
    set|append $c $v; lcs $c $c len|idx? withmatchlen? minmatchlen,$i?; mget $s*; mset $s,$v*; msetnx $s,$v*; psetex $s $tms $v
    msetex 2 $s $v $s $v nx|xx? ex,$t|pxat,$latems|keepttl?; msetex $n $s $v; setex $s $t $v; setnx $s $v; strlen $s
    set $s $v; set $s $v; set $s $v nx|xx|ifeq,$v? get? ex,$t|px,$tms|exat,$at|pxat,$atms|keepttl? nx|ex,$t|get|persist??
    setrange $s $o $v; substr $s $i $i
    copy $k $k replace? db,$db??; del $k*; unlink $k; exists $k*; touch $k*; type $k; rename $k $k; renamenx $k $k
    expire $k $t nx|xx|gt|lt? gt|nx??; pexpire $k $tms xx|lt?; expireat $k $at nx|gt?; pexpireat $k $atms gt|lt?
    expiretime $k; pexpiretime $k; ttl $k; pttl $k; persist $k; keys $p; dbsize; randomkey
    scan 0 count 10000 match,$p? type,$type?; flushdb?? sync?
    hset $h $m,$v*; hset $h $m,$v*; hmset $h $m $v; hsetnx $h $m $v; hget $h $m; hmget $h $m*; hdel $h $m*; hlen $h
    hexists $h $m; hstrlen $h $m; hgetall $h; hkeys $h; hvals $h; hincrby $h $m $i; hincrbyfloat $h $m $f
    hrandfield $h $n? withvalues?; hscan $h 0|x count 10000 match,$p? novalues?; hgetdel $h fields $n $m $m?
    sadd $e $m*; sadd $e $m*; srem $e $m*; scard $e; sismember $e $m; smismember $e $m*; smembers $e; smove $e $e $m
    spop $e 0|-1|x|10000; srandmember $e $n?; sscan $e 0 count 10000 match,$p? count,0??; sinter $e*; sunion $e*; sdiff $e*
    sinterstore $e $e*; sunionstore $e $e*; sdiffstore $e $e*; sintercard 2|2|1|0|3 $e $e limit,$i?
    lpush $l $m*; rpush $l $m*; rpush $l $m*; lpushx $l $m; rpushx $l $m*; lpop $l $i??; rpop $l $i??; llen $l
    lindex $l $i; lset $l $n|100 $v; lrange $l $i $i; lrange $l 0 -1; ltrim $l 0|1|$i -1|-2|$i; lrem $l $i $m; rpoplpush $l $l
    linsert $l before|after $m $v; lmove $l $l left|right left|right; lpos $l $m rank,$i? count,$i? maxlen,$i?
    lmpop 2|2|1|0 $l $l left|right count,$i?
    blpop|brpop $l* $w; blmove $l $l left|right left|right $w; brpoplpush $l $l $w; blmpop $w 2|2|1 $l $l left|right count,$i?
    setbit $s $b 0|1|1|2; getbit $s $b; bitcount $s $i,$i|$b,$b? bit|byte??; bitpos $s 0|1|1|2 $i|$i,$i|$b,$b,bit|$b,$b,byte?
    bitop and|or|xor $s $s*; bitop not $s $s; bitfield_ro $s get,$bt,$bo*
    bitfield $s overflow,wrap|overflow,sat|overflow,fail? get,$bt,$bo|set,$bt,$bo,$bi|incrby,$bt,$bo,$bi*
    pfadd $hll $r*; pfadd $hll $m?; pfcount $hll*; pfmerge $hll $hll*; move $k $db; object refcount $k
    sort $l|$e|$z by,s*|by,h*->1? limit,$i,$i? get,#|get,s*|get,h*->a? asc|desc? store,sorted?; lrange sorted 0 -1
    sort_ro $l|$e|$z alpha limit,$n,$n? desc?; sort $y by nosort limit,$n,$n? desc?
    hexpire $h $t nx|xx|gt|lt? $fields; hpexpire $h $tms xx? $fields; hexpireat $h $at nx|gt? $fields
    hpexpireat $h $atms gt|lt? $fields; httl|hpttl|hexpiretime|hpexpiretime $h $fields; hpersist $h $fields
    hgetex $h ex,$t|px,$tms|exat,$at|pxat,$atms|persist? $fields
    hsetex $h nx|xx?? fnx|fxx? ex,$t|pxat,$atms|keepttl? fields,1,$m,$v|fields,2,$m,$v,$m,$v|fields,$n,$m,$v
    zadd $z $sc,$m*; zadd $z $sc,$m*; zadd $z nx|xx? gt|lt? ch? incr?? $sc,$m*; zadd $z incr $sc $m; zincrby $z $sc $m
    zrem $z|$y $m*; zcard $z; zscore $z $m; zmscore $z $m*; zrank|zrevrank $z $m withscore?; zcount $z $sb $sb
    zrange $z $i $i rev? withscores? limit,$skip,$n??; zrange $z 0 -1 withscores; zrevrange $z $i $i withscores?
    zrange $z $sb $sb byscore rev? limit,$skip,$n? withscores?; zrangebyscore|zrevrangebyscore $z $sb $sb withscores? limit,$skip,$n?
    zadd $y 0,$m*; zadd $y 0,$m*; zrange $y $lb $lb bylex rev? limit,$skip,$n?; zrangebylex|zrevrangebylex $y $lb $lb limit,$skip,$n?
    zlexcount $y $lb $lb; zremrangebylex $y $lb $lb; zremrangebyrank $z $i $i; zremrangebyscore $z $sb $sb
    zrangestore $z $z $i,$i|$sb,$sb,byscore rev? limit,$skip,$n??; zpopmin|zpopmax $z $i?; zmpop 2|2|1|0 $z $z min|max count,$i?
    bzpopmin|bzpopmax $z* $w; bzmpop $w 2|2|1 $z $z min|max count,$i?; zrandmember $z $n? withscores?
    zscan $z 0 count 10000 match,$p? noscores?; zintercard 2|2|1|0 $z $z|$e limit,$i?; zdiff 2|2|1 $z $z|$e withscores?
    zunion|zinter 2|2|3|0 $z $z|$e weights,$sc,$sc? aggregate,min|aggregate,max|aggregate,sum? withscores?
    zunionstore|zinterstore $z 2|2|1 $z $z|$e weights,$sc,$sc? aggregate,min|aggregate,max?; zdiffstore $z 2 $z $z|$e
    geoadd $g nx|xx?? ch? $lon,$lat,$m*; geoadd $g $lon,$lat,$m*; geopos|geohash $g $m*; geodist $g $m $m $u?
    geosearch $g frommember,$m|fromlonlat,$lon,$lat byradius,$d,$u|bybox,$d,$d,$u asc|desc? count,$n? withcoord? withdist? withhash?
    geosearchstore $g $g frommember,$m|fromlonlat,$lon,$lat byradius,$d,$u|bybox,$d,$d,$u desc? count,$n?
    georadius|georadius_ro $g $lon $lat $d $u withdist? asc|desc? count,$n? store,$g??
    georadiusbymember|georadiusbymember_ro $g $m $d $u withcoord? asc|desc? count,$n?
    xadd $x $next $m,$v*; xadd $x $next $m $v; xadd $x nomkstream? maxlen,$n|minid,$id|maxlen,=,$n?? $id|$next $m $v
    xlen $x; xrange|xrevrange $x $ib $ib count,$n?; xrange $x - +; xdel $x $id*; xtrim $x maxlen,$n|minid,$id|maxlen,$rough,$n
    xsetid $x $id entriesadded,$n? maxdeletedid,$id??; xread count,$n? block,1?? streams $x,$id|$x,+|$x,$x,$id,$id|$x,$$
    xgroup create $x $grp $id|0|0|$$ mkstream? entriesread,$n??; xgroup create $x $grp 0 mkstream; xgroup destroy $x $grp
    xgroup setid $x $grp $id|$$ entriesread,$n??; xgroup createconsumer|delconsumer $x $grp $grp; xack $x $grp $id*
    xreadgroup group $grp $grp count,$n? block,1?? noack?? streams $x,>|$x,>|$x,$id|$x,$x,>,$id; xreadgroup group $grp $grp streams $x >
    xpending $x $grp; xpending $x $grp idle,$idle? $ib $ib $n $grp?; xautoclaim $x $grp $grp $idle $ib count,$n? justid?
    xclaim $x $grp $grp $idle $id* idle,9000000000? retrycount,$n? force? justid? lastid,$id??
    xinfo stream $x full|full,count,$n?; xinfo groups $x; xinfo consumers $x $grp
    fcall|fcall_ro get_one|set_one|absent 1 $s $v; pubsub numpat; spublish $m $v; eval $fill 1 $k; eval $fill 1 $y|$g|$hll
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
    "return {cmsgpack.pack({ARGV[1], 1.5, -70000, {a = true}}), cmsgpack.unpack(cmsgpack.pack(ARGV[2], {1, {2}}, 2^40))}",
    "return {struct.pack('>I2<i4c0sd', 7, -#ARGV[1], ARGV[1], 'x', 0.5), struct.unpack('Bc0', '\\2' .. ARGV[1] .. 'ab')}",
    "return {bit.band(#ARGV[1], 6), bit.bxor(-1, 5, 9), bit.lshift(1, 31), bit.arshift(-256, #ARGV[2]), bit.tohex(-2, 4)}",
    "redis.setresp(3) return {redis.pcall('get', KEYS[1]), redis.call('zscore', 'y0', 'a'), redis.call('hgetall', 'no'), true}",
    "return cjson.decode(cjson.encode({ARGV[1], '\\t', {ARGV[2]}}))",
    "error(ARGV[2])",
    "return (",
];

/// Every connection loads it first.
pub const LIBRARY: &str = "#!lua name=differential
    local function get(keys) return redis.call('get', keys[1]) end
    redis.register_function{function_name = 'get_one', callback = get, flags = {'no-writes'}}
    redis.register_function('set_one', function(keys, args) return redis.call('set', keys[1], args[1], 'get') end)";

/// Makes a key of its name's kind, past the sizes where Valkey's encodings and ours change.
const FILL: &str = "
    local key, kind = KEYS[1], KEYS[1]:sub(1, 1)
    redis.call('del', key)
    for n = 1, 700 do
        local member = string.char(96 + n % 7) .. (n > 7 and n or '')
        redis.call(unpack(({
            s = {'setbit', key, n * 97, 1}, h = {'hset', key, member, n}, e = {'sadd', key, member},
            l = {'rpush', key, member}, z = {'zadd', key, n % 90 / 8 - 3, member}, y = {'zadd', key, 0, member},
            x = {'xadd', key, math.floor(n / 100) .. '-*', member, n}, p = {'pfadd', key, n, -n, n + 0.5, key .. n},
            g = {'geoadd', key, n * 0.618 % 4 + 11, n * 0.4142 % 4 + 36, member},
        })[kind]))
    end";

/// What one connection draws from.
#[derive(Clone, Copy)]
pub struct Scope {
    pub other_database: usize,
    pub has_large_keys: bool,
}

fn hole(rng: &mut Rng, name: &str, Scope { other_database, has_large_keys }: Scope) -> Vec<u8> {
    let mut pick =
        |choices: &str| rng.choice(choices.split(';').collect::<Vec<_>>()).unwrap().to_owned();
    let text = match name {
        "k" => pick("s;h;e;l;z;x") + &pick("0;1;2;3"),
        "s" | "h" | "e" | "l" | "z" => {
            pick(&format!("{}s;h;e;l;z;x", format!("{name};").repeat(40))) + &pick("0;1;2;3")
        }
        "x" => pick(&format!("{}s;z", "x;".repeat(40))) + &pick("0;1"),
        // No other command names these, since their order, bytes or size would matter.
        "y" | "g" | "c" => name.to_owned() + &pick("0;1"),
        "hll" => pick("p0;p1;p2"),
        "fill" => if has_large_keys { FILL } else { "return 0" }.into(),
        "rough" => if has_large_keys { "=" } else { "~" }.into(),
        // What Valkey makes of a negative one depends on the sorted set's encoding.
        "skip" => pick("0;1;2;5;x"),
        "$" => "$".into(),
        "w" => pick("0.001;0.001;0.001;-1;x"),
        "b" => pick("0;1;7;8;13;100;-1;x;32767;32768;40000;4294967296"),
        "bt" => pick("u1;u8;i8;i5;u13;i32;u63;i64;i64;u64;i0"),
        // Near the least integer, Valkey's own check for overflow overflows.
        "bi" => pick("0;1;-1;7;-9;200;-200;10000000000;-10000000000;4000000000000000000;x"),
        "bo" => pick("0;3;8;#1;#3;100;32760;-1"),
        "sc" => pick("0;1;1;2;2.5;-1;-3.25;0.1;7;1e20;1e-7;123456789012345678;inf;-inf;nan;x"),
        "sb" => pick("-inf;-inf;+inf;+inf;0;1;(1;2.5;(2.5;-1;(-3;7;(inf;x;("),
        "lb" => pick("-;-;+;+;[a;(a;[c;(d;[e3;[;(;x"),
        "id" => pick("0;0-0;0-1;1;1-1;1-2;2-0;3-5;7-0;7-1;7-2;7-3;7-4;7-6;x;-"),
        "next" => pick("1-*;2-*;7-*;7-*;7-*;7-*"),
        "ib" => pick("-;-;-;+;+;+;0;1;(1-1;3-5;7;7-2;(7-3;(-;x"),
        "grp" => pick("a;a;b"),
        "idle" => pick("0;0;0;5000000000;x"),
        "u" => pick("m;km;km;KM;mi;ft;x"),
        "d" => pick("0;50;200;200;400;100000;-1"),
        "v" => return pick(
            ";0;1;-1;007;1.5; 1;a;b;abcab;x/y\r\n;9223372036854775807;-9223372036854775808;1e3;n\0",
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
        "lon" | "lat" if rng.u8(..40) == 0 => rng.choice(["181", "x"]).unwrap().into(),
        "lon" => (11.0 + 4.0 * rng.f64()).to_string(),
        "lat" => (36.0 + 4.0 * rng.f64()).to_string(),
        "r" => rng.u32(..).to_string(),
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
pub fn draw(rng: &mut Rng, scope: Scope) -> Vec<Vec<u8>> {
    let templates: Vec<_> = TEMPLATES.trim().split([';', '\n']).collect();
    let fields = rng.choice(["fields 1 $m", "fields 2 $m $m", "fields $n $m $m?"]).unwrap();
    let (template, mut args) =
        (rng.choice(templates).unwrap().replace("$fields", fields), Vec::new());
    for (place, group) in template.split_whitespace().enumerate() {
        let (choices, times) = match group {
            _ if let Some(rare) = group.strip_suffix("??") => (rare, (rng.u8(..8) == 0).into()),
            _ if let Some(optional) = group.strip_suffix('?') => (optional, rng.usize(..2)),
            _ if let Some(repeated) = group.strip_suffix('*') => (repeated, rng.usize(1..=4)),
            _ => (group, 1),
        };
        if (place, times) == (0, 0) {
            return draw(rng, scope);
        }
        for _ in 0..times {
            for word in rng.choice(Vec::from_iter(choices.split('|'))).unwrap().split(',') {
                let name = word.strip_prefix('$');
                args.push(name.map_or_else(|| word.into(), |name| hole(rng, name, scope)));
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
