//! The calls of a consumer's address updater. The answers are the gateway's own, so no controller sees them.

use serde_json::json;

use super::calls::Call;
use super::methods::{Method, ReplyKind, UpdaterCall};
use super::{Session, Verdict, addresses};
use crate::juju::envelope;
use crate::telemetry::{Reason, Refusal};

/// An updater makes one.
const MAX_WATCHERS: usize = 32;

#[derive(Default)]
pub(super) struct AddressWatchers {
    open: Vec<Watcher>,
    made: u64,
}

struct Watcher {
    id: String,
    /// `advertise` changed while no `Next` was waiting.
    has_change: bool,
}

impl Session {
    pub(super) fn answer_updater(
        &mut self,
        id: u64,
        (method, asked): (&'static Method, UpdaterCall),
        watcher: &str,
    ) -> Result<Verdict, Refusal> {
        let watchers = &mut self.address_watchers;
        let result = |result| Verdict::Answer(envelope::success(id, json!({"results": [result]})));
        Ok(match asked {
            UpdaterCall::Addresses => {
                addresses::check_host(&self.host, &self.rules)?;
                let advertised = &self.rules.advertised;
                result(json!({"addresses": advertised.addresses, "cacert": advertised.ca_pem}))
            }
            UpdaterCall::Watch if watchers.open.len() == MAX_WATCHERS => {
                let detail = format!("one connection may have at most {MAX_WATCHERS} address watchers");
                return Err(Refusal::new(Reason::StrangerCallsInFlight, detail));
            }
            UpdaterCall::Watch => {
                watchers.made += 1;
                watchers.open.reserve_exact(1);
                watchers.open.push(Watcher { id: watchers.made.to_string(), has_change: false });
                result(json!({"NotifyWatcherId": watchers.made.to_string()}))
            }
            UpdaterCall::Next => {
                let Some(open) = watchers.open.iter_mut().find(|open| open.id == watcher) else {
                    return Ok(Verdict::Answer(stopped(id)));
                };
                if std::mem::take(&mut open.has_change) {
                    return Ok(Verdict::Answer(envelope::success(id, "{}")));
                }
                self.in_flight.insert(id, Call { watcher: Some(open.id.clone()), ..Call::new(method) });
                Verdict::Discard
            }
            // Juju's worker does not end until its `Next` has.
            UpdaterCall::Stop => {
                watchers.open.retain(|open| open.id != watcher);
                let ended = self.in_flight.take(|call| waits_for(call, watcher)).into_iter().map(stopped);
                Verdict::Answers([envelope::success(id, "{}")].into_iter().chain(ended).collect())
            }
        })
    }

    /// Wakes the updater, which then asks for the addresses again.
    pub(super) fn announce_addresses(&mut self) -> Vec<String> {
        let mut answers = Vec::new();
        for watcher in &mut self.address_watchers.open {
            let waiting = self.in_flight.take(|call| waits_for(call, &watcher.id));
            watcher.has_change = waiting.is_empty();
            answers.extend(waiting.into_iter().map(|id| envelope::success(id, "{}")));
        }
        answers
    }
}

fn waits_for(call: &Call, watcher: &str) -> bool {
    call.method.reply == ReplyKind::NextAddressChange && call.watcher.as_deref() == Some(watcher)
}

fn stopped(id: u64) -> String {
    envelope::failure(id, "stopped", "watcher has been stopped")
}
