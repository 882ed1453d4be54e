//! The rules file. Every mistake in it is reported with its line.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use ringkeep_proto::limits::{
    BLOOM_ERROR_RATES, MAX_KEY_BYTES, MAX_REPEAT_AFTER_MS, MAX_TAG_BYTES,
};
use ringkeep_proto::v1::{GetRequest, Operation};
use serde::Deserialize;
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};
use toml::Spanned;

use crate::server::{Product, Server};
use crate::template::Template;

const MAX_FILE_BYTES: u64 = 1 << 20;
/// With `ringkeep_` before it, a name must fit PostgreSQL's 63 bytes.
const MAX_NAME_BYTES: usize = 54;
const NO_BREAK_SPACES: [char; 3] = ['\u{a0}', '\u{2007}', '\u{202f}'];

/// A database, and what each of its changes invalidates.
pub struct Rules {
    pub(crate) name: String,
    pub(crate) server: Server,
    /// The cache's namespace, if it is not the client's usual one.
    pub(crate) cache: Option<String>,
    /// A gap may delete by prefix even if that namespace is a store.
    pub(crate) allows_store: bool,
    pub(crate) all: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Key,
    Tag,
    Prefix,
}

pub struct Rule {
    pub line: usize,
    pub schema: String,
    pub table: String,
    /// Those that its templates name. A row image has a cell for each.
    pub columns: Vec<String>,
    pub templates: Vec<(Scope, Template)>,
    pub repeat_after: Duration,
    pub filter: Option<Filter>,
}

pub struct Filter {
    pub name: String,
    pub item: Template,
    pub error_rate: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FileFields {
    name: Spanned<String>,
    database: Spanned<String>,
    password_file: Option<Spanned<String>>,
    tls: Option<bool>,
    tls_ca: Option<Spanned<String>>,
    cache: Option<Spanned<String>>,
    #[serde(default)]
    allow_store: bool,
    #[serde(default)]
    rule: Vec<RuleFields>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleFields {
    table: Spanned<String>,
    #[serde(default)]
    keys: Vec<Spanned<String>>,
    #[serde(default)]
    tags: Vec<Spanned<String>>,
    #[serde(default)]
    prefixes: Vec<Spanned<String>>,
    repeat_after: Option<Spanned<String>>,
    filter: Option<FilterFields>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FilterFields {
    name: Spanned<String>,
    item: Spanned<String>,
    error_rate: Option<Spanned<f64>>,
}

/// Where in the text, and what.
type Mistake = (Range<usize>, String);

fn at<T, E: ToString>(field: &Spanned<T>) -> impl Fn(E) -> Mistake + use<T, E> {
    let span = field.span();
    move |what| (span.clone(), what.to_string())
}

fn ensure<T>(holds: bool, field: &Spanned<T>, what: &str) -> Result<(), Mistake> {
    if holds { Ok(()) } else { Err(at(field)(what)) }
}

fn line_of(text: &str, span: Range<usize>) -> usize {
    1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count()
}

/// Names what a copy from a page may have left on the line, which the parser only trips over.
fn explain(text: &str, (span, what): Mistake) -> String {
    let number = line_of(text, span);
    let line = text.trim_start_matches('\u{feff}').lines().nth(number - 1).unwrap_or_default();
    let what = if ["```", "~~~"].into_iter().any(|fence| line.trim_start().starts_with(fence)) {
        "this is a Markdown code fence; keep only the lines between the fences".into()
    } else if line.contains(NO_BREAK_SPACES) {
        format!("this line has a no-break space, which looks like a plain one; retype it ({what})")
    } else {
        what
    };
    format!("line {number}: {what}")
}

fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("{} is past the limit of 1 MiB", path.display()));
    }
    String::from_utf8(bytes).map_err(|_| format!("{} is not UTF-8 text", path.display()))
}

impl Rules {
    /// Paths in the file start at its directory.
    pub fn load(path: &Path) -> Result<Self, String> {
        Self::parse(&read_text(path)?, path.parent().unwrap_or(path))
            .map_err(|why| format!("{}, {why}", path.display()))
    }

    pub(crate) fn parse(text: &str, directory: &Path) -> Result<Self, String> {
        // The parser's own report would quote the line, which may hold a password.
        let fields = toml::from_str(text).map_err(|error: toml::de::Error| {
            (error.span().unwrap_or_default(), error.message().to_owned())
        });
        fields
            .and_then(|fields| Self::from_fields(fields, text, directory))
            .map_err(|mistake| explain(text, mistake))
    }

    fn from_fields(fields: FileFields, text: &str, directory: &Path) -> Result<Self, Mistake> {
        let name = fields.name.get_ref().clone();
        let is_plain = name.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        let what = "a name is 1 to 54 small letters, digits and underscores";
        ensure(is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()), &fields.name, what)?;

        let mut server = Server::parse(fields.database.get_ref()).map_err(at(&fields.database))?;
        let read = |file: &Spanned<String>| {
            let path = directory.join(file.get_ref());
            read_text(&path).map(|text| (path, text)).map_err(at(file))
        };
        if let Some(file) = &fields.password_file {
            server.password = read(file)?.1.trim_start_matches('\u{feff}').trim().into();
            let is_line =
                !server.password.is_empty() && !server.password.contains(char::is_control);
            ensure(is_line, file, "the password's file must hold one line of text")?;
        }
        server.uses_tls = fields.tls.unwrap_or(server.uses_tls || fields.tls_ca.is_some());
        if let Some(file) = &fields.tls_ca {
            ensure(server.uses_tls, file, "tls_ca is set, but tls is false")?;
            let (path, pem) = read(file)?;
            // The databases' clients read the file themselves, and skip a certificate after a mark.
            let what = "the authority's file starts with a byte-order mark; save it as ASCII";
            ensure(!pem.starts_with('\u{feff}'), file, what)?;
            let what = "the authority's file holds no certificate as PEM text";
            ensure(CertificateDer::from_pem_slice(pem.as_bytes()).is_ok(), file, what)?;
            server.tls_ca = Some(path);
        }
        if let Some(cache) = &fields.cache {
            let get = GetRequest { namespace: cache.get_ref().clone(), ..Default::default() };
            ensure(!get.namespace.is_empty(), cache, "the cache's namespace must not be empty")?;
            Operation::from(get).validate().map_err(at(cache))?;
        }

        let mut all: Vec<Rule> = Vec::new();
        for rule in fields.rule {
            if let Some(FilterFields { name, .. }) = &rule.filter {
                let mut others = all.iter().filter_map(|rule| rule.filter.as_ref());
                let is_own = others.all(|other| other.name != *name.get_ref());
                ensure(is_own, name, "another rule has this filter; give each its own")?;
            }
            all.push(Rule::from_fields(rule, text, &server)?);
        }
        ensure(!all.is_empty(), &fields.name, "there is no [[rule]]")?;
        let cache = fields.cache.map(Spanned::into_inner);
        Ok(Self { name, server, cache, allows_store: fields.allow_store, all })
    }

    /// Of its position, its lock and its status.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl Rule {
    fn from_fields(fields: RuleFields, text: &str, server: &Server) -> Result<Self, Mistake> {
        let usual = if server.product == Product::Postgres { "public" } else { &server.database };
        let name = fields.table.get_ref();
        let (schema, table) = name.split_once('.').unwrap_or((usual, name));
        ensure(
            !schema.is_empty() && !table.is_empty(),
            &fields.table,
            "write TABLE or SCHEMA.TABLE",
        )?;

        let (mut columns, mut templates) = (Vec::new(), Vec::new());
        let mut parse = |text: &Spanned<String>, most| {
            let template = Template::parse(text.get_ref(), &mut columns).map_err(at(text))?;
            ensure(
                template.head.len() <= most,
                text,
                &format!("this is past the limit of {most} bytes"),
            )?;
            Ok(template)
        };
        for (scope, texts, most) in [
            (Scope::Key, &fields.keys, MAX_KEY_BYTES),
            (Scope::Tag, &fields.tags, MAX_TAG_BYTES),
            (Scope::Prefix, &fields.prefixes, MAX_KEY_BYTES),
        ] {
            for text in texts {
                templates.push((scope, parse(text, most)?));
            }
        }
        let filter = fields.filter.map(|FilterFields { name, item, error_rate }| {
            ensure(
                (1..=MAX_KEY_BYTES).contains(&name.get_ref().len()),
                &name,
                "a filter's name has 1 to 8,192 bytes",
            )?;
            if let Some(rate) = &error_rate {
                let what = "an error rate is a share from 1e-9 to 0.5, such as 0.01";
                ensure(BLOOM_ERROR_RATES.contains(rate.get_ref()), rate, what)?;
            }
            let (template, error_rate) =
                (parse(&item, MAX_KEY_BYTES)?, error_rate.map_or(0.01, Spanned::into_inner));
            ensure(
                template.has_columns(),
                &item,
                "an item must name a column, as product:{id} does",
            )?;
            Ok(Filter { name: name.into_inner(), item: template, error_rate })
        });
        let filter = filter.transpose()?;
        let what = "the rule does nothing; give it keys, tags, prefixes or a filter";
        ensure(!templates.is_empty() || filter.is_some(), &fields.table, what)?;

        let mut repeat_after = Duration::ZERO;
        if let Some(delay) = &fields.repeat_after {
            let explain = |error| at(delay)(format!("{error}; write a delay such as \"2s\""));
            repeat_after = humantime::parse_duration(delay.get_ref()).map_err(explain)?;
            ensure(
                repeat_after.as_millis() <= MAX_REPEAT_AFTER_MS.into(),
                delay,
                "a delay is at most 24h",
            )?;
        }
        let line = line_of(text, fields.table.span());
        Ok(Self {
            line,
            schema: schema.into(),
            table: table.into(),
            columns,
            templates,
            repeat_after,
            filter,
        })
    }

    /// Changes whenever what the rule invalidates does.
    pub fn summary(&self) -> String {
        let templates =
            self.templates.iter().map(|(scope, template)| format!(" {scope:?}={template}"));
        let filter =
            self.filter.iter().map(|f| format!(" Filter={},{},{}", f.name, f.item, f.error_rate));
        format!("{}.{}{}", self.schema, self.table, String::from_iter(templates.chain(filter)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: &str = "name = 'shop'\ndatabase = 'mysql://me:s%40cret@[::1]/shop'\n";

    #[test]
    fn marks_and_line_ends_change_nothing() {
        let text = format!("\u{feff}{HEAD}[[rule]]\ntable = 'a'\nkeys = ['a:{{id}}']")
            .replace('\n', "\r\n");
        let Rules { server, all, .. } = Rules::parse(&text, "".as_ref()).unwrap();
        assert_eq!(
            (&server.host[..], &server.password[..], server.uses_tls),
            ("::1", "s@cret", false)
        );
        assert_eq!((all[0].line, all[0].summary()), (4, "shop.a Key=a:{id}".into()));
    }

    #[test]
    fn a_named_file_that_cannot_serve_is_refused_with_the_cause() {
        let directory = tempfile::tempdir().unwrap();
        let pem = "-----BEGIN CERTIFICATE-----\r\nAAAA\r\n-----END CERTIFICATE-----\r\n";
        let parse = |field: &str, bytes: &[u8]| {
            std::fs::write(directory.path().join("f"), bytes).unwrap();
            let text = format!("{HEAD}{field} = 'f'\n[[rule]]\ntable = 'a'\nkeys = ['a']");
            Rules::parse(&text, directory.path())
        };
        assert!(parse("tls_ca", pem.as_bytes()).unwrap().server.uses_tls);
        let marked = parse("password_file", "\u{feff}pw\r\n".as_bytes());
        assert_eq!(marked.unwrap().server.password, "pw");
        for (field, bytes, cause) in [
            ("tls_ca", format!("\u{feff}{pem}{pem}").as_bytes(), "byte-order mark"),
            ("tls_ca", b"", "no certificate"),
            ("tls_ca", b"\x30\x82", "not UTF-8 text"),
            ("password_file", b"\n", "one line"),
            ("password_file", b"a\r\nb", "one line"),
            ("password_file", "é".repeat(1 << 20).as_bytes(), "past the limit"),
        ] {
            let error = parse(field, bytes).err().unwrap();
            assert!(error.starts_with("line 3: ") && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_mistake_is_reported_with_its_line_and_no_password() {
        let rule = |rest| format!("{HEAD}[[rule]]\ntable = 'a'\n{rest}");
        for (text, line, cause) in [
            (rule(""), 4, "does nothing"),
            (rule("key = ['a']"), 5, "unknown field `key`"),
            (rule("keys = 'a'"), 5, "expected a sequence"),
            (rule("keys = [\n'a',\n'a:{id']"), 7, "lone brace"),
            (rule("keys = ['a']\nrepeat_after = '2'"), 6, "such as"),
            (rule("filter = { name = 'f', item = 'a' }"), 5, "must name a column"),
            (rule("filter = { name = 'f', item = '{a}', error_rate = nan }"), 5, "share"),
            (HEAD.into(), 1, "no [[rule]]"),
            (HEAD.replace("'shop'", "'a b'"), 1, "small letters"),
            (HEAD.replace("/shop'", "/shop"), 2, ""),
            (HEAD.replace("/shop", "/shop?sslmode=require"), 2, "tls_ca"),
            (format!("{HEAD}password_file = 'nowhere'"), 3, "nowhere"),
            (format!("{HEAD}password_file = '/dev/zero'"), 3, "past the limit of 1 MiB"),
            (rule("\u{a0}\u{a0}keys = ['a']"), 5, "no-break space"),
            (rule("keys =\u{a0}['a']"), 5, "no-break space"),
            (HEAD.replace("database =", "database\u{202f}="), 2, "no-break space"),
            (HEAD.replace("'shop'", "'shop\u{a0}'"), 1, "no-break space"),
            (format!("\u{feff}```toml\n{}", rule("keys = ['a']\n```\n")), 1, "code fence"),
            (rule("keys = ['a']\n```\n"), 6, "code fence"),
        ] {
            let error = Rules::parse(&text, "".as_ref()).err().unwrap();
            assert!(
                error.starts_with(&format!("line {line}: ")) && error.contains(cause),
                "{error}"
            );
            assert!(!error.contains("cret"), "{error}");
        }
    }
}
