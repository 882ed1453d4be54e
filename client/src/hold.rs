//! A wish from its caller's side. Dropping it, at any stage, gives the wish up.

use std::fmt;

use tokio::sync::{oneshot, watch};

use crate::clock::monotonic;
use crate::driver::Handle;
use crate::session::{Event, Grant, Id, Wish};
use crate::upkeep::Command;
use crate::{Client, Error, ErrorCode, Loss, Result};

pub(crate) struct Hold {
    wished: Wished,
    pub grant: Grant,
}

struct Wished {
    client: Client,
    /// `None` once it is released.
    id: Option<Id>,
}

/// Tells of a loss. The first that anyone has seen is final.
#[derive(Clone, Default)]
pub(crate) struct Alarm(watch::Sender<Option<Loss>>);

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

    pub fn rung(&self, client: &Client) -> impl Future<Output = Loss> + use<> {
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

impl Hold {
    /// `None` if the wish's wait ran out.
    pub async fn acquire(client: &Client, wish: Wish, alarm: &Alarm) -> Result<Option<Self>> {
        let (id, (answer, answered)) = (client.driver.new_number(), oneshot::channel());
        client.driver.command(Command::Acquire { id, wish, answer, alarm: alarm.clone() });
        let wished = Wished { client: client.clone(), id: Some(id) };
        match answered.await {
            Ok(Event::Granted(grant)) => Ok(Some(Self { wished, grant })),
            Ok(Event::NotAcquired) => Ok(None),
            Ok(Event::Failed(error)) => Err(error.into()),
            _ => Err(Handle::stopped(true).into()),
        }
    }

    pub fn client(&self) -> &Client {
        &self.wished.client
    }

    /// Starts at once, whether or not the future is awaited.
    pub fn release(mut self) -> impl Future<Output = Result<()>> {
        let (answer, answered) = oneshot::channel();
        self.wished.release(Some(answer));
        async move {
            let _connected = self;
            match answered.await {
                Ok(Event::Released(None)) => Ok(()),
                Ok(Event::Released(Some(error))) => Err(error.into()),
                _ => Err(Handle::stopped(false).into()),
            }
        }
    }
}

impl AsRef<Grant> for Hold {
    fn as_ref(&self) -> &Grant {
        &self.grant
    }
}

impl Wished {
    fn release(&mut self, answer: Option<oneshot::Sender<Event>>) {
        if let Some(id) = self.id.take() {
            self.client.driver.command(Command::Release { id, answer });
        }
    }
}

impl Drop for Wished {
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

impl Loss {
    pub(crate) fn of_lock(self) -> Error {
        let message = format!("the lock was lost: {self}; another holder may have it now");
        Error::new(ErrorCode::LockLost, message)
    }
}
