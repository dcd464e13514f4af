//! The importer's DNS server. It answers for the imported zones alone, and is no resolver.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hickory_resolver::proto::op::ResponseCode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UdpSocket;
use tokio::time::timeout;

use super::question::{Answer, BadQuestion, MAX_QUESTION, Question, SELF_TEST};
use super::state::Importer;
use crate::net::{Capacity, Host, HostSet, Slot, SlotTable, Stream};
use crate::telemetry::{Reason, Refusal};
use crate::tunnel::probe::{Outcome, Probe};

/// Questions that may wait for exporters at once.
const MAX_WAITING: usize = 8192;
/// A name that has an address keeps it while the exporter is silent. Forwarders wait two seconds.
const KNOWN_NAME_TIMEOUT: Duration = Duration::from_secs(1);
/// Stub resolvers wait five.
const NEW_NAME_TIMEOUT: Duration = Duration::from_millis(4500);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

impl Importer {
    pub fn serve_datagram(self: Arc<Self>, socket: Arc<UdpSocket>, packet: Vec<u8>, asker: SocketAddr) {
        tokio::spawn(async move {
            if let Some(reply) = self.reply_to(&packet, asker.ip(), true).await {
                let _ = socket.send_to(&reply, asker).await;
            }
        });
    }

    /// Answers the questions of one TCP connection in turn.
    pub async fn serve_dns(&self, mut stream: Stream, asker: SocketAddr) {
        let mut exchange = async || {
            let length = usize::from(stream.read_u16().await?);
            // An overlong one is cut short, and so is found to be malformed.
            let mut packet = vec![0; length.min(MAX_QUESTION)];
            stream.read_exact(&mut packet).await?;
            let reply = self.reply_to(&packet, asker.ip(), false).await.ok_or(io::ErrorKind::InvalidData)?;
            stream.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat()).await?;
            io::Result::Ok(length <= MAX_QUESTION)
        };
        while let Ok(Ok(true)) = timeout(IDLE_TIMEOUT, exchange()).await {}
    }

    pub(in crate::tunnel) async fn reply_to(
        &self,
        packet: &[u8],
        source: IpAddr,
        is_datagram: bool,
    ) -> Option<Vec<u8>> {
        let question = match Question::parse(packet) {
            Ok(question) => question,
            Err(BadQuestion(reply)) => {
                self.refuse("importer", &Refusal::new(Reason::Malformed, "not a DNS question"), source);
                return reply;
            }
        };
        if question.query().query_type == SELF_TEST {
            return question.answer(Answer::SelfTest, is_datagram);
        }
        let answer = self.look_up(&question, source).await.unwrap_or_else(|refusal| {
            self.refuse("importer", &refusal, source);
            if refusal.reason.is_temporary() { Answer::Failure } else { Answer::Refused }
        });
        let counts = &mut *self.answers.lock();
        *match answer.code() {
            ResponseCode::NoError => &mut counts.noerror,
            ResponseCode::NXDomain => &mut counts.nxdomain,
            ResponseCode::Refused => &mut counts.refused,
            _ => &mut counts.servfail,
        } += 1;
        question.answer(answer, is_datagram)
    }

    async fn look_up(&self, question: &Question, source: IpAddr) -> Result<Answer, Refusal> {
        let (settings, host) = (self.settings(), question.name());
        settings.check_source(source)?;
        let not_imported =
            |asked: &str| Refusal::new(Reason::NotImported, format!("{asked} is in no import"));
        let (host, name) = host
            .as_ref()
            .and_then(|host| Some((host, host.name()?.trim_end_matches('.'))))
            .ok_or_else(|| not_imported("what was asked of DNS"))?;
        let zone =
            settings.hosts().find(|hosts| hosts.matches(host)).and_then(HostSet::zone).map(str::to_owned);
        let Some((zone, (import_name, import))) = zone.zip(settings.import_of(host)) else {
            if !settings.hosts().any(|hosts| hosts.is_in_zone(name)) {
                return Err(not_imported(name));
            }
            let Some(_slots) = wait_in(&self.questions, &settings.forwarder.waiting, source) else {
                return Err(Refusal::new(
                    Reason::DnsBusy,
                    "too many DNS questions are waiting for this machine's DNS",
                ));
            };
            return Ok(settings.forwarder.ask(question.query()).await);
        };
        let at = |address| Answer::Address { address, zone: zone.clone() };
        let known = settings.names.address_of(name).await;
        let queue = settings.names.queue_of(import_name);
        let Some(_slots) = wait_in(&self.questions, &queue.questions, source) else {
            let busy = Refusal::new(
                Reason::DnsBusy,
                format!("too many DNS questions are waiting for the exporter of {import_name}"),
            );
            return known.map(at).ok_or(busy);
        };
        let limit = if known.is_some() { KNOWN_NAME_TIMEOUT } else { NEW_NAME_TIMEOUT };
        let reply = timeout(limit, import.probe(&Probe::Resolve(host.clone()), Duration::ZERO)).await;
        Ok(match reply.map_or(Outcome::Unknown, |reply| reply.outcome) {
            Outcome::Found => {
                let current = settings.clone();
                let import_of =
                    move |name: &str| Some(current.import_of(&Host::Name(name.to_owned()))?.0.clone());
                at(settings.names.assign(name, &queue, import_of).await?)
            }
            Outcome::NoSuchName | Outcome::NotExported => Answer::NoSuchName { zone: zone.clone() },
            Outcome::Unreachable | Outcome::Unknown => known.map_or(Answer::Failure, at),
        })
    }
}

/// A place among `all` the waiting questions, and among an import's `own`. An import may have as many as are left, and
/// one source half as many, so that others find room even when every question comes from the cloud's one DNS server.
fn wait_in(all: &SlotTable, own: &SlotTable, source: IpAddr) -> Option<[Slot; 2]> {
    let open = |table: &SlotTable, total, per_source| {
        let mut slot = table.open_slot(source, Capacity { total, per_source, strangers: total }).ok()?;
        slot.trust();
        Some(slot)
    };
    let left = MAX_WAITING.saturating_sub(all.open());
    Some([open(own, left, left.div_ceil(2))?, open(all, MAX_WAITING, MAX_WAITING)?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn imports_whose_exporters_are_silent_leave_room_for_the_questions_of_others() {
        let (all, imports) = (SlotTable::default(), [(); 6].map(|()| SlotTable::default()));
        let flood = |own, source: u8| {
            Vec::from_iter(std::iter::from_fn(|| wait_in(&all, own, [10, 0, 0, source].into())))
        };
        let waiting = imports.each_ref().map(|own| flood(own, 1));
        assert!(waiting.iter().all(|own| own.len() > 300) && all.open() < MAX_WAITING);
        drop(waiting);
        let by_source = Vec::from_iter((1..=20).map(|source| flood(&imports[0], source)));
        assert!(!by_source[1].is_empty() && all.open() == MAX_WAITING / 2);
    }
}
