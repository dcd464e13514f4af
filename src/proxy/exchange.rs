//! The bytes of one relay in both directions: frames in, verdicts applied, frames out. No sockets.

use std::time::SystemTime;

use super::books::Books;
use super::frames::{BadFrame, Outbox, Reader, Received, Role};
use crate::inspect::{Discharge, Refusal, Session, Verdict};

/// Why a relay ends.
pub enum End {
    ConsumerLeft,
    ControllerLost,
    Refused(Refusal),
    /// Its place went to another connection, so there is no time for a slow goodbye. Holds the limit's key.
    Evicted(&'static str),
    Stopping,
}

pub struct Exchange {
    pub session: Session,
    pub books: Books,
    from_consumer: Reader,
    from_controller: Reader,
    pub to_consumer: Outbox,
    pub to_controller: Outbox,
    /// Replies of our own since the consumer last kept up. Nothing upstream slows these down.
    pub own_answers: usize,
    /// The discharge requests to make: each call's id, and where to post.
    pub to_discharger: Vec<(u64, String)>,
}

impl Exchange {
    pub fn new(session: Session, books: Books) -> Self {
        Self {
            session,
            books,
            from_consumer: Reader::new(Role::Server),
            from_controller: Reader::new(Role::Client),
            to_consumer: Outbox::new(Role::Server),
            to_controller: Outbox::new(Role::Client),
            own_answers: 0,
            to_discharger: Vec::new(),
        }
    }

    pub fn held(&self) -> usize {
        self.from_consumer.held() + self.from_controller.held() + self.session.held()
    }

    pub fn consumer_sent(&mut self, mut bytes: &[u8], now: SystemTime) -> Result<(), End> {
        loop {
            let (limit, key) = self.session.request_limit();
            let message = match self.from_consumer.next(&mut bytes, limit) {
                Ok(None) => return Ok(()),
                Ok(Some(Received::Message(message))) => message,
                Ok(Some(Received::Ping(payload))) => {
                    self.own_answers += 1;
                    self.to_consumer.pong(&payload);
                    continue;
                }
                Ok(Some(Received::Close)) => return Err(End::ConsumerLeft),
                Err(BadFrame::TooLarge) => return Err(End::Refused(Refusal::limit(key))),
                Err(BadFrame::Protocol) => {
                    return Err(End::Refused(Refusal::denied("malformed", "not a valid WebSocket frame")));
                }
            };
            self.books.count_call();
            let verdict = self.session.request(&message, now, &mut self.books);
            self.apply(verdict, &message, |exchange| &mut exchange.to_controller)?;
        }
    }

    pub fn controller_sent(&mut self, mut bytes: &[u8], now: SystemTime) -> Result<(), End> {
        loop {
            match self.from_controller.next(&mut bytes, self.session.rules().shared.limits.max_message) {
                Ok(None) => return Ok(()),
                Ok(Some(Received::Message(message))) => {
                    let verdict = self.session.reply(&message, now, &mut self.books);
                    self.apply(verdict, &message, |exchange| &mut exchange.to_consumer)?;
                }
                Ok(Some(Received::Ping(payload))) => self.to_controller.pong(&payload),
                Err(BadFrame::TooLarge) => return Err(End::Refused(Refusal::limit("max_message"))),
                Ok(Some(Received::Close)) | Err(BadFrame::Protocol) => return Err(End::ControllerLost),
            }
        }
    }

    pub fn discharged(&mut self, id: u64, discharge: Discharge, now: SystemTime) -> Result<(), End> {
        let verdict = self.session.discharged(id, discharge, now, &mut self.books);
        self.apply(verdict, &[], |exchange| &mut exchange.to_controller)
    }

    fn apply(
        &mut self,
        verdict: Verdict,
        message: &[u8],
        onward: fn(&mut Self) -> &mut Outbox,
    ) -> Result<(), End> {
        match verdict {
            Verdict::Forward => onward(self).message(message),
            Verdict::Rewrite(text) => onward(self).message(text.as_bytes()),
            Verdict::Answer(text) => {
                self.own_answers += 1;
                self.to_consumer.message(text.as_bytes());
            }
            Verdict::Renew { id, target } => self.to_discharger.push((id, target)),
            Verdict::Discard => {}
            Verdict::Close(refusal) => return Err(End::Refused(refusal)),
        }
        Ok(())
    }
}
