//! Cache-aside that neither stampedes nor goes stale, by the fill tickets of the gRPC API.

use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{BoxFuture, OptionFuture};
use ringkeep_proto::v1::{self, Level, invalidate_request::Target};
use ringkeep_routing::WireClient;
use ringkeep_routing::cache_read::{ReadProgress, ReadStage};
use tokio::time::timeout;

use crate::call::{Answer, Call, namespace_named, number, syntax_error, unknown_option, word};
use crate::connection::Wait;
use crate::context::ClientContext;
use ringkeep_commands::reply::{OK, Reply};

fn subject(call: &Call) -> (String, Bytes) {
    (call.namespace(), call.args[1].clone())
}

/// A filter that is out of reach guards nothing, and must not use up the reader's time.
const FILTER_TIMEOUT: Duration = Duration::from_millis(500);

/// The options of `RK.GET`.
#[derive(Default)]
struct Read {
    ttl_ms: u64,
    wait_ms: u64,
    tags: Vec<Bytes>,
    stale_ms: u64,
    ahead_ms: u64,
    filter: Option<v1::TestBloomRequest>,
    replaces: bool,
}

fn verdict(word: &'static str, detail: impl Into<Reply>) -> Answer {
    Ok(Reply::Array(vec![Reply::status(word), detail.into()]))
}

impl Read {
    fn parse(call: &Call) -> Answer<Self> {
        let (ttl_ms, mut args) = (number("TTL", &call.args[2])?, call.args[3..].iter());
        let mut read = Self { ttl_ms, wait_ms: ttl_ms.saturating_mul(2), ..Self::default() };
        while let Some(option) = args.next() {
            let mut value = || args.next().ok_or_else(syntax_error);
            match &word(option)[..] {
                b"WAIT" => read.wait_ms = number("wait", value()?)?,
                b"TAG" => read.tags.push(value()?.clone()),
                b"STALE" => read.stale_ms = number("stale period", value()?)?,
                b"AHEAD" => read.ahead_ms = number("time ahead", value()?)?,
                b"REPLACE" => read.replaces = true,
                b"FILTER" => {
                    let (namespace, name) =
                        (namespace_named(value()?)?.to_string(), value()?.clone());
                    call.origin.permit(Level::Read, &namespace)?;
                    let items = vec![call.args[1].clone()];
                    read.filter = Some(v1::TestBloomRequest { namespace, name, items });
                }
                _ => return Err(unknown_option(option)),
            }
        }
        Ok(read)
    }

    fn can_use(&self, entry: &v1::CacheEntry) -> bool {
        entry.is_within(self.stale_ms) && !self.replaces && entry.has_tags(&self.tags)
    }

    fn request(&self, call: &Call, progress: &ReadProgress) -> v1::Operation {
        let (namespace, key) = subject(call);
        progress.request(namespace, key, &self.tags, self.ttl_ms).unwrap_or_default()
    }

    /// The reply for an entry that can be used. One caller also gets the ticket to refresh it.
    async fn hit(&self, call: &Call, client: &WireClient, found: v1::LookupResponse) -> Answer {
        let is_free_to_load = found.is_free_to_load();
        let entry = found.entry.unwrap_or_default();
        if entry.not_found {
            return verdict("ABSENT", Reply::Nil);
        }
        if is_free_to_load && entry.wants_refresh(self.ahead_ms) {
            let take = self.request(call, &ReadProgress::replacing(entry.version));
            if let Ok(v1::TakeTicketResponse { ticket: ticket @ 1.., .. }) =
                client.forward(take).await.try_into()
            {
                return verdict("REFRESH", Reply::Array(vec![ticket.into(), entry.value.into()]));
            }
        }
        verdict("HIT", entry.value)
    }

    async fn is_filtered_out(&mut self, client: &WireClient) -> Answer<bool> {
        let Some(test) = self.filter.take() else { return Ok(false) };
        let outcome = client.with_timeout(FILTER_TIMEOUT).forward(test.into()).await;
        match v1::TestBloomResponse::try_from(outcome) {
            Err(error) if error.code().is_final() => Err(error.into()),
            tested => Ok(tested.is_ok_and(|tested| tested.absent == [true])),
        }
    }
}

pub fn get(_: &ClientContext, call: Call, wait: Wait) -> BoxFuture<'static, Answer> {
    Box::pin(read(call, Some(wait)))
}

pub fn get_without_waiting(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(read(call, None))
}

async fn read(call: Call, wait: Option<Wait>) -> Answer {
    let (mut read, mut client) = (Read::parse(&call)?, call.client()?);
    let (began, longest_wait) = (Instant::now(), Duration::from_millis(read.wait_ms));
    let mut may_wait = read.wait_ms > 0 && wait.is_some();
    let mut wait_ends = pin!(async {
        let cut_short = wait.map(|wait| wait.until_cut_short(Some(call.args[1].clone())));
        let left = longest_wait.saturating_sub(began.elapsed());
        let _ = timeout(left, OptionFuture::from(cut_short)).await;
    });
    let mut progress = ReadProgress::default();
    loop {
        let is_waiting = match progress.stage {
            ReadStage::Load { ticket } => return verdict("LOAD", ticket),
            ReadStage::Hit | ReadStage::LoadUnstored => return verdict("BYPASS", Reply::Nil),
            // Others would wait for a load that no one makes.
            ReadStage::Take { .. } | ReadStage::Wait { .. } if call.has_hung_up() => {
                return verdict("BUSY", Reply::Nil);
            }
            ReadStage::Take { .. } => {
                if read.is_filtered_out(&client).await? {
                    return verdict("ABSENT", Reply::Nil);
                }
                progress.took(&client.forward(read.request(&call, &progress)).await.try_into()?);
                continue;
            }
            ReadStage::Wait { .. } if !may_wait => return verdict("BUSY", Reply::Nil),
            ReadStage::Wait { .. } => {
                client = client.with_renewed_patience();
                true
            }
            ReadStage::Look => false,
        };
        let found: v1::LookupResponse = tokio::select! {
            biased;
            outcome = client.forward(read.request(&call, &progress)) => outcome.try_into()?,
            () = &mut wait_ends, if is_waiting => {
                // It looks once more, since a fill may just have passed it.
                (may_wait, progress.stage) = (false, ReadStage::Look);
                continue;
            }
        };
        if found.entry.as_ref().is_some_and(|entry| read.can_use(entry)) {
            return read.hit(&call, &client, found).await;
        }
        progress.looked_up(&found, false);
        // What it finds from now on is of a load that began after it.
        read.replaces = false;
    }
}

/// Whether the key's present load has ended within half a second. It takes no ticket, so many callers
/// can share one wait.
pub fn await_load(_: &ClientContext, call: Call, wait: Wait) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let loading = async |wait_while_loading| {
            let (namespace, key) = subject(&call);
            let lookup = v1::LookupRequest { namespace, key, wait_while_loading };
            call.send::<v1::LookupResponse>(lookup).await.map(|found| found.loading)
        };
        let first @ 1.. = loading(0).await? else { return Ok(true.into()) };
        tokio::select! {
            now = loading(first) => Ok((now? != first).into()),
            () = wait.until_cut_short(Some(call.args[1].clone())) => Ok(false.into()),
        }
    })
}

/// With a TTL and no value, it says that the row does not exist.
fn new_entry(call: &Call, args: &[Bytes]) -> Answer<Option<v1::NewEntry>> {
    let (ttl, value, stale_ms) = match args {
        [] => return Ok(None),
        [ttl] => (ttl, None, 0),
        [ttl, value] => (ttl, Some(value), 0),
        [ttl, value, option, ms] if word(option) == b"STALE" => {
            (ttl, Some(value), number("stale period", ms)?)
        }
        _ => return Err(call.wrong_arity()),
    };
    let (ttl_ms, not_found) = (number("TTL", ttl)?, value.is_none());
    Ok(Some(v1::NewEntry {
        value: value.cloned().unwrap_or_default(),
        not_found,
        ttl_ms,
        stale_ms,
    }))
}

/// Takes `REPEAT ms` off the front of the options, if it is there.
fn take_repeat(args: &mut &[Bytes]) -> Answer<u64> {
    match *args {
        [option, ms, rest @ ..] if word(option) == b"REPEAT" => {
            *args = rest;
            number("delay", ms)
        }
        _ => Ok(0),
    }
}

fn refuse_more(args: &[Bytes]) -> Answer<()> {
    args.first().map_or(Ok(()), |option| Err(unknown_option(option)))
}

/// With no entry, it gives the ticket up.
pub fn fill(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let entry = new_entry(&call, &call.args[3..])?;
        let ((namespace, key), ticket) = (subject(&call), number("ticket", &call.args[2])?);
        let v1::FillResponse { stored } =
            call.send(v1::FillRequest { namespace, key, ticket, entry }).await?;
        Ok(stored.into())
    })
}

pub fn extend(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let ((namespace, key), id, ttl_ms) = (
            subject(&call),
            number("ticket or hold", &call.args[2])?,
            number("TTL", &call.args[3])?,
        );
        let v1::ExtendResponse { extended } =
            call.send(v1::ExtendRequest { namespace, key, id, ttl_ms }).await?;
        Ok(extended.into())
    })
}

pub fn hold(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let ((namespace, key), ttl_ms) = (subject(&call), number("TTL", &call.args[2])?);
        let (mut tags, mut args) = (Vec::new(), &call.args[3..]);
        while let [option, tag, rest @ ..] = args
            && word(option) == b"TAG"
        {
            tags.push(tag.clone());
            args = rest;
        }
        let repeat_after_ms = take_repeat(&mut args)?;
        refuse_more(args)?;
        let v1::HoldResponse { hold } =
            call.send(v1::HoldRequest { namespace, key, ttl_ms, tags, repeat_after_ms }).await?;
        Ok(hold.into())
    })
}

pub fn release(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let ((namespace, key), hold) = (subject(&call), number("hold", &call.args[2])?);
        let mut args = &call.args[3..];
        let repeat_after_ms = take_repeat(&mut args)?;
        let entry = match args {
            [option, entry @ ..] if word(option) == b"FILL" => new_entry(&call, entry)?,
            _ => refuse_more(args).map(|()| None)?,
        };
        let release = v1::ReleaseHoldRequest { namespace, key, hold, entry, repeat_after_ms };
        call.send::<v1::ReleaseHoldResponse>(release).await.map(|_| OK)
    })
}

pub fn invalidate(call: Call) -> BoxFuture<'static, Answer> {
    Box::pin(async move {
        let (target, mut args) = match (&word(&call.args[1])[..], &call.args[2..]) {
            (b"KEY", [key, rest @ ..]) => (Target::Key(key.clone()), rest),
            (b"TAG", [tag, rest @ ..]) => (Target::Tag(tag.clone()), rest),
            (b"PREFIX", [prefix, rest @ ..]) => (Target::Prefix(prefix.clone()), rest),
            (b"ALL", rest) => (Target::WholeNamespace(true), rest),
            (_, []) => return Err(call.wrong_arity()),
            _ => return Err(unknown_option(&call.args[1])),
        };
        let (namespace, repeat_after_ms) = (call.namespace(), take_repeat(&mut args)?);
        refuse_more(args)?;
        let request = v1::InvalidateRequest { namespace, target: Some(target), repeat_after_ms };
        call.client()?.forward_invalidate(request).await?;
        Ok(OK)
    })
}
