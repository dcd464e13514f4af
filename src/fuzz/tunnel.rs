//! What an importer and an exporter read: a DNS question, a probe and its reply.

use hickory_resolver::proto::op::{Message, MessageType};

use crate::net::HostSet;
use crate::tunnel::probe::{MAX_REPLY, Probe, Reply};
use crate::tunnel::question::{Answer, BadQuestion, Question};

/// What any DNS client takes over UDP.
const MAX_ANSWER: usize = 512;

pub fn tunnel(input: &[u8]) {
    let answer = match Question::parse(input) {
        Ok(question) => {
            if let Some(host) = question.name() {
                // The exporter must be asked for the very name that the answer is for.
                assert_eq!(Probe::parse(&host.to_string()), Ok(Probe::Resolve(host)));
            }
            question.answer(Answer::Address { address: [198, 18, 0, 7].into(), zone: "db".into() }, true)
        }
        Err(BadQuestion(reply)) => reply,
    };
    if let Some(answer) = answer {
        assert!(answer.len() <= MAX_ANSWER && answer[..2] == input[..2]);
        assert_eq!(Message::from_vec(&answer).unwrap().metadata.message_type, MessageType::Response);
        // Two importers must not answer each other for ever.
        assert!(matches!(Question::parse(&answer), Err(BadQuestion(None))));
    }

    let text = String::from_utf8_lossy(input);
    if let Ok(probe) = Probe::parse(&text) {
        assert_eq!(Probe::parse(&probe.to_string()), Ok(probe));
    }
    if let Ok(hosts) = text.parse::<HostSet>() {
        assert_eq!(hosts.to_string().parse(), Ok(hosts));
    }
    assert!(Reply::parse(input).render().len() as u64 <= MAX_REPLY);
}
