//! `MONITOR`: the commands that this node is sent, in the namespaces that the watcher administers.

use std::fmt::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ringkeep_commands::events::database_label;
use ringkeep_commands::reply::{OK, Reply};
use ringkeep_proto::v1::Level;

use crate::call::{Answer, Call};
use crate::clients::Client;
use crate::context::ClientContext;
use crate::lock;

#[derive(Default)]
pub struct Monitors {
    all: Mutex<Vec<Arc<Client>>>,
    are_any: AtomicBool,
}

impl Monitors {
    pub fn show(&self, from: &Client, call: &Call) {
        if !self.are_any.load(Relaxed) {
            return;
        }
        let (host, mut all) = (&call.origin.shared.host, lock(&self.all));
        all.retain(|client| !client.is_closed() && client.state().is_monitor);
        self.are_any.store(!all.is_empty(), Relaxed);
        let allowed = Vec::from_iter(
            all.iter().filter(|client| client.may(host, Level::Admin, &call.namespace)).cloned(),
        );
        drop(all);
        if allowed.is_empty() {
            return;
        }
        let (now_us, mut args) = (host.cluster_time_us(), String::new());
        for arg in call.row.without_secrets(&call.args).iter() {
            let escaped = arg.escape_ascii().to_string().replace("\\'", "'");
            let _ = write!(args, " \"{escaped}\"");
        }
        for client in allowed {
            let database = database_label(&call.namespace, &client.state().home);
            let (seconds, micros) = (now_us / 1_000_000, now_us % 1_000_000);
            let line = format!("{seconds}.{micros:06} [{database} {}]{args}", from.address());
            client.send(Reply::Status(line.into()));
        }
    }
}

pub fn monitor(context: &mut ClientContext, call: &Call) -> Answer {
    let (Monitors { all, are_any }, client) = (&call.origin.shared.monitors, context.client());
    let mut all = lock(all);
    all.retain(|other| other.id != client.id);
    all.push(client.clone());
    client.state().is_monitor = true;
    are_any.store(true, Relaxed);
    Ok(OK)
}
