//! An encrypted backup. This is a stored format.
//!
//! It is [`MAGIC`], the format's version (u32, little-endian), a random nonce, and the segments of a
//! STREAM (Hoang et al., 2015) under XChaCha20-Poly1305. The first segment is empty, and so tells a
//! wrong key from damage. The last is shorter than the others, and is marked, so no cut goes unseen.

use std::fs::File;
use std::io::{self, Cursor, Read, Write};
use std::path::Path;

use aead_stream::{DecryptorBE32, EncryptorBE32};
use chacha20poly1305::XChaCha20Poly1305;
use ring::digest::{SHA256, digest};

use super::file::damaged;
use crate::failure::{Failure, Result};
use crate::settings::read_password;

pub const MAGIC: &[u8; 16] = b"ringkeep secret\n";
const FORMAT_VERSION: u32 = 1;
const NONCE_BYTES: usize = 19;
const SEGMENT_BYTES: usize = 64 << 10;
const TAG_BYTES: usize = 16;
/// Nothing slows guessing down, so a key must not be a password.
const MIN_KEY_CHARS: usize = 32;

#[derive(Clone)]
pub struct Key(chacha20poly1305::Key);

impl Key {
    pub fn load(path: &Path) -> Result<Self> {
        let text = File::open(path).and_then(read_password).and_then(|text| match text.len() {
            MIN_KEY_CHARS.. => Ok(text),
            _ => Err(io::Error::other(format!("it has fewer than {MIN_KEY_CHARS} characters"))),
        });
        let text = text.map_err(|error| {
            Failure::usage(format!(
                "cannot use the backup key in {path:?}: {error}; make one with `head -c 32 \
                 /dev/urandom | base64`"
            ))
        })?;
        Ok(Self::of(&text))
    }

    pub(super) fn of(text: &str) -> Self {
        let hash = digest(&SHA256, &[&MAGIC[..], text.as_bytes()].concat());
        Self(hash.as_ref().try_into().expect("SHA-256 has a key's length"))
    }
}

pub struct Encryptor {
    stream: EncryptorBE32<XChaCha20Poly1305>,
    pending: Vec<u8>,
}

fn too_long(_: chacha20poly1305::Error) -> io::Error {
    io::Error::other("it is too long to encrypt")
}

impl Encryptor {
    pub fn start(key: &Key, to: &mut impl Write) -> io::Result<Self> {
        let mut nonce = [0; NONCE_BYTES];
        getrandom::fill(&mut nonce).map_err(|error| io::Error::other(error.to_string()))?;
        let mut stream = EncryptorBE32::new(&key.0, &nonce.into());
        let first = stream.encrypt_next(&[][..]).map_err(too_long)?;
        to.write_all(&[&MAGIC[..], &FORMAT_VERSION.to_le_bytes(), &nonce, &first].concat())?;
        Ok(Self { stream, pending: Vec::new() })
    }

    pub fn write(&mut self, bytes: &[u8], to: &mut impl Write) -> io::Result<()> {
        self.pending.extend_from_slice(bytes);
        for segment in self.pending.chunks_exact(SEGMENT_BYTES) {
            to.write_all(&self.stream.encrypt_next(segment).map_err(too_long)?)?;
        }
        self.pending.drain(..self.pending.len() / SEGMENT_BYTES * SEGMENT_BYTES);
        Ok(())
    }

    pub fn finish(self, to: &mut impl Write) -> io::Result<()> {
        to.write_all(&self.stream.encrypt_last(&self.pending[..]).map_err(too_long)?)
    }
}

pub struct Decryptor<R> {
    from: R,
    /// `None` after the last segment.
    stream: Option<DecryptorBE32<XChaCha20Poly1305>>,
    plain: Cursor<Vec<u8>>,
}

impl<R: Read> Decryptor<R> {
    /// `from` is just past the magic.
    pub fn start(key: &Key, mut from: R) -> io::Result<Self> {
        let (mut version, mut nonce, mut first) = ([0; 4], [0; NONCE_BYTES], [0; TAG_BYTES]);
        for part in [&mut version[..], &mut nonce, &mut first] {
            from.read_exact(part)?;
        }
        if u32::from_le_bytes(version) != FORMAT_VERSION {
            return Err(io::Error::other("it is damaged, or encrypted by a newer release"));
        }
        let mut stream = DecryptorBE32::new(&key.0, &nonce.into());
        match stream.decrypt_next(&first[..]) {
            Ok(_) => Ok(Self { from, stream: Some(stream), plain: Cursor::default() }),
            Err(_) => Err(io::Error::other("it was encrypted with another key")),
        }
    }
}

impl<R: Read> Read for Decryptor<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let is_used_up = self.plain.position() == self.plain.get_ref().len() as u64;
        if let Some(mut stream) = self.stream.take_if(|_| is_used_up) {
            let mut segment = Vec::with_capacity(SEGMENT_BYTES + TAG_BYTES);
            self.from
                .by_ref()
                .take((SEGMENT_BYTES + TAG_BYTES) as u64)
                .read_to_end(&mut segment)?;
            let plain = if segment.len() < SEGMENT_BYTES + TAG_BYTES {
                stream
                    .decrypt_last(&segment[..])
                    .map_err(|_| damaged("it is cut short, or altered"))
            } else {
                let plain = stream.decrypt_next(&segment[..]);
                self.stream = Some(stream);
                plain.map_err(|_| damaged("a part of it is altered"))
            };
            self.plain = Cursor::new(plain?);
        }
        self.plain.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_at_the_end_of_a_segment_is_seen() {
        let key = Key::of("key");
        let read = |sealed: &[u8]| {
            let mut plain = Vec::new();
            Decryptor::start(&key, &sealed[MAGIC.len()..])?.read_to_end(&mut plain).map(|_| plain)
        };
        for length in [0, SEGMENT_BYTES - 1, SEGMENT_BYTES, 2 * SEGMENT_BYTES + 1] {
            let (plain, mut sealed) = (vec![7; length], Vec::new());
            let mut encryptor = Encryptor::start(&key, &mut sealed).unwrap();
            encryptor.write(&plain, &mut sealed).unwrap();
            let before_last = sealed.len();
            encryptor.finish(&mut sealed).unwrap();
            assert_eq!(read(&sealed).unwrap(), plain);
            assert!(read(&sealed[..before_last]).is_err());
        }
    }
}
