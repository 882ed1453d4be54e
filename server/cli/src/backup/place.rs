//! Where a backup is: in a file, on a standard stream, or in an S3 bucket.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use super::encryption::Key;
use super::s3::{Bucket, Upload};
use crate::args::Encryption;
use crate::failure::{Failure, Result};
use crate::parse;
use crate::settings::Settings;
use crate::staged_file::{STAGED_PREFIX, StagedFile};

pub enum Place {
    File(PathBuf),
    Standard,
    /// What came on standard input, so that it can be read twice.
    Spooled(File),
    Object(Box<Bucket>, String),
}

/// A backup's place, and its key if it is encrypted.
pub struct Archive {
    pub place: Place,
    pub key: Option<Key>,
}

impl Archive {
    /// `name` is a file, `-`, or an S3 URL. It may stand for a folder of backups.
    pub fn named(name: &Path, encryption: Encryption, settings: &Settings) -> Result<Self> {
        let key_file = settings.get("backup_key_file", encryption.backup_key_file, parse::path)?;
        let key = key_file.as_deref().map(Key::load).transpose()?;
        let place = match name.to_str().and_then(|name| name.split_once("://")) {
            None if name == Path::new("-") => Place::Standard,
            None => Place::File(name.into()),
            Some(("s3", rest)) if !rest.contains(['@', '?']) => {
                let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
                let unusable = |error| Failure::usage(format!("cannot use {name:?}: {error}"));
                Place::Object(Bucket::named(bucket).map_err(unusable)?.into(), key.into())
            }
            // Not the URL, which may hold a password.
            Some(_) => {
                return Err(Failure::usage(
                    "a backup's URL is s3://BUCKET/NAME; give the server in AWS_ENDPOINT_URL, and \
                     the credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
                ));
            }
        };
        Ok(Self { place, key })
    }

    /// Of a folder.
    pub fn child(&self, name: &str) -> Self {
        let place = match &self.place {
            Place::Object(bucket, folder) => Place::Object(bucket.clone(), in_folder(folder, name)),
            Place::File(folder) => Place::File(folder.join(name)),
            Place::Standard | Place::Spooled(_) => Place::Standard,
        };
        Self { place, key: self.key.clone() }
    }

    /// For a failure to write it.
    pub fn unchanged(&self, failure: Failure) -> Failure {
        match self.place {
            Place::Standard => failure.and("What was written is no whole backup."),
            _ => failure.and(format!("{self} is unchanged.")),
        }
    }
}

impl fmt::Display for Archive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::File(path) => write!(f, "{path:?}"),
            Place::Standard | Place::Spooled(_) => f.write_str("\"-\""),
            Place::Object(bucket, key) => {
                write!(f, "{:?}", format!("s3://{}/{key}", bucket.name()))
            }
        }
    }
}

fn in_folder(folder: &str, name: &str) -> String {
    match folder.trim_end_matches('/') {
        "" => name.into(),
        folder => format!("{folder}/{name}"),
    }
}

fn object_key(key: &str) -> io::Result<&str> {
    match key.is_empty() || key.ends_with('/') {
        true => Err(io::Error::other("it names a folder; add the backup's name")),
        false => Ok(key),
    }
}

impl Place {
    pub fn create(&self) -> io::Result<Sink> {
        match self {
            Self::File(path) if fs::metadata(path).is_ok_and(|found| !found.is_file()) => {
                Err(io::Error::other("it is not a regular file"))
            }
            Self::File(path) => StagedFile::beside(path).map(Sink::File),
            Self::Object(bucket, key) => Ok(Sink::Upload(bucket.upload(object_key(key)?)?.into())),
            _ if io::stdout().is_terminal() => Err(io::Error::other("it is a terminal")),
            _ => Ok(Sink::Stream(io::stdout().as_fd().try_clone_to_owned()?.into())),
        }
    }

    pub fn open(&self) -> io::Result<Box<dyn Read>> {
        Ok(match self {
            Self::File(path) if !fs::metadata(path)?.is_file() => {
                return Err(io::Error::other("it is not a regular file; for a pipe, use -"));
            }
            Self::File(path) => Box::new(File::open(path)?),
            Self::Standard if io::stdin().is_terminal() => {
                return Err(io::Error::other("it is a terminal"));
            }
            Self::Standard => Box::new(io::stdin()),
            Self::Spooled(file) => {
                let mut file = file.try_clone()?;
                file.rewind()?;
                Box::new(file)
            }
            Self::Object(bucket, key) => Box::new(bucket.download(object_key(key)?)),
        })
    }

    pub fn make_rereadable(&mut self) -> io::Result<()> {
        if let Self::Standard = self {
            let mut file = tempfile::tempfile()?;
            io::copy(&mut self.open()?, &mut file)?;
            *self = Self::Spooled(file);
        }
        Ok(())
    }

    /// The names in a folder that start so, in order.
    pub fn list(&self, prefix: &str) -> io::Result<Vec<String>> {
        let mut names = match self {
            Self::Object(bucket, folder) => {
                let (keys, before) =
                    (bucket.list(&in_folder(folder, prefix))?, in_folder(folder, ""));
                keys.iter().filter_map(|key| Some(key.strip_prefix(&before)?.into())).collect()
            }
            Self::File(folder) => fs::read_dir(folder)?
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
                .collect::<io::Result<Vec<_>>>()?,
            Self::Standard | Self::Spooled(_) => Vec::new(),
        };
        names.retain(|name| name.starts_with(prefix));
        names.sort();
        Ok(names)
    }

    /// What is gone already is no error.
    pub fn delete(&self) -> io::Result<()> {
        match self {
            Self::Object(bucket, key) => bucket.delete(key),
            Self::File(path) if path.try_exists()? => fs::remove_file(path),
            _ => Ok(()),
        }
    }

    /// Removes what a writer that died has left, by its [`Sink::id`].
    pub fn abandon(&self, id: &str) -> io::Result<()> {
        match self {
            Self::Object(bucket, key) => bucket.abort(key, id),
            Self::File(path) if id.starts_with(STAGED_PREFIX) && !id.contains('/') => {
                Self::File(path.with_file_name(id)).delete()
            }
            _ => Ok(()),
        }
    }
}

/// But for a stream, it takes its name only when it is published.
pub enum Sink {
    File(StagedFile),
    Stream(File),
    Upload(Box<Upload>),
}

impl Sink {
    pub fn id(&self) -> String {
        match self {
            Self::File(staged) => {
                staged.file.path().file_name().unwrap_or_default().display().to_string()
            }
            Self::Stream(_) => String::new(),
            Self::Upload(upload) => upload.id.clone(),
        }
    }

    /// Returns false if it cannot take back what it was given.
    pub fn truncate(&mut self, length: u64) -> io::Result<bool> {
        let Self::File(staged) = self else { return Ok(false) };
        staged.file.as_file().set_len(length)?;
        staged.file.as_file().seek(SeekFrom::Start(length)).map(|_| true)
    }

    pub fn publish(self) -> io::Result<()> {
        match self {
            Self::File(staged) => staged.publish(),
            Self::Stream(_) => Ok(()),
            Self::Upload(upload) => upload.complete(),
        }
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::File(staged) => staged.file.as_file().write(bytes),
            Self::Stream(file) => file.write(bytes),
            Self::Upload(upload) => upload.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
