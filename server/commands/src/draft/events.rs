//! Notes what each command does to each key, while keyspace notifications are on.

use super::{Draft, Key};
use crate::call::Call;
use crate::events::Changed;

impl Draft {
    pub(crate) fn start_events(&mut self) {
        self.pass.changed = Some(Default::default());
    }

    /// Comes before the key is changed.
    pub(super) fn note_change(&mut self, key: &Key) -> Option<&mut Changed> {
        let was_present = self.pass.changed.as_ref().and(self.look(key)).map(|head| head.is_some());
        let new = || Changed {
            key: key.clone(),
            was_present,
            is_present: false,
            has_new_ttl: false,
            named: Vec::new(),
        };
        Some(self.pass.changed.as_mut()?.entry(key.clone()).or_insert_with(new))
    }

    /// Adds an event to those that the table gives the command. It counts only if the key is changed.
    pub fn announce(&mut self, key: &Key, event: &'static str) {
        if let Some(changed) = self.note_change(key).filter(|own| !own.named.contains(&event)) {
            changed.named.push(event);
        }
    }

    pub(crate) fn end_events(&mut self, call: &Call, has_written: bool) {
        for (key, mut changed) in
            self.pass.changed.take().filter(|_| has_written).unwrap_or_default()
        {
            changed.is_present = self.look(&key).flatten().is_some();
            let Some(written) = self.pass.written.get_mut(&key) else { continue };
            let names = written.key_events.get_or_insert_default();
            for event in changed.events(call) {
                names.extend([if names.is_empty() { "" } else { " " }, event]);
                self.pass.bytes += 1 + event.len();
            }
        }
    }
}
