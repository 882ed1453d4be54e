//! `FUNCTION`. All libraries are one value in the cluster, so they survive restarts, are in backups, and
//! change as one. Each node keeps them loaded, and checks that value's version before each use.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ringkeep_commands::families::keyspace::check_flush_mode;
use ringkeep_commands::glob::Glob;
use ringkeep_commands::reply::{OK, Reply};
use ringkeep_commands::script::functions::{Function, Library};
use ringkeep_commands::table::{self, Command};
use ringkeep_proto::collection::{pack, unpack};
use ringkeep_proto::v1::{self, Level};
use ringkeep_routing::commit::Shards;
use ringkeep_routing::panics::{Panicked, contain};
use ringkeep_routing::router::{PATIENCE, Patience};

use crate::Shared;
use crate::call::{Answer, Call, Stop, error, quote, syntax_error, unknown_option, word};
use crate::context::ClientContext;

/// Changing them needs the right to write here, since they run with their callers' rights.
const NAMESPACE: &str = "_functions";
/// Its value is each library's name and code, packed. So is a dump, after [`DUMP_PREFIX`].
const KEY: &str = "libraries";
const DUMP_PREFIX: &[u8] = b"ringkeep functions 1\n";

#[derive(Default)]
pub struct Functions(Mutex<Arc<Loaded>>);

#[derive(Default)]
pub struct Loaded {
    version: u64,
    libraries: Libraries,
}

type Libraries = BTreeMap<Bytes, Arc<Library>>;

impl Functions {
    fn loaded(&self) -> Arc<Loaded> {
        crate::lock(&self.0).clone()
    }

    /// A function's library, and the command that lets it do only what it has declared.
    pub fn find(
        &self,
        name: &[u8],
        called_by: &'static Command,
    ) -> Option<(Bytes, &'static Command)> {
        let loaded = self.loaded();
        let found = loaded.libraries.values().find_map(|library| {
            let function =
                library.functions.iter().find(|one| one.name.eq_ignore_ascii_case(name))?;
            Some((library.code.clone(), function.only_reads()))
        });
        let (code, only_reads) = found?;
        Some((code, if only_reads { table::find(b"fcall_ro")? } else { called_by }))
    }
}

async fn send<T: TryFrom<v1::Outcome, Error = v1::Error>>(
    shared: &Shared,
    request: impl Into<v1::Operation>,
) -> Answer<T> {
    let client = shared.host.client()?;
    let client = client.with_patience(Some(Patience::until(client.now() + PATIENCE)));
    Ok(client.forward(request.into()).await.try_into()?)
}

async fn load(shared: &Shared, code: Bytes) -> Answer<Arc<Library>> {
    let loaded = shared.on_thread(move || contain(|| Library::load(code))).await?;
    loaded.map_err(Panicked::refusal)?.map(Arc::new)
}

async fn load_all(shared: &Shared, packed: &[u8], known: &Libraries) -> Answer<Libraries> {
    let (all, mut libraries) = (Vec::from_iter(unpack(packed)), Libraries::new());
    for (name, code) in all {
        let library = match known.get(name).filter(|library| library.code == code) {
            Some(library) => library.clone(),
            None => load(shared, Bytes::copy_from_slice(code)).await?,
        };
        libraries.insert(library.name.clone(), library);
    }
    Ok(libraries)
}

fn packed(libraries: &Libraries) -> Vec<u8> {
    let mut packed = Vec::new();
    libraries.values().for_each(|library| pack(&mut packed, &library.name, &library.code));
    packed
}

/// The libraries as they are now.
pub async fn refresh(shared: &Shared) -> Answer<Arc<Loaded>> {
    let get = async |omit_value| {
        let get = v1::GetRequest {
            namespace: NAMESPACE.into(),
            key: KEY.into(),
            omit_value,
            consistency: 0,
        };
        send::<v1::GetResponse>(shared, get).await.map(|got| got.record.unwrap_or_default())
    };
    let known = shared.functions.loaded();
    if get(true).await?.version == known.version {
        return Ok(known);
    }
    let v1::Record { version, value, .. } = get(false).await?;
    let loaded =
        Arc::new(Loaded { version, libraries: load_all(shared, &value, &known.libraries).await? });
    let mut kept = crate::lock(&shared.functions.0);
    // Another connection may have loaded a later one meanwhile.
    if version > kept.version || Arc::ptr_eq(&kept, &known) {
        *kept = loaded.clone();
    }
    Ok(loaded)
}

/// Stores what `edit` makes of the libraries, unless another node was first.
async fn change(call: &Call, edit: impl Fn(&mut Libraries) -> Answer<()>) -> Answer {
    call.origin.permit(Level::Write, NAMESPACE)?;
    loop {
        let Loaded { version, libraries } = &*refresh(&call.origin.shared).await?;
        let mut libraries = libraries.clone();
        edit(&mut libraries)?;
        let all = libraries.values().flat_map(|library| &library.functions);
        let mut names: Vec<_> = all.map(|function| function.name.to_ascii_lowercase()).collect();
        names.sort_unstable();
        if let Some(twice) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(error(format_args!("Function {} already exists", quote(&twice[0]))));
        }
        let put = v1::PutRequest {
            namespace: NAMESPACE.into(),
            key: KEY.into(),
            value: packed(&libraries).into(),
            condition: Some(v1::Condition::version(*version)),
            ..Default::default()
        };
        if call.send::<v1::PutResponse>(put).await?.applied {
            return Ok(OK);
        }
    }
}

fn add(libraries: &mut Libraries, library: &Arc<Library>, replaces: bool) -> Answer<()> {
    match libraries.insert(library.name.clone(), library.clone()) {
        Some(_) if !replaces => {
            Err(error(format_args!("Library '{}' already exists", quote(&library.name))))
        }
        _ => Ok(()),
    }
}

pub fn function(_: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let shared = &call.origin.shared;
        match (&word(&call.args[1])[..], &call.args[2..]) {
            (b"LOAD", [options @ .., code]) => {
                options
                    .iter()
                    .find(|one| word(one) != b"REPLACE")
                    .map_or(Ok(()), |other| Err(unknown_option(other)))?;
                call.origin.permit(Level::Write, NAMESPACE)?;
                let library = load(shared, Bytes::copy_from_slice(code)).await?;
                change(&call, |all| add(all, &library, !options.is_empty())).await?;
                Ok(library.name.clone().into())
            }
            (b"DELETE", [name]) => {
                change(&call, |all| {
                    all.remove(name).map(drop).ok_or_else(|| error("Library not found"))
                })
                .await
            }
            (b"FLUSH", options) => {
                check_flush_mode(options)?;
                call.origin.permit(Level::Write, NAMESPACE)?;
                // It loads nothing, so it also gets rid of a library that will not load.
                let (namespace, key) = (NAMESPACE.into(), KEY.into());
                call.send::<v1::PutResponse>(v1::PutRequest {
                    namespace,
                    key,
                    ..Default::default()
                })
                .await?;
                Ok(OK)
            }
            (b"LIST", options) => list(&refresh(shared).await?.libraries, options),
            (b"DUMP", []) => Ok(Reply::Bulk(
                [DUMP_PREFIX, &packed(&refresh(shared).await?.libraries)].concat().into(),
            )),
            (b"RESTORE", [payload, policy @ ..]) => restore(&call, payload, policy).await,
            (b"STATS", []) => Ok(stats(&refresh(shared).await?.libraries)),
            (b"KILL", []) => {
                Err(Stop::Refused("NOTBUSY Each function is stopped by itself after 2 s.".into()))
            }
            _ => Err(call.unknown_subcommand()),
        }
    })
}

async fn restore(call: &Call, payload: &[u8], policy: &[Bytes]) -> Answer {
    let policy = match policy {
        [] => b"APPEND".to_vec(),
        [policy] if matches!(&word(policy)[..], b"APPEND" | b"FLUSH" | b"REPLACE") => word(policy),
        _ => return Err(syntax_error()),
    };
    let foreign = || {
        error(
            "the payload is not from Ringkeep's FUNCTION DUMP; load each library with FUNCTION LOAD",
        )
    };
    let dumped = payload.strip_prefix(DUMP_PREFIX).ok_or_else(foreign)?;
    call.origin.permit(Level::Write, NAMESPACE)?;
    let given = load_all(&call.origin.shared, dumped, &Libraries::new()).await?;
    if packed(&given) != dumped {
        return Err(foreign());
    }
    let edit = |all: &mut Libraries| {
        all.retain(|_, _| policy != b"FLUSH");
        given.values().try_for_each(|library| add(all, library, policy == b"REPLACE"))
    };
    change(call, edit).await
}

fn list(libraries: &Libraries, options: &[Bytes]) -> Answer {
    let (mut pattern, mut with_code, mut options) = (None, false, options.iter());
    while let Some(option) = options.next() {
        match &word(option)[..] {
            b"WITHCODE" => with_code = true,
            b"LIBRARYNAME" => pattern = Some(Glob::new(options.next().ok_or_else(syntax_error)?)?),
            _ => return Err(unknown_option(option)),
        }
    }
    let function = |Function { name, description, flags }: &Function| {
        let flags = Reply::Set(flags.iter().cloned().map(Reply::Status).collect());
        Reply::map([
            ("name", name.clone().into()),
            ("description", description.clone().into()),
            ("flags", flags),
        ])
    };
    let matching = libraries
        .values()
        .filter(|one| pattern.as_ref().is_none_or(|glob| glob.matches(&one.name)));
    Ok(Reply::bulks(matching.map(|library| {
        let fields = [
            ("library_name", library.name.clone().into()),
            ("engine", "LUA".into()),
            ("functions", Reply::bulks(library.functions.iter().map(function))),
        ];
        Reply::map(
            fields
                .into_iter()
                .chain(with_code.then(|| ("library_code", library.code.clone().into()))),
        )
    })))
}

fn stats(libraries: &Libraries) -> Reply {
    let functions: usize = libraries.values().map(|library| library.functions.len()).sum();
    let counts = Reply::map([
        ("libraries_count", libraries.len().into()),
        ("functions_count", functions.into()),
    ]);
    Reply::map([("running_script", Reply::Nil), ("engines", Reply::map([("LUA", counts)]))])
}
