//! A request from its caller's side. Dropping it, at any stage, gives the request up.

use std::fmt;

use ringkeep_proto::v1::Error;
use tokio::sync::{oneshot, watch};

use super::{Event, Grant, GrantRequest, Id, Loss};
use crate::WireClient;
use crate::clock::monotonic;
use crate::driver::Handle;
use crate::driver::background::Command;

/// A lock or a lease that has been granted. Dropping it releases it.
pub struct OwnedGrant {
    requested: Requested,
    pub grant: Grant,
}

struct Requested {
    client: WireClient,
    /// `None` once it is released.
    id: Option<Id>,
}

/// Tells of a loss. The first that anyone has seen is final.
#[derive(Clone, Default)]
pub struct Alarm(watch::Sender<Option<Loss>>);

impl Alarm {
    pub fn ring(&self, loss: Loss) {
        self.0.send_if_modified(|known| known.is_none() && known.replace(loss).is_none());
    }

    pub fn loss(&self, grants: impl IntoIterator<Item = impl AsRef<Grant>>) -> Option<Loss> {
        if let Some(loss) = grants.into_iter().find_map(|g| g.as_ref().loss_by(monotonic())) {
            self.ring(loss);
        }
        *self.0.borrow()
    }

    pub fn rung(&self, client: &WireClient) -> impl Future<Output = Loss> + use<> {
        let (mut loss, stopped) = (self.0.subscribe(), client.driver.ended());
        async move {
            tokio::select! {
                biased;
                Ok(loss) = loss.wait_for(Option::is_some) => loss.unwrap_or(Loss::Expired),
                () = stopped => Loss::Expired,
            }
        }
    }
}

impl OwnedGrant {
    /// `None` if the request's wait ran out.
    pub async fn acquire(
        client: &WireClient,
        request: GrantRequest,
        alarm: &Alarm,
    ) -> Result<Option<Self>, Error> {
        let (id, (answer, answered)) = (client.driver.new_number(), oneshot::channel());
        client.driver.command(Command::Acquire { id, request, answer, alarm: alarm.clone() });
        let requested = Requested { client: client.clone(), id: Some(id) };
        match answered.await {
            Ok(Event::Granted(grant)) => Ok(Some(Self { requested, grant })),
            Ok(Event::NotAcquired) => Ok(None),
            Ok(Event::Failed(error)) => Err(error),
            _ => Err(Handle::stopped(true)),
        }
    }

    /// Starts at once, whether or not the future is awaited.
    pub fn release(mut self) -> impl Future<Output = Result<(), Error>> {
        let (answer, answered) = oneshot::channel();
        self.requested.release(Some(answer));
        async move {
            let _connected = self;
            match answered.await {
                Ok(Event::Released(None)) => Ok(()),
                Ok(Event::Released(Some(error))) => Err(error),
                _ => Err(Handle::stopped(false)),
            }
        }
    }
}

impl AsRef<Grant> for OwnedGrant {
    fn as_ref(&self) -> &Grant {
        &self.grant
    }
}

impl Requested {
    fn release(&mut self, answer: Option<oneshot::Sender<Event>>) {
        if let Some(id) = self.id.take() {
            self.client.driver.command(Command::Release { id, answer });
        }
    }
}

impl Drop for Requested {
    fn drop(&mut self) {
        self.release(None);
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Expired => "its lease could not be renewed in time",
            Self::Broken => "someone broke it",
            Self::HeldTooLong => "it reached its longest hold",
        })
    }
}
