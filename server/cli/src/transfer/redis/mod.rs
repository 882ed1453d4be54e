//! `import redis://`: copies a live Redis or Valkey, one primary after another.

mod fitness;
mod keys;
mod source;

use std::collections::BTreeMap;

use serde_json::json;

use self::keys::{Copier, Tally};
use self::source::Source;
use super::writer::Writer;
use crate::args::Import;
use crate::deletion::review_import;
use crate::failure::{Exit, Failure, Kind, Result};
use crate::output::{Output, counted};
use crate::signal::interruptible;
use crate::target::Target;

pub async fn run(url: &str, args: &Import, target: &Target, out: Output) -> Result<Exit> {
    let source = Source::new(url, args)?;
    let is_dry_run = args.caution.dry_run;
    let (primaries, mut servers, mut total) = (source.primaries().await?, Vec::new(), 0);
    for address in primaries.keys() {
        let mut server = source.connect(address).await?;
        server.check_fitness().await?;
        total += server.count_keys().await?;
        servers.push(server);
    }
    if let (0, [server]) = (total, &mut servers[..])
        && let others @ [_, ..] = &server.databases().await?[..]
    {
        let (number, others) = (source.database(), others.join(", "));
        out.note(format_args!("database {number} is empty; those with keys are {others}"));
    }
    // Where the Redis port has that database, so that an application changes only its host.
    let namespace = match (target.namespace(), source.database()) {
        (Some(name), _) => name.into(),
        (None, 0) => ringkeep_proto::DEFAULT_NAMESPACE.into(),
        (None, number) => format!("db{number}"),
    };
    let writer = match is_dry_run {
        true => None,
        false => {
            let client = target.connect().await?.with_namespace(&namespace);
            review_import(&client, &counted(total, "key"), args.caution, out).await?;
            Some(Writer::new(client, indicatif::ProgressBar::hidden()))
        }
    };
    let mut copier =
        Copier { writer, bar: out.progress("Copying keys", Some(total)), tally: Tally::default() };
    let copy = async {
        for server in &mut servers {
            copier.copy(server).await?;
        }
        // A key that moved to a primary which was already read would be missed.
        for server in &mut servers {
            server.check_fitness().await?;
        }
        if source.primaries().await? != primaries {
            return Err(Failure::other(
                "the Redis cluster moved slots or failed over during the copy",
            ));
        }
        Ok(())
    };
    interruptible(copy).await.map_err(|failure| match is_dry_run {
        true => failure,
        false => Failure { kind: Kind::OutcomeUnknown, ..failure }
            .and("The copy is unfinished. It is safe to run it again."),
    })?;
    let Copier { tally: Tally { copied, skipped, bytes }, bar, .. } = copier;
    drop(bar);

    let list = |counts: &BTreeMap<String, u64>| {
        Vec::from_iter(counts.iter().map(|(kind, count)| format!("{kind}: {count}"))).join(", ")
    };
    let (imported, left): (u64, u64) = (copied.values().sum(), skipped.values().sum());
    let verb = if is_dry_run { "Would import" } else { "Imported" };
    let kinds = if imported > 0 {
        format!(" ({}; {})", list(&copied), bytesize::ByteSize(bytes))
    } else {
        String::new()
    };
    let text = format!("{verb} {}{kinds} into namespace {namespace}.", counted(imported, "key"));
    let json = json!({ "imported": imported, "namespace": namespace, "kinds": copied, "bytes": bytes, "skipped": skipped, "dry_run": is_dry_run });
    out.result(&json, text)?;
    if left > 0 {
        let verb = if is_dry_run { "would be" } else { "is" };
        let message = format!(
            "the copy {verb} partial, without {} ({})",
            counted(left, "key"),
            list(&skipped)
        );
        out.error(&Failure { code: "partial", ..Failure::other(message) });
    }
    Ok(Exit::done_if(left == 0))
}
