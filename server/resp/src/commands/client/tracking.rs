//! The options of `CLIENT TRACKING`. [`crate::tracking`] does the work.

use bytes::Bytes;
use ringkeep_commands::call::parse_integer;
use ringkeep_commands::reply::Reply;
use ringkeep_proto::limits::MAX_KEY_BYTES;
use ringkeep_proto::v1::Level;

use crate::call::{Answer, Call, error, quote, syntax_error, word};
use crate::context::ClientContext;
use crate::tracking::{Options, Tracker};

const MAX_PREFIXES: usize = 256;

fn parse(call: &Call, args: &[Bytes]) -> Answer<Options> {
    let (mut options, mut prefixes, mut args) = (Options::default(), Vec::new(), args.iter());
    while let Some(option) = args.next() {
        match &word(option)[..] {
            b"REDIRECT" => {
                let id = parse_integer(args.next().ok_or_else(syntax_error)?)?;
                let found = call.origin.shared.clients.get(id as u64);
                let found = found.filter(|other| call.origin.may_control(other));
                options.redirect = Some(found.ok_or_else(|| {
                    error(
                        "The client ID you want redirect to does not exist. It must be a \
                         connection of the same user, to the same node",
                    )
                })?);
            }
            b"PREFIX" => {
                prefixes.push(Bytes::copy_from_slice(args.next().ok_or_else(syntax_error)?))
            }
            b"BCAST" => options.prefixes = Some(Vec::new()),
            b"NOLOOP" => options.has_no_loop = true,
            mode @ (b"OPTIN" | b"OPTOUT") => {
                let opts_in = mode == b"OPTIN";
                if options.opts_in.replace(opts_in) == Some(!opts_in) {
                    return Err(error("You can't use both OPTIN and OPTOUT"));
                }
            }
            _ => return Err(syntax_error()),
        }
    }
    match &mut options.prefixes {
        None if !prefixes.is_empty() => {
            Err(error("PREFIX option requires BCAST mode to be enabled"))
        }
        Some(_) if options.opts_in.is_some() => {
            Err(error("OPTIN and OPTOUT are not compatible with BCAST"))
        }
        Some(all) => {
            *all = if prefixes.is_empty() { vec![Bytes::new()] } else { prefixes };
            Ok(options)
        }
        None => Ok(options),
    }
}

/// Tracking that is turned on again keeps its mode, and its earlier prefixes.
fn merge(old: &Options, new: &mut Options) -> Answer<()> {
    let refuse = |what: &str| {
        Err(error(format_args!(
            "You can't switch {what} before disabling tracking for this client, and then \
             re-enabling it with a different mode."
        )))
    };
    match (&old.prefixes, &mut new.prefixes) {
        (Some(old), Some(new)) => {
            new.retain(|prefix| !old.contains(prefix));
            new.splice(..0, old.iter().cloned());
            Ok(())
        }
        (None, None) if old.opts_in.zip(new.opts_in).is_some_and(|(old, new)| old != new) => {
            refuse("OPTIN/OPTOUT mode")
        }
        (None, None) => Ok(()),
        _ => refuse("BCAST mode on/off"),
    }
}

fn check_prefixes(all: &[Bytes]) -> Answer<()> {
    if all.len() > MAX_PREFIXES || all.iter().any(|prefix| prefix.len() > MAX_KEY_BYTES) {
        return Err(error("the prefixes are past the limit of 256, of 8 KiB each"));
    }
    let mut pairs =
        all.iter().enumerate().flat_map(|(at, a)| all[..at].iter().map(move |b| (a, b)));
    pairs.find(|(a, b)| a.starts_with(b) || b.starts_with(a)).map_or(Ok(()), |(a, b)| {
        Err(error(format_args!(
            "Prefix '{}' overlaps with an existing prefix '{}'. Prefixes for a single client must \
             not overlap.",
            quote(a),
            quote(b)
        )))
    })
}

pub async fn set(
    context: &mut ClientContext,
    call: &Call,
    mode: &[u8],
    args: &[Bytes],
) -> Answer<()> {
    let mut options = parse(call, args)?;
    match &word(mode)[..] {
        b"ON" => call.origin.permit(Level::Read, &call.namespace)?,
        b"OFF" => {
            context.tracker = None;
            return Ok(());
        }
        _ => return Err(syntax_error()),
    }
    context.tracker.iter().try_for_each(|old| merge(&old.options, &mut options))?;
    check_prefixes(options.prefixes.as_deref().unwrap_or_default())?;
    let client = context.client().clone();
    let mut tracker = match context.tracker.take() {
        Some(tracker) => tracker,
        None => Tracker::start(call, &client).await?,
    };
    // If it fails, tracking is off, so the client must not go on with what it has cached.
    tracker.set_options(call, &client, options).inspect_err(|_| client.close())?;
    context.tracker = Some(tracker);
    Ok(())
}

/// `CLIENT CACHING`.
pub fn opt(context: &mut ClientContext, choice: &[u8]) -> Answer<()> {
    let tracker = context.tracker.as_mut().ok_or_else(|| {
        error(
            "CLIENT CACHING can be called only when the client is in tracking mode with OPTIN or \
             OPTOUT mode enabled",
        )
    })?;
    let mode = match (&word(choice)[..], tracker.options.opts_in) {
        (b"YES", Some(true)) | (b"NO", Some(false)) => {
            tracker.has_opted[0] = true;
            return Ok(());
        }
        (b"YES", _) => "YES is only valid when tracking is enabled in OPTIN",
        (b"NO", _) => "NO is only valid when tracking is enabled in OPTOUT",
        _ => return Err(syntax_error()),
    };
    Err(error(format_args!("CLIENT CACHING {mode} mode.")))
}

/// -1 without tracking, and 0 without a redirect.
pub fn redirect_of(context: &ClientContext) -> i64 {
    let id = |tracker: &Tracker| tracker.options.redirect.as_ref().map_or(0, |to| to.id as i64);
    context.tracker.as_ref().map_or(-1, id)
}

pub fn describe(context: &ClientContext) -> Reply {
    let tracker = context.tracker.as_ref();
    let Options { redirect, prefixes, opts_in, has_no_loop } =
        tracker.map(|own| own.options.clone()).unwrap_or_default();
    let has_opted = tracker.is_some_and(|own| own.has_opted[1]);
    let flags = [
        (tracker.is_none(), "off"),
        (tracker.is_some(), "on"),
        (prefixes.is_some(), "bcast"),
        (opts_in == Some(true), "optin"),
        (opts_in == Some(true) && has_opted, "caching-yes"),
        (opts_in == Some(false), "optout"),
        (opts_in == Some(false) && has_opted, "caching-no"),
        (has_no_loop, "noloop"),
        (redirect.is_some_and(|to| to.is_closed()), "broken_redirect"),
    ];
    let flags = flags.into_iter().filter(|&(is_set, _)| is_set).map(|(_, flag)| flag.into());
    Reply::map([
        ("flags", Reply::Set(flags.collect())),
        ("redirect", redirect_of(context).into()),
        ("prefixes", Reply::bulks(prefixes.unwrap_or_default())),
    ])
}
