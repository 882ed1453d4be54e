//! Settings: a flag beats a `RINGKEEP_*` variable, which beats the `--config` file.
//!
//! All three go through one parser, and an error says where the bad text came from.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use crate::failure::{Failure, Result};
use crate::parse::{self, Parsed};

pub const VARIABLE_PREFIX: &str = "RINGKEEP_";

/// As a file spells them.
const NAMES: [&str; 38] = [
    "endpoints",
    "namespace",
    "timeout",
    "data_dir",
    "listen",
    "advertise",
    "peers",
    "shards",
    "replicas",
    "self_repair",
    "scrub",
    "backup_to",
    "backup_every",
    "backup_keep",
    "backup_key_file",
    "engine",
    "memory",
    "cores",
    "zone",
    "weight",
    "strict_reads",
    "cluster_id",
    "feature_level",
    "log_level",
    "log_format",
    "http_listen",
    "resp_listen",
    "resp_advertise",
    "resp_cluster_port",
    "insecure",
    "max_connections",
    "move_rate",
    "slow_after",
    "tls_dir",
    "user",
    "password",
    "password_file",
    "via_proxy",
];

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Settings(BTreeMap<String, Setting>);

struct Setting {
    text: String,
    origin: String,
}

impl Settings {
    pub fn load(config: Option<PathBuf>) -> Result<Self> {
        let variables = Self::from_variables(std::env::vars_os())?;
        let Some(path) = variables.get("config", config, parse::path)? else {
            return Ok(variables);
        };
        let text = read_text(&path).map_err(|error| {
            let path = path.display();
            Failure::usage(format!("cannot read {path}: {error}; give --config a UTF-8 TOML file"))
        })?;
        let file = Self::from_toml(&path.display().to_string(), &text)?;
        Ok(file.under(variables))
    }

    fn under(mut self, stronger: Self) -> Self {
        // The two are ways to give one thing.
        if stronger.0.contains_key("password_file") {
            self.0.remove("password");
        }
        self.0.extend(stronger.0);
        self
    }

    /// The flag's value if it was given, and otherwise the setting's.
    pub fn get<T>(
        &self,
        name: &str,
        flag: Option<T>,
        parse: fn(&str) -> Parsed<T>,
    ) -> Result<Option<T>> {
        let (None, Some(Setting { text, origin })) = (&flag, self.0.get(name)) else {
            return Ok(flag);
        };
        let refuse = |why| Failure::usage(format!("invalid value {text:?} for {origin}: {why}"));
        parse(text).map(Some).map_err(refuse)
    }

    pub fn require<T>(
        &self,
        name: &str,
        flag: Option<T>,
        parse: fn(&str) -> Parsed<T>,
    ) -> Result<T> {
        self.get(name, flag, parse)?.ok_or_else(|| {
            Failure::usage(format!(
                "--{} is required; give it, or set {}, or put {name} in a --config file",
                name.replace('_', "-"),
                variable(name)
            ))
        })
    }

    fn from_variables(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Self> {
        let mut settings = Self::default();
        for (key, value) in variables.filter(|(_, value)| !value.is_empty()) {
            let Some(suffix) = key.to_str().and_then(|key| key.strip_prefix(VARIABLE_PREFIX))
            else {
                continue;
            };
            let (name, origin) =
                (suffix.to_ascii_lowercase(), format!("{VARIABLE_PREFIX}{suffix}"));
            let (distance, nearest) = nearest(&name, NAMES.into_iter().chain(["config"]));
            if distance == 0 {
                let text = value.into_string().map_err(|_| {
                    Failure::usage(format!("{origin} is not UTF-8; use the flag instead"))
                })?;
                settings.0.insert(name, Setting { text, origin });
            } else if distance <= nearest.len() / 4 {
                // Only a near miss is refused. Others set such variables too: Kubernetes sets
                // RINGKEEP_PORT for a service of that name.
                let meant = variable(nearest);
                return Err(Failure::usage(format!(
                    "the variable {origin} is not a setting; did you mean {meant}?"
                )));
            }
        }
        Ok(settings)
    }

    fn from_toml(path: &str, text: &str) -> Result<Self> {
        let mut settings = Self::default();
        for (key, value) in parse_toml::<Table>(path, text).map_err(Failure::usage)? {
            let name = key.replace('-', "_");
            let refuse = |why: &str| Err(Failure::usage(format!("{key:?} in {path} {why}")));
            if value.is_table() {
                return refuse("is a section; write the settings at the top level");
            }
            if !NAMES.contains(&name.as_str()) {
                let (distance, meant) = nearest(&name.to_ascii_lowercase(), NAMES.into_iter());
                return refuse(&if distance <= meant.len() / 2 {
                    format!("is not a setting; did you mean {meant:?}?")
                } else {
                    format!("is not a setting; those are {}", NAMES.join(", "))
                });
            }
            let text = match &value {
                Value::Array(items) if name == "endpoints" || name == "peers" => {
                    items.iter().map(scalar).collect::<Option<Vec<_>>>().map(|all| all.join(","))
                }
                value => scalar(value),
            };
            let Some(text) = text else {
                return refuse("must be a string, a whole number, true or false");
            };
            let origin = format!("{key} in {path}");
            if settings.0.insert(name, Setting { text, origin }).is_some() {
                return refuse("is set twice; remove one");
            }
        }
        Ok(settings)
    }
}

/// Reads a small UTF-8 file.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    io::read_to_string(&bytes[..])
}

/// One line, without the mark and the white space that an editor may add around it.
pub fn read_password(from: impl Read) -> io::Result<String> {
    let text = io::read_to_string(from.take(MAX_FILE_BYTES))?;
    let password = text.trim_start_matches('\u{feff}').trim();
    if password.is_empty() {
        return Err(io::Error::other("it is empty"));
    }
    if password.contains(char::is_control) {
        return Err(io::Error::other("it must be one line of UTF-8 text"));
    }
    Ok(password.into())
}

pub fn parse_toml<T: serde::de::DeserializeOwned>(path: &str, text: &str) -> Parsed<T> {
    toml::from_str(text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        let line = 1 + text.bytes().take(start).filter(|&byte| byte == b'\n').count();
        // What a copy from a web page leaves behind, and the parser only trips over.
        let written = text.lines().nth(line - 1).unwrap_or_default().trim_start_matches('\u{feff}');
        let cause = if written.starts_with("```") {
            "this is a Markdown code fence; keep only the lines between the fences".into()
        } else if written.contains('\u{a0}') {
            "it has a no-break space, which looks like a plain one; type the line again".into()
        } else {
            format!("{}; write lines such as name = \"value\"", error.message())
        };
        format!("{path}, line {line}: {cause}")
    })
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Integer(number) => Some(number.to_string()),
        Value::Boolean(truth) => Some(truth.to_string()),
        _ => None,
    }
}

fn variable(name: &str) -> String {
    format!("{VARIABLE_PREFIX}{}", name.to_ascii_uppercase())
}

/// The known name that takes the fewest edits to reach, and how many.
fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> (usize, &'a str) {
    known.map(|known| (strsim::osa_distance(name, known), known)).min().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(key: &str, value: &str) -> Result<Settings> {
        Settings::from_variables([(key.into(), value.into())].into_iter())
    }

    #[test]
    fn a_file_from_windows_reads_like_a_clean_one() {
        let text = "\u{feff}weight = 2\r\n\r\nendpoints = [\"a:1\", \"b:2\"]\r\ndata-dir = 'd'\r\n";
        let file = Settings::from_toml("f", text).unwrap();
        assert_eq!(file.get("weight", None, parse::weight).unwrap(), Some(2));
        assert_eq!(file.get("weight", Some(3), parse::weight).unwrap(), Some(3));
        assert_eq!(file.require("endpoints", None, parse::endpoints).unwrap().0, ["a:1", "b:2"]);
        assert_eq!(file.require("data_dir", None, parse::path).unwrap(), Path::new("d"));
    }

    #[test]
    fn a_bad_file_is_refused_with_a_remedy() {
        for (text, expected) in [
            ("memroy = '1GiB'", "did you mean \"memory\""),
            ("DataDir = 'd'", "did you mean \"data_dir\""),
            ("colour = 1", "those are endpoints"),
            ("[server]\nzone = 'a'", "top level"),
            ("zone = ['a']", "must be a string"),
            ("data_dir = 'a'\ndata-dir = 'b'", "set twice"),
            ("\n\nzone = a", "f, line 3"),
            ("```toml\nzone = 'a'\n```", "line 1: this is a Markdown code fence"),
            ("\nzone =\u{a0}'a'", "line 2: it has a no-break space"),
        ] {
            let message = Settings::from_toml("f", text).err().unwrap().message;
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn a_variable_for_the_password_file_outranks_a_password_in_the_file() {
        let password = |variable| {
            let file = Settings::from_toml("f", "password = 'old'").unwrap();
            file.under(variables(variable, "p").unwrap())
                .get("password", None, parse::text)
                .unwrap()
        };
        assert_eq!(password("RINGKEEP_PASSWORD_FILE"), None);
        assert_eq!(password("RINGKEEP_USER").as_deref(), Some("old"));
    }

    #[test]
    fn only_a_near_miss_among_variables_is_refused() {
        let message = variables("RINGKEEP_ENDPOINT", "a:1").err().unwrap().message;
        assert!(message.contains("did you mean RINGKEEP_ENDPOINTS"), "{message}");
        for other in ["RINGKEEP_PORT", "RINGKEEP_FENCING_TOKEN", "RINGKEEP_NODE", "ZONE"] {
            assert!(variables(other, "1").unwrap().0.is_empty());
        }
        assert!(variables("RINGKEEP_ZONE", "").unwrap().0.is_empty());
        let error = variables("RINGKEEP_WEIGHT", "0").unwrap().get("weight", None, parse::weight);
        assert!(error.unwrap_err().message.contains("for RINGKEEP_WEIGHT"));
    }
}
