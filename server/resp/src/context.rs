//! What a connection remembers between commands, and what becomes of each request.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use ringkeep_node::InboundConnection;
use ringkeep_proto::v1::{Error, ErrorCode, Level};
use ringkeep_routing::panics::contain_async;

use crate::Shared;
use crate::call::{Answer, Call, Origin, Stop, error};
use crate::clients::{Client, Mailbox};
use crate::commands::multi::Queue;
use crate::hub::Subscriber;
use crate::table::{self, InMulti, Row, Run};
use crate::tracking::Tracker;
use ringkeep_commands::Watched;
use ringkeep_commands::reply::Reply;

pub struct ClientContext {
    pub mailbox: Mailbox,
    pub inbound: Arc<InboundConnection>,
    pub origin: Arc<Origin>,
    /// See [`cluster`](crate::commands::cluster).
    pub is_on_cluster_port: bool,
    pub is_resp3: bool,
    pub has_quit: bool,
    pub name: Bytes,
    /// Its name and version.
    pub library: [Bytes; 2],
    pub user: String,
    /// Between `MULTI` and its end.
    pub queue: Option<Queue>,
    pub watched: Vec<Watched>,
    pub watched_bytes: usize,
    pub subscriber: Option<Subscriber>,
    pub tracker: Option<Tracker>,
    pub silence: Silence,
}

/// The replies that `CLIENT REPLY` has turned off.
#[derive(Clone, Copy)]
pub enum Silence {
    For(u8),
    Lasting,
}

pub enum Handling {
    /// It may run in one transaction with its neighbours.
    Batch(Call),
    /// It runs after those before it have ended.
    Alone(Call),
    Answer(Reply),
    HangUp,
}

impl ClientContext {
    pub async fn open(
        shared: Arc<Shared>,
        inbound: Arc<InboundConnection>,
        is_on_cluster_port: bool,
    ) -> Result<Self, Reply> {
        let origin = first_origin(shared.clone(), &inbound).await?;
        let context = Self {
            mailbox: Mailbox::open(shared, inbound.addresses),
            inbound,
            origin,
            is_on_cluster_port,
            is_resp3: false,
            has_quit: false,
            name: Bytes::new(),
            library: Default::default(),
            user: "default".into(),
            queue: None,
            watched: Vec::new(),
            watched_bytes: 0,
            subscriber: None,
            tracker: None,
            silence: Silence::For(0),
        };
        context.show();
        Ok(context)
    }

    pub async fn reset(&mut self) -> Result<(), Reply> {
        self.origin = first_origin(self.origin.shared.clone(), &self.inbound).await?;
        (self.is_resp3, self.name, self.subscriber, self.tracker) = Default::default();
        (self.queue, self.watched, self.watched_bytes) = Default::default();
        (self.user, self.silence) = ("default".into(), Silence::For(0));
        self.client().state().is_monitor = false;
        self.mailbox.take_messages();
        Ok(())
    }

    pub fn client(&self) -> &Arc<Client> {
        &self.mailbox.client
    }

    /// Lets other connections see what this one has become.
    pub fn show(&self) {
        let (mut state, Origin { caller, home, namespace, .. }) =
            (self.client().state(), &*self.origin);
        (state.caller, state.home, state.namespace) =
            (caller.clone(), home.clone(), namespace.clone());
        state.user.clone_from(&self.user);
        (state.name, state.library) = (self.name.clone(), self.library.clone());
        (state.is_resp3, state.is_tracking) = (self.is_resp3, self.tracker.is_some());
        state.subscriptions = self.subscriber.as_ref().map(Subscriber::counts).unwrap_or_default();
        (state.queued, state.watched) = (self.queue.as_ref().map(Queue::len), self.watched.len());
    }

    pub fn show_command(&self, row: &'static Row, at: Instant) {
        self.client().state().last_command = Some((row.command.name, at));
    }

    /// Whether the next reply is to be sent.
    pub fn takes_reply(&mut self) -> bool {
        match &mut self.silence {
            Silence::For(left) => std::mem::replace(left, left.saturating_sub(1)) == 0,
            Silence::Lasting => false,
        }
    }

    /// Comes just before a command runs.
    pub fn begin(&mut self, call: &Call) -> Answer<()> {
        call.origin.shared.monitors.show(&self.mailbox.client, call);
        self.tracker.iter_mut().try_for_each(|tracker| tracker.before(call))
    }

    pub fn needs_login(&self) -> bool {
        self.origin.caller.is_none()
    }

    /// RESP2 cannot tell a message from a reply, so it allows few commands then.
    pub fn only_listens(&self) -> bool {
        !self.is_resp3 && self.subscriber.as_ref().is_some_and(|own| own.count() > 0)
    }

    pub fn held_bytes(&self) -> usize {
        let queued = self.queue.as_ref().map_or(0, |queue| queue.bytes);
        queued + self.watched_bytes + self.subscriber.as_ref().map_or(0, Subscriber::held_bytes)
    }

    pub fn take(&mut self, args: Vec<Bytes>) -> Handling {
        // A web page can make a browser send HTTP to this port, with commands in its body.
        if args[0].eq_ignore_ascii_case(b"POST") || args[0].eq_ignore_ascii_case(b"Host:") {
            return Handling::HangUp;
        }
        let is_exec = args[0].eq_ignore_ascii_case(b"EXEC");
        if let Some(tracker) = self.tracker.as_mut().filter(|_| self.queue.is_none()) {
            tracker.has_opted = [false, tracker.has_opted[0]];
        }
        let call = match self.check(args) {
            Ok(call) => call,
            Err(Stop::Refused(cause)) if is_exec => {
                (self.queue, self.watched, self.watched_bytes) = Default::default();
                let cause = cause.trim_start_matches("ERR ");
                return Handling::Answer(Reply::Error(format!(
                    "EXECABORT Transaction discarded because of: {cause}"
                )));
            }
            Err(stop) => {
                self.queue.iter_mut().for_each(Queue::spoil);
                return Handling::Answer(stop.into());
            }
        };
        if let Some(queue) = self.queue.as_mut().filter(|_| call.row.in_multi != InMulti::Control) {
            let reply = queue.push(call);
            self.mailbox.client.state().queued = Some(queue.len());
            return Handling::Answer(reply);
        }
        if let Err(stop) = self.begin(&call) {
            return Handling::Answer(stop.into());
        }
        match call.row.run {
            Run::Draft if call.blocking().is_none() => Handling::Batch(call),
            _ => Handling::Alone(call),
        }
    }

    fn check(&self, args: Vec<Bytes>) -> Answer<Call> {
        let origin = self.queue.as_ref().map_or(&self.origin, |queue| &queue.origin);
        let call = table::call(args, origin.clone())?;
        if self.only_listens() && !call.row.is_for_listeners {
            return Err(error(format_args!(
                "Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context",
                call.command.name
            )));
        }
        Ok(call)
    }

    pub async fn run(&mut self, call: Call) -> Reply {
        let row = call.row;
        let answer = async {
            match row.run {
                Run::Now(run) => run(self, &call),
                Run::Later(run) => run(self, call).await,
                Run::Passing(run) => run(call).await,
                Run::Draft | Run::Waiting(_) => unreachable!("those have ways of their own"),
            }
        };
        let reply = reply_to(row, answer).await;
        self.show();
        reply
    }

    /// For a command that does not get to run. An `EXEC` ends its transaction all the same.
    pub fn refuse(&mut self, call: &Call, refusal: Error) -> Reply {
        if call.row.in_multi == InMulti::Control {
            (self.queue, self.watched, self.watched_bytes) = Default::default();
        }
        refusal.into()
    }
}

/// That of a connection which has not logged in, but may have shown a certificate.
async fn first_origin(
    shared: Arc<Shared>,
    inbound: &InboundConnection,
) -> Result<Arc<Origin>, Reply> {
    let caller = match shared.host.admit(inbound, None).await {
        Err(error) if error.code() == ErrorCode::Busy => {
            return Err(Reply::Error(format!("ERR max number of clients reached: {error}")));
        }
        admitted => admitted.ok(),
    };
    let (home, namespace) = Default::default();
    let actor = ringkeep_node::Actor::new(caller.as_ref(), Some(inbound));
    Ok(Arc::new(Origin { shared, caller, actor, home, namespace }))
}

/// A panic fails only this command.
pub async fn reply_to(row: &Row, answer: impl Future<Output = Answer>) -> Reply {
    match contain_async(answer).await {
        Ok(answer) => answer.unwrap_or_else(Into::into),
        Err(bug) if row.needs_shards && row.command.level != Level::Read => bug.unknown().into(),
        Err(bug) => bug.refusal().into(),
    }
}
