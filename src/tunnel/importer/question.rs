//! One DNS question and its answer, as bytes. No I/O.

use std::net::Ipv4Addr;

use hickory_resolver::proto::op::{Edns, Header, Message, MessageType, Metadata, OpCode, ResponseCode};
use hickory_resolver::proto::rr::{DNSClass, RData, Record, RecordType};
use hickory_resolver::proto::serialize::binary::BinDecodable;

use crate::net::Host;

const TTL: u32 = 30;
/// Far more than a question with every EDNS option takes.
pub const MAX_QUESTION: usize = 1232;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Address(Ipv4Addr),
    NoSuchName,
    /// It cannot be known now. Unlike NXDOMAIN, this is not remembered.
    Failure,
    /// The name is not imported, or the caller may not ask.
    Refused,
}

pub struct Question(Message);

/// With the reply to send, unless the packet is too short for one or is itself a reply.
pub struct BadQuestion(pub Option<Vec<u8>>);

impl Question {
    pub fn parse(packet: &[u8]) -> Result<Self, BadQuestion> {
        let header = Header::from_bytes(packet).ok().map(|header| header.metadata);
        let header =
            header.filter(|header| header.message_type == MessageType::Query).ok_or(BadQuestion(None))?;
        let error = |code| BadQuestion(reply(&header, code).to_vec().ok());
        if header.op_code != OpCode::Query {
            return Err(error(ResponseCode::NotImp));
        }
        match Message::from_vec(packet) {
            Ok(message) if message.queries.len() == 1 => Ok(Self(message)),
            _ => Err(error(ResponseCode::FormErr)),
        }
    }

    /// In lower case. `None` if it is no host name, or is asked for in another class.
    pub fn name(&self) -> Option<Host> {
        let query = self.0.queries.first().filter(|query| query.query_class == DNSClass::IN)?;
        // A dot inside a label is written with a backslash, which no host name has.
        Host::parse(&query.name.to_ascii()).ok().filter(|host| host.name().is_some())
    }

    /// Other types of a name that exists are empty answers.
    pub fn answer(&self, answer: Answer) -> Option<Vec<u8>> {
        let code = match answer {
            Answer::Address(_) => ResponseCode::NoError,
            Answer::NoSuchName => ResponseCode::NXDomain,
            Answer::Failure => ResponseCode::ServFail,
            Answer::Refused => ResponseCode::Refused,
        };
        let (mut message, query) = (reply(&self.0.metadata, code), self.0.queries.first()?);
        message.add_query(query.clone());
        if let (Answer::Address(address), RecordType::A | RecordType::ANY) = (answer, query.query_type) {
            message.add_answer(Record::from_rdata(query.name.clone(), TTL, RData::A(address.into())));
        }
        if self.0.edns.is_some() {
            let mut edns = Edns::new();
            edns.set_max_payload(MAX_QUESTION as u16);
            message.set_edns(edns);
        }
        message.to_vec().ok()
    }
}

fn reply(to: &Metadata, code: ResponseCode) -> Message {
    let mut message = Message::error_msg(to.id, to.op_code, code);
    let is_ours = matches!(code, ResponseCode::NoError | ResponseCode::NXDomain);
    // Stub resolvers take an answer with neither flag for a referral, and ask their next server.
    (message.metadata.authoritative, message.metadata.recursion_available) = (is_ours, is_ours);
    message.metadata.recursion_desired = to.recursion_desired;
    message
}

#[cfg(test)]
mod tests {
    use hickory_resolver::proto::op::Query;
    use hickory_resolver::proto::rr::Name;

    use super::*;

    fn packet(name: Name, kind: RecordType) -> Vec<u8> {
        Message::query().add_query(Query::query(name, kind)).to_vec().unwrap()
    }

    fn answered(kind: RecordType, answer: Answer) -> (ResponseCode, Vec<String>) {
        let question = Question::parse(&packet(Name::from_ascii("PG.db.").unwrap(), kind)).ok().unwrap();
        assert_eq!(question.name(), Some(Host::Name("pg.db".into())));
        let reply = Message::from_vec(&question.answer(answer).unwrap()).unwrap();
        (reply.metadata.response_code, reply.answers.iter().map(ToString::to_string).collect())
    }

    #[test]
    fn a_name_is_answered_as_it_was_spelt_and_only_with_an_ipv4_address() {
        let found = Answer::Address([198, 18, 0, 7].into());
        assert_eq!(
            answered(RecordType::A, found),
            (ResponseCode::NoError, vec!["PG.db. 30 IN A 198.18.0.7".into()])
        );
        assert_eq!(answered(RecordType::AAAA, found), (ResponseCode::NoError, vec![]));
        assert_eq!(answered(RecordType::SRV, Answer::NoSuchName), (ResponseCode::NXDomain, vec![]));
    }

    #[test]
    fn a_dot_inside_a_label_does_not_make_a_subdomain() {
        let name = Name::from_labels([&b"pg.db"[..]]).unwrap();
        assert_eq!(Question::parse(&packet(name, RecordType::A)).ok().unwrap().name(), None);
    }

    #[test]
    fn a_broken_question_gets_a_bare_error_and_a_reply_gets_nothing() {
        let mut bytes = packet(Name::from_ascii("pg.db.").unwrap(), RecordType::A);
        let reply = Question::parse(&bytes[..15]).err().unwrap().0.unwrap();
        assert_eq!(
            (reply.len(), Message::from_vec(&reply).unwrap().metadata.response_code),
            (12, ResponseCode::FormErr)
        );
        assert_eq!(Question::parse(&bytes[..11]).err().unwrap().0, None);
        bytes[2] |= 0x80;
        assert_eq!(Question::parse(&bytes).err().unwrap().0, None);
    }
}
