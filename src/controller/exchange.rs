//! The bytes of one relay in both directions: frames in, verdicts applied, frames out. No sockets.

use std::time::SystemTime;

use bytes::Bytes;

use super::recorder::ConnectionRecorder;
use crate::inspect::{LoginReply, Session, Subrequest, Subresponse, Verdict};
use crate::net::frames::{BadFrame, Outbox, Progress, Reader, Received, Role};
use crate::telemetry::{Reason, Refusal};

/// Inspecting more than this could keep a runtime thread from other connections for too long.
const LARGE: usize = 512 << 10;

/// Why a relay ends.
#[derive(Debug)]
pub enum CloseCause {
    ConsumerLeft,
    ControllerLost,
    Refused(Refusal),
    /// The relay's slot went to another connection, so the close frame gets one attempt.
    Evicted(Reason),
    Stopping,
}

/// What the session must decide on.
enum Input {
    Request(Vec<u8>),
    Reply(Vec<u8>),
    Subresponse(u64, Subresponse),
}

/// An input that is too large to inspect on a runtime thread.
struct Deferred {
    input: Input,
    size: usize,
    /// What came behind it in the same read.
    rest: Vec<u8>,
}

pub struct Exchange {
    pub session: Session,
    pub recorder: ConnectionRecorder,
    from_consumer: Reader,
    from_controller: Reader,
    pub to_consumer: Outbox,
    pub to_controller: Outbox,
    /// The gateway's own replies since `to_consumer` was last empty. The controller puts no back-pressure on these.
    pub own_answers: usize,
    /// The requests to make beside the relay, each with its call's id.
    pub subrequests: Vec<(u64, Subrequest)>,
    deferred: Option<Box<Deferred>>,
}

impl Exchange {
    pub fn new(session: Session, recorder: ConnectionRecorder) -> Self {
        Self {
            session,
            recorder,
            from_consumer: Reader::new(Role::Server),
            from_controller: Reader::new(Role::Client),
            to_consumer: Outbox::new(Role::Server),
            to_controller: Outbox::new(Role::Client),
            own_answers: 0,
            subrequests: Vec::new(),
            deferred: None,
        }
    }

    /// What has been received and not yet inspected.
    pub fn held(&self) -> usize {
        let deferred = self.deferred.as_deref().map_or(0, |deferred| match &deferred.input {
            Input::Request(message) | Input::Reply(message) => message.len() + deferred.rest.len(),
            Input::Subresponse(_, response) => response.size(),
        });
        self.from_consumer.held() + self.from_controller.held() + deferred
    }

    pub fn request_progress(&self) -> Option<Progress> {
        self.from_consumer.progress()
    }

    /// The size of what waits for [`Exchange::inspect_deferred`]. Until then, no new read may begin.
    pub fn deferred_size(&self) -> Option<usize> {
        self.deferred.as_ref().map(|deferred| deferred.size)
    }

    /// Blocks for up to a second.
    pub fn inspect_deferred(&mut self, now: SystemTime) -> Result<(), CloseCause> {
        let Some(deferred) = self.deferred.take() else { return Ok(()) };
        let Deferred { input, rest, .. } = *deferred;
        let go_on = if let Input::Request(_) = input { Self::consumer_sent } else { Self::controller_sent };
        self.inspect(input, now)?;
        go_on(self, &rest, now)
    }

    pub fn consumer_sent(&mut self, mut bytes: &[u8], now: SystemTime) -> Result<(), CloseCause> {
        while !self.set_aside(bytes) {
            let (limit, reason) = self.session.request_limit();
            let message = match self.from_consumer.next(&mut bytes, limit) {
                Ok(None) => return Ok(()),
                Ok(Some(Received::Message(message))) => message,
                Ok(Some(Received::Ping(payload))) => {
                    self.own_answers += 1;
                    self.to_consumer.pong(&payload);
                    continue;
                }
                Ok(Some(Received::Close)) => return Err(CloseCause::ConsumerLeft),
                Err(BadFrame::TooLarge) => return Err(CloseCause::Refused(Refusal::limit(reason))),
                Err(BadFrame::Protocol) => {
                    return Err(CloseCause::Refused(Refusal::new(
                        Reason::Malformed,
                        "not a valid WebSocket frame",
                    )));
                }
            };
            self.recorder.count_call();
            self.take(message.len(), Input::Request(message), now)?;
        }
        Ok(())
    }

    pub fn controller_sent(&mut self, mut bytes: &[u8], now: SystemTime) -> Result<(), CloseCause> {
        while !self.set_aside(bytes) {
            match self.from_controller.next(&mut bytes, self.session.rules().shared.limits.max_message) {
                Ok(None) => return Ok(()),
                Ok(Some(Received::Message(message))) => {
                    self.take(message.len(), Input::Reply(message), now)?
                }
                Ok(Some(Received::Ping(payload))) => self.to_controller.pong(&payload),
                Err(BadFrame::TooLarge) => {
                    return Err(CloseCause::Refused(Refusal::limit(Reason::MaxMessage)));
                }
                Ok(Some(Received::Close)) | Err(BadFrame::Protocol) => {
                    return Err(CloseCause::ControllerLost);
                }
            }
        }
        Ok(())
    }

    pub fn resume(&mut self, id: u64, response: Subresponse, now: SystemTime) -> Result<(), CloseCause> {
        // What was held is written again, with the new macaroons or the secret's value.
        self.take(self.session.held_by(id) + response.size(), Input::Subresponse(id, response), now)
    }

    /// Keeps `bytes` for later if they must wait behind a deferred message.
    fn set_aside(&mut self, bytes: &[u8]) -> bool {
        self.deferred.as_mut().map(|deferred| deferred.rest.extend_from_slice(bytes)).is_some()
    }

    fn take(&mut self, size: usize, input: Input, now: SystemTime) -> Result<(), CloseCause> {
        if size <= LARGE {
            return self.inspect(input, now);
        }
        self.deferred = Some(Box::new(Deferred { input, size, rest: Vec::new() }));
        Ok(())
    }

    fn inspect(&mut self, input: Input, now: SystemTime) -> Result<(), CloseCause> {
        match input {
            Input::Request(message) => {
                // The session may keep it, and `max_buffered` counts no spare capacity.
                let message = Bytes::from(message.into_boxed_slice());
                let verdict = self.session.request(&message, now, &mut self.recorder);
                self.apply(verdict, &message, |exchange| &mut exchange.to_controller)
            }
            Input::Reply(message) => {
                if self.session.awaits_anonymous_login_reply()
                    && let Ok(reply) = LoginReply::read(&message)
                {
                    self.recorder.backend.compare_login(
                        self.session.path(),
                        &reply,
                        Some(self.recorder.source),
                    );
                }
                let verdict = self.session.reply(&message, now, &mut self.recorder);
                self.apply(verdict, &message, |exchange| &mut exchange.to_consumer)
            }
            Input::Subresponse(id, response) => {
                let verdict = self.session.resume(id, response, now, &mut self.recorder);
                self.apply(verdict, &[], |exchange| &mut exchange.to_controller)
            }
        }
    }

    fn apply(
        &mut self,
        verdict: Verdict,
        message: &[u8],
        onward: fn(&mut Self) -> &mut Outbox,
    ) -> Result<(), CloseCause> {
        match verdict {
            Verdict::Forward => onward(self).message(message),
            Verdict::Rewrite(text) => onward(self).owned_message(text.into()),
            Verdict::Splice(spliced) => onward(self).joined_message(&spliced.parts()),
            Verdict::Answer(text) => {
                self.own_answers += 1;
                self.to_consumer.message(text.as_bytes());
            }
            Verdict::Answers(texts) => {
                self.own_answers += texts.len();
                texts.iter().for_each(|text| self.to_consumer.message(text.as_bytes()));
            }
            Verdict::Hold { id, requests } => {
                self.subrequests.extend(requests.into_iter().map(|request| (id, request)))
            }
            Verdict::Discard => {}
            Verdict::Close(refusal) => return Err(CloseCause::Refused(refusal)),
        }
        Ok(())
    }
}
