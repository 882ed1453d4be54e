//! A hash of a value as serde sees it, which tells apart what JSON does not. It stands in for `==`,
//! which cached types need not have, and takes no memory.
//!
//! The parts of a sequence or a map are summed, since a `HashSet` or `HashMap` comes back in
//! another order.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::ser::{self, Serialize};
use serde_json::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub struct Fingerprint {
    hash: u64,
    /// Somewhere in it, JSON has `null` for what would be read back as `None`, and is not.
    pub has_false_null: bool,
}

impl Fingerprint {
    pub fn of<T: Serialize + ?Sized>(value: &T) -> Result<Self> {
        value.serialize(Fingerprinter)
    }

    fn leaf(content: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        content.hash(&mut hasher);
        Self { hash: hasher.finish(), has_false_null: false }
    }

    fn labelled(self, label: impl Hash) -> Self {
        Self { hash: Self::leaf((label, self.hash)).hash, ..self }
    }

    fn with_false_null_if(self, is_false_null: bool) -> Self {
        Self { has_false_null: self.has_false_null || is_false_null, ..self }
    }
}

/// The writer has room for four bytes, so this stops early in a large value.
fn is_written_as_null<T: Serialize + ?Sized>(value: &T) -> bool {
    let mut start = [0; 4];
    serde_json::to_writer(&mut start[..], value).is_ok() && start == *b"null"
}

struct Fingerprinter;

macro_rules! leaves {
    ($($method:ident($type:ty),)*) => {
        $(fn $method(self, value: $type) -> Result<Fingerprint> {
            Ok(Fingerprint::leaf((stringify!($type), value)))
        })*
    };
}

impl ser::Serializer for Fingerprinter {
    type Ok = Fingerprint;
    type Error = Error;
    type SerializeSeq = Parts;
    type SerializeTuple = Parts;
    type SerializeTupleStruct = Parts;
    type SerializeTupleVariant = Parts;
    type SerializeMap = Parts;
    type SerializeStruct = Parts;
    type SerializeStructVariant = Parts;

    leaves! {
        serialize_bool(bool),
        serialize_i8(i8),
        serialize_i16(i16),
        serialize_i32(i32),
        serialize_i64(i64),
        serialize_i128(i128),
        serialize_u8(u8),
        serialize_u16(u16),
        serialize_u32(u32),
        serialize_u64(u64),
        serialize_u128(u128),
        serialize_char(char),
        serialize_str(&str),
        serialize_bytes(&[u8]),
        serialize_unit_struct(&'static str),
    }

    fn serialize_f32(self, value: f32) -> Result<Fingerprint> {
        Ok(self.serialize_f64(value.into())?.labelled("f32"))
    }

    fn serialize_f64(self, value: f64) -> Result<Fingerprint> {
        Ok(Fingerprint::leaf(("f64", value.to_bits())).with_false_null_if(!value.is_finite()))
    }

    fn serialize_none(self) -> Result<Fingerprint> {
        Ok(Fingerprint::leaf("none"))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Fingerprint> {
        Ok(Fingerprint::of(value)?.labelled("some").with_false_null_if(is_written_as_null(value)))
    }

    fn serialize_unit(self) -> Result<Fingerprint> {
        Ok(Fingerprint::leaf("unit"))
    }

    fn serialize_unit_variant(self, name: &str, index: u32, _: &str) -> Result<Fingerprint> {
        Ok(Fingerprint::leaf((name, index)))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &str,
        value: &T,
    ) -> Result<Fingerprint> {
        Ok(Fingerprint::of(value)?.labelled(name))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &str,
        index: u32,
        _: &str,
        value: &T,
    ) -> Result<Fingerprint> {
        Ok(Fingerprint::of(value)?.labelled((name, index)))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Parts> {
        Ok(Parts::new("sequence"))
    }

    fn serialize_tuple(self, _: usize) -> Result<Parts> {
        Ok(Parts::new("tuple"))
    }

    fn serialize_tuple_struct(self, name: &str, _: usize) -> Result<Parts> {
        Ok(Parts::new(name))
    }

    fn serialize_tuple_variant(self, name: &str, index: u32, _: &str, _: usize) -> Result<Parts> {
        Ok(Parts::new((name, index)))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Parts> {
        Ok(Parts::new("map"))
    }

    fn serialize_struct(self, name: &str, _: usize) -> Result<Parts> {
        Ok(Parts::new(name))
    }

    fn serialize_struct_variant(self, name: &str, index: u32, _: &str, _: usize) -> Result<Parts> {
        Ok(Parts::new((name, index)))
    }
}

/// A value that has parts, while they are added.
struct Parts {
    sum: Fingerprint,
    /// Of the map's entry whose value comes next.
    key_hash: u64,
}

impl Parts {
    fn new(label: impl Hash) -> Self {
        Self { sum: Fingerprint::leaf(label), key_hash: 0 }
    }

    fn add<T: Serialize + ?Sized>(&mut self, label: impl Hash, value: &T) -> Result<()> {
        let part = Fingerprint::of(value)?.labelled(label);
        self.sum.hash = self.sum.hash.wrapping_add(part.hash);
        self.sum.has_false_null |= part.has_false_null;
        Ok(())
    }
}

macro_rules! parts {
    ($($kind:ident::$method:ident($($name:ident)?),)*) => {
        $(impl ser::$kind for Parts {
            type Ok = Fingerprint;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $($name: &str,)? value: &T) -> Result<()> {
                self.add(($($name,)?), value)
            }

            fn end(self) -> Result<Fingerprint> {
                Ok(self.sum)
            }
        })*
    };
}

parts! {
    SerializeSeq::serialize_element(),
    SerializeTuple::serialize_element(),
    SerializeTupleStruct::serialize_field(),
    SerializeTupleVariant::serialize_field(),
    SerializeStruct::serialize_field(name),
    SerializeStructVariant::serialize_field(name),
}

impl ser::SerializeMap for Parts {
    type Ok = Fingerprint;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.key_hash = Fingerprint::of(key)?.hash;
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.add(self.key_hash, value)
    }

    fn end(self) -> Result<Fingerprint> {
        Ok(self.sum)
    }
}
