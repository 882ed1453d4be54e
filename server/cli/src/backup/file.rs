//! The backup file. This is a stored format.
//!
//! It is [`MAGIC`], the format's version (u32), frames, a length of 0, and the SHA-256 of all that.
//! A frame is its length (u32), its CRC-32, and a message: first a [`Header`], and then
//! `ExportShardResponse`s. Numbers are little-endian.

use std::io::{self, BufReader, Cursor, Read, Write};

use bytes::Bytes;
use prost::Message;
use ring::digest::{Context, SHA256, SHA256_OUTPUT_LEN};
use ringkeep_proto::checksum;
use ringkeep_proto::v1::{ExportShardResponse, User};

use super::encryption::{self, Decryptor, Encryptor, Key};
use super::place::{Archive, Sink};

const MAGIC: &[u8; 16] = b"ringkeep backup\n";
/// That of a file is its cluster's feature level. Version 2 has more kinds, and fields that expire.
const FORMAT_VERSION: u32 = 2;
/// A chunk, and then the largest value.
const MAX_FRAME_BYTES: u32 = 16 << 20;

#[derive(Clone, Message)]
pub struct Header {
    #[prost(fixed64, tag = "1")]
    pub cluster_id: u64,
    /// By the wall clock of the machine that took it.
    #[prost(fixed64, tag = "2")]
    pub taken_at_us: u64,
    #[prost(message, repeated, tag = "3")]
    pub users: Vec<User>,
    /// What a recovery may have lost, in words.
    #[prost(string, repeated, tag = "4")]
    pub caveats: Vec<String>,
}

pub struct Writer {
    sink: Sink,
    encryptor: Option<Encryptor>,
    mark: Mark,
}

/// A place in the file being written.
#[derive(Clone)]
pub struct Mark {
    pub offset: u64,
    digest: Context,
}

impl Writer {
    pub fn create(
        mut sink: Sink,
        key: Option<&Key>,
        header: &Header,
        feature_level: u32,
    ) -> io::Result<Self> {
        let encryptor = key.map(|key| Encryptor::start(key, &mut sink)).transpose()?;
        let mark = Mark { offset: 0, digest: Context::new(&SHA256) };
        let mut writer = Self { sink, encryptor, mark };
        writer.write(&[&MAGIC[..], &feature_level.max(1).to_le_bytes()].concat())?;
        writer.frame(header)?;
        Ok(writer)
    }

    /// An empty message is left out, since a length of 0 ends the frames.
    pub fn frame(&mut self, message: &impl Message) -> io::Result<()> {
        let data = checksum::encode(message);
        let length = (data.len() - checksum::BYTES) as u32;
        if length == 0 {
            return Ok(());
        }
        self.write(&length.to_le_bytes())?;
        self.write(&data)
    }

    pub fn mark(&self) -> Mark {
        self.mark.clone()
    }

    /// Returns false if what was written since cannot be taken back. Only a plain file's can.
    pub fn rewind(&mut self, to: &Mark) -> io::Result<bool> {
        let is_back = self.mark.offset == to.offset
            || self.encryptor.is_none() && self.sink.truncate(to.offset)?;
        self.mark = to.clone();
        Ok(is_back)
    }

    /// Only now does it take its name. Returns its size, without what encryption adds.
    pub fn finish(mut self) -> io::Result<u64> {
        self.write(&[0; 4])?;
        self.write(self.mark.digest.clone().finish().as_ref())?;
        self.encryptor.map_or(Ok(()), |encryptor| encryptor.finish(&mut self.sink))?;
        self.sink.publish().map(|()| self.mark.offset)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.mark.digest.update(bytes);
        self.mark.offset += bytes.len() as u64;
        match &mut self.encryptor {
            Some(encryptor) => encryptor.write(bytes, &mut self.sink),
            None => self.sink.write_all(bytes),
        }
    }
}

pub struct Reader {
    file: BufReader<Box<dyn Read>>,
    digest: Context,
    pub header: Header,
    /// Set once the whole file has been read, and found intact.
    pub checksum: Option<Bytes>,
}

pub(super) fn damaged(what: &str) -> io::Error {
    io::Error::other(format!("it is damaged: {what}"))
}

fn name_a_cut(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::UnexpectedEof { damaged("it is cut short") } else { error }
}

/// The backup's own bytes. One that should be encrypted and is not could be anyone's.
fn decrypted(archive: &Archive) -> io::Result<Box<dyn Read>> {
    let (mut file, mut magic) = (archive.place.open()?, Vec::new());
    file.by_ref().take(MAGIC.len() as u64).read_to_end(&mut magic)?;
    match &archive.key {
        Some(key) if magic == encryption::MAGIC => {
            Ok(Box::new(Decryptor::start(key, file).map_err(name_a_cut)?))
        }
        None if magic == encryption::MAGIC => {
            Err(io::Error::other("it is encrypted; give its key in --backup-key-file"))
        }
        Some(_) if magic == MAGIC => Err(io::Error::other(
            "it is not encrypted; if you trust it, leave out --backup-key-file",
        )),
        None if magic == MAGIC => Ok(Box::new(Cursor::new(magic).chain(file))),
        _ => Err(io::Error::other(
            "it does not start as one from `ringkeep backup` does; if it is compressed, unpack it, \
             and if it is JSON Lines, use `ringkeep import`",
        )),
    }
}

impl Reader {
    pub fn open(archive: &Archive) -> io::Result<Self> {
        let (file, digest) = (BufReader::new(decrypted(archive)?), Context::new(&SHA256));
        let mut reader = Self { file, digest, header: Header::default(), checksum: None };
        reader.take(MAGIC.len())?;
        match reader.number()? {
            1..=FORMAT_VERSION => {}
            found => {
                return Err(io::Error::other(format!(
                    "it is damaged, or of format {found}, and this release reads up to format {FORMAT_VERSION}"
                )));
            }
        }
        reader.header = reader.frame()?.ok_or_else(|| damaged("it has no header"))?;
        Ok(reader)
    }

    /// `None` at the end of an intact file.
    pub fn next(&mut self) -> io::Result<Option<ExportShardResponse>> {
        if let Some(chunk) = self.frame()? {
            return Ok(Some(chunk));
        }
        let expected = self.digest.clone().finish();
        let stated = self.take(SHA256_OUTPUT_LEN)?;
        if stated != expected.as_ref() {
            return Err(damaged("its checksum is wrong"));
        }
        if self.file.read(&mut [0])? > 0 {
            return Err(damaged("it goes on after its end"));
        }
        self.checksum = Some(stated);
        Ok(None)
    }

    fn frame<M: Message + Default>(&mut self) -> io::Result<Option<M>> {
        let length = match self.number()? {
            0 => return Ok(None),
            length @ ..=MAX_FRAME_BYTES => length,
            _ => return Err(damaged("a frame is too long")),
        };
        let message = checksum::decode(&self.take(checksum::BYTES + length as usize)?);
        message.map(Some).ok_or_else(|| damaged("a frame fails its checksum"))
    }

    fn number(&mut self) -> io::Result<u32> {
        Ok(bytes::Buf::get_u32_le(&mut self.take(4)?))
    }

    fn take(&mut self, count: usize) -> io::Result<Bytes> {
        let mut bytes = vec![0; count];
        self.file.read_exact(&mut bytes).map_err(name_a_cut)?;
        self.digest.update(&bytes);
        Ok(bytes.into())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::super::place::Place;
    use super::*;

    #[test]
    fn every_cut_and_every_flipped_byte_is_refused() {
        for key in [None, Some(Key::of("key"))] {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("backup");
            let archive = Archive { place: Place::File(path.clone()), key };
            let chunk = |revision| ExportShardResponse { revision, ..Default::default() };
            let (sink, header) =
                (archive.place.create().unwrap(), Header { cluster_id: 7, ..Default::default() });
            let mut writer = Writer::create(sink, archive.key.as_ref(), &header, 2).unwrap();
            writer.frame(&chunk(1)).unwrap();
            if archive.key.is_none() {
                let mark = writer.mark();
                writer.frame(&chunk(u64::MAX)).unwrap();
                assert!(writer.rewind(&mark).unwrap());
            }
            writer.frame(&chunk(2)).unwrap();
            writer.finish().unwrap();

            let whole = fs::read(&path).unwrap();
            let read = |bytes: &[u8]| -> io::Result<Vec<_>> {
                fs::write(&path, bytes)?;
                let mut reader = Reader::open(&archive)?;
                std::iter::from_fn(|| reader.next().transpose()).collect()
            };
            assert_eq!(read(&whole).unwrap(), [chunk(1), chunk(2)]);
            assert!(read(&[&whole[..], b"\n"].concat()).is_err());
            for at in 0..whole.len() {
                let mut flipped = whole.clone();
                flipped[at] ^= 1;
                assert!(read(&whole[..at]).is_err() && read(&flipped).is_err(), "byte {at}");
            }
        }
    }
}
