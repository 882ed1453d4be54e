//! Values as bytes: as JSON by default, with the check that a hit will equal what was loaded.
//!
//! JSON writes infinity, NaN, `Some(None)` and `Some(())` as `null`, which reads back as `None`. A
//! type's own attributes can lose more, as `untagged` does. Such a value is not cached.

mod fingerprint;

use bytes::Bytes;
use ringkeep_proto::v1::CacheEntry;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::fingerprint::Fingerprint;

/// Why a value is not cached, or why a cached one counts as a miss. It is logged.
pub type CodecError = Box<dyn std::error::Error + Send + Sync>;

pub type Encode<C, T> = fn(&C, &T) -> Result<Bytes, CodecError>;

/// Turns values into bytes. See [`Cache::with_codec`](super::Cache::with_codec).
pub trait Encoder<T> {
    /// After an error the value is still returned to its caller, and is not cached.
    fn encode(&self, value: &T) -> Result<Bytes, CodecError>;
}

/// Turns them back too.
pub trait Codec<T>: Encoder<T> {
    /// An error counts as a miss.
    fn decode(&self, bytes: &Bytes) -> Result<T, CodecError>;

    /// For a value that a read has loaded, where a codec can check that it comes back the same.
    fn encode_for_reading(&self, value: &T) -> Result<Bytes, CodecError> {
        self.encode(value)
    }
}

/// The default codec, for any serde type. The Python and Node libraries share it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

/// The codec for [`Bytes`], which are stored as they are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Raw;

impl<T: Serialize> Encoder<T> for Json {
    fn encode(&self, value: &T) -> Result<Bytes, CodecError> {
        Ok(encode(value)?)
    }
}

impl<T: Serialize + DeserializeOwned> Codec<T> for Json {
    fn decode(&self, bytes: &Bytes) -> Result<T, CodecError> {
        Ok(serde_json::from_slice(bytes)?)
    }

    fn encode_for_reading(&self, value: &T) -> Result<Bytes, CodecError> {
        Ok(encode_and_compare(value)?)
    }
}

impl Encoder<Bytes> for Raw {
    fn encode(&self, value: &Bytes) -> Result<Bytes, CodecError> {
        Ok(value.clone())
    }
}

impl Codec<Bytes> for Raw {
    fn decode(&self, bytes: &Bytes) -> Result<Bytes, CodecError> {
        Ok(bytes.clone())
    }
}

/// For the methods whose values need not be readable. It refuses what JSON itself loses.
fn encode<T: Serialize>(value: &T) -> Result<Bytes, String> {
    let (json, fingerprint) = write(value)?;
    if fingerprint.has_false_null {
        return Err("it holds infinity, NaN, or a `Some` that JSON writes as null".into());
    }
    Ok(json)
}

/// Reads the JSON back, and refuses it unless serde sees the same value.
fn encode_and_compare<T: Serialize + DeserializeOwned>(value: &T) -> Result<Bytes, String> {
    let (json, original) = write(value)?;
    // The parser's own message could quote the value.
    let copy: T = serde_json::from_slice(&json).map_err(|_| "its JSON cannot be read back")?;
    if Fingerprint::of(&copy).is_ok_and(|copy| copy == original) {
        return Ok(json);
    }
    // A value that is written differently each time, as an encrypted one is, cannot be compared.
    if Fingerprint::of(value).is_ok_and(|again| again != original) {
        return encode(value);
    }
    Err("its JSON reads back as another value, as infinity, NaN and `Some(None)` do".into())
}

fn write<T: Serialize>(value: &T) -> Result<(Bytes, Fingerprint), String> {
    let explain = |error| format!("it cannot be written as JSON: {error}");
    let json = serde_json::to_vec(value).map_err(explain)?;
    Ok((json.into(), Fingerprint::of(value).map_err(explain)?))
}

/// `Ok(None)` for "not found".
pub fn decode<T>(codec: &impl Codec<T>, entry: &CacheEntry) -> Result<Option<T>, CodecError> {
    (!entry.not_found).then(|| codec.decode(&entry.value)).transpose()
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, HashMap, HashSet};

    use serde::{Deserialize, Serializer};
    use serde_json::{Value, json};

    use super::*;

    /// Whether each of the two checks lets it be cached.
    fn passes<T: Serialize + DeserializeOwned>(value: T) -> [bool; 2] {
        [encode(&value).is_ok(), encode_and_compare(&value).is_ok()]
    }

    #[derive(Serialize, Deserialize)]
    struct Unit;

    #[derive(Serialize, Deserialize)]
    struct Wrapper<T>(T);

    #[derive(Serialize, Deserialize)]
    enum Shape<T> {
        Empty,
        One(T),
        Two(u8, T),
        Named { field: T },
    }

    #[test]
    fn what_json_writes_as_a_false_null_is_refused_at_any_depth() {
        let nan = Some(f64::NAN);
        let verdicts = [
            passes(f64::INFINITY),
            passes(Some(f32::NEG_INFINITY)),
            passes(Some(None::<u8>)),
            passes(Some(())),
            passes(Some(Unit)),
            passes(Some(Value::Null)),
            passes(Some(Wrapper(None::<u8>))),
            passes(vec![Some(1.0), nan]),
            passes((1, Wrapper(nan))),
            passes(BTreeMap::from([(1, nan)])),
            passes(Shape::One(nan)),
            passes(Shape::Two(1, nan)),
            passes(Shape::Named { field: nan }),
        ];
        assert_eq!(verdicts, [[false; 2]; 13]);
    }

    #[test]
    fn what_survives_is_cached_whatever_the_order_of_its_sets_and_maps() {
        let verdicts = [
            passes(()),
            passes(None::<Option<u8>>),
            passes(Some(Some("null".to_owned()))),
            passes(Some(vec![None::<u8>])),
            passes(Some(Shape::<u8>::Empty)),
            passes((-0.0, f64::MAX, f64::MIN_POSITIVE / 4.0, 0.1 + 0.2, 0.1_f32, f32::MAX)),
            passes((i128::MIN, u128::MAX, 'é', std::net::Ipv6Addr::LOCALHOST)),
            passes(HashSet::<u32>::from_iter(0..100)),
            passes(HashMap::<u32, _>::from_iter((0..100).map(|n| (n, Shape::Two(1, n))))),
            passes(json!({"a": [1, -1, 1.0, null], "b": {}})),
        ];
        assert_eq!(verdicts, [[true; 2]; 10]);
    }

    #[test]
    fn reading_back_finds_what_a_type_loses_by_itself() {
        #[derive(Serialize, Deserialize)]
        #[serde(untagged)]
        enum Amount {
            Ratio(f64),
            Count(u64),
        }
        #[derive(Serialize, Deserialize)]
        struct Unread {
            #[serde(skip_deserializing)]
            total: u8,
        }
        assert_eq!(passes(Amount::Ratio(1.0)), [true, true]);
        assert_eq!(passes(Amount::Count(1)), [true, false]);
        assert_eq!(passes(Unread { total: 1 }), [true, false]);
        assert_eq!(passes((0..200).fold(json!(1), |inner, _| json!([inner]))), [true, false]);
    }

    #[test]
    fn a_value_that_is_salted_as_it_is_written_is_still_cached() {
        fn salted<S: Serializer>(_: &u64, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.serialize_u64(fastrand::u64(..))
        }
        #[derive(Serialize, Deserialize)]
        struct Secret(#[serde(serialize_with = "salted")] u64);
        assert_eq!(passes(Secret(1)), [true; 2]);
    }
}
