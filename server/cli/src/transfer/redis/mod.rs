//! Moves keys between a live Redis or Valkey and the cluster: once, continually, or back.

mod compare;
pub mod export;
mod fit;
mod fitness;
mod follow;
mod keys;
mod source;

use std::collections::BTreeMap;

use indicatif::ProgressBar;
use serde_json::json;

use self::fit::Fit;
use self::keys::{Copier, Tally};
use self::source::{Primaries, Source};
use super::writer::Writer;
use crate::args::Import;
use crate::deletion::review_import;
use crate::failure::{Exit, Failure, Kind, Result};
use crate::output::{Output, counted};
use crate::signal::interruptible;
use crate::target::Target;

pub async fn import(url: &str, args: &Import, target: &Target, out: Output) -> Result<Exit> {
    let source = Source::new(url, &args.redis)?;
    let mut primaries = source.connect_all().await?;
    let (total, namespace) = (primaries.count_keys().await?, source.namespace(target));
    if let (0, [server]) = (total, &mut primaries.servers[..])
        && let others @ [_, ..] = &server.databases().await?[..]
    {
        let (number, others) = (source.database(), others.join(", "));
        out.note(format_args!("database {number} is empty; those with keys are {others}"));
    }
    let (mut writer, mut fit) = (None, None);
    if args.caution.dry_run {
        fit = Some(Fit::ask(&source, &mut primaries).await?);
    } else {
        let client = target.connect().await?.with_namespace(&namespace);
        if args.follow {
            return follow::run(&source, &client, args, out).await;
        }
        if args.verify {
            let verdict = interruptible(compare::all(&source, &client, out)).await?;
            out.result(&verdict, &verdict)?;
            return Ok(verdict.exit(out));
        }
        review_import(&client, &counted(total, "key"), args.caution, out).await?;
        writer = Some(Writer::new(client, ProgressBar::hidden()));
    }
    let mut copier = Copier::new(writer, out.progress("Copying keys", Some(total)));
    let copied = interruptible(copy_all(&source, &mut primaries, &mut copier)).await;
    copied.map_err(|failure| if fit.is_some() { failure } else { unfinished(failure) })?;
    drop(copier.bar);

    let (Tally { copied, bytes, .. }, skipped) = (&copier.tally, copier.tally.skipped_by_reason());
    let imported: u64 = copied.values().sum();
    let verb = if fit.is_some() { "Would import" } else { "Imported" };
    let kinds = match imported {
        0 => String::new(),
        _ => format!(" ({}; {})", list(copied), bytesize::ByteSize(*bytes)),
    };
    let mut text =
        format!("{verb} {}{kinds} into namespace {namespace}.", counted(imported, "key"));
    let mut json = json!({ "imported": imported, "namespace": namespace, "kinds": copied, "bytes": bytes, "skipped": skipped, "dry_run": fit.is_some() });
    if let Some(fit) = &mut fit {
        fit.conclude(&copier.tally, &source, &namespace, &args.redis);
        text += &format!("\n\n{fit}");
        json["fit"] = json!(fit);
    }
    out.result(&json, text)?;
    Ok(exit_unless_partial(&skipped, if fit.is_some() { "would be" } else { "is" }, out))
}

async fn copy_all(source: &Source, primaries: &mut Primaries, copier: &mut Copier) -> Result<()> {
    for server in &mut primaries.servers {
        copier.copy(server).await?;
    }
    source.check_unchanged(primaries).await
}

fn unfinished(failure: Failure) -> Failure {
    Failure { kind: Kind::OutcomeUnknown, ..failure }
        .and("The copy is unfinished. It is safe to run it again.")
}

fn list(counts: &BTreeMap<String, u64>) -> String {
    Vec::from_iter(counts.iter().map(|(kind, count)| format!("{kind}: {count}"))).join(", ")
}

fn exit_unless_partial(skipped: &BTreeMap<String, u64>, verb: &str, out: Output) -> Exit {
    let left: u64 = skipped.values().sum();
    if left > 0 {
        let message = format!(
            "the copy {verb} partial, without {} ({})",
            counted(left, "key"),
            list(skipped)
        );
        out.error(&Failure { code: "partial", ..Failure::other(message) });
    }
    Exit::done_if(left == 0)
}
