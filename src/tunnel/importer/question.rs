//! One DNS question and its answer, as bytes. No I/O.

use std::net::Ipv4Addr;

use hickory_resolver::proto::op::{
    Edns, Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode,
};
use hickory_resolver::proto::rr::rdata::{NULL, SOA};
use hickory_resolver::proto::rr::{DNSClass, Name, RData, Record, RecordType};
use hickory_resolver::proto::serialize::binary::BinDecodable;

use crate::net::Host;

const TTL: u32 = 30;
/// Short, because a unit's name is often asked for just before it exists.
const NO_SUCH_NAME_TTL: u32 = 5;
/// Far more than a question with every EDNS option takes.
pub const MAX_QUESTION: usize = 1232;
/// A type for private use. Only an importer has a record of it, so the answer shows where a question went.
pub const SELF_TEST: RecordType = RecordType::Unknown(65_372);

/// A `zone` is the imported one that holds the name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Address {
        address: Ipv4Addr,
        zone: String,
    },
    NoSuchName {
        zone: String,
    },
    /// What this machine's own DNS said of a name that is not imported.
    Forwarded(ResponseCode, Vec<Record>),
    SelfTest,
    /// It cannot be known now. Unlike NXDOMAIN, this is not remembered.
    Failure,
    /// The name is not imported, or the caller may not ask.
    Refused,
}

impl Answer {
    pub fn code(&self) -> ResponseCode {
        match self {
            Self::Address { .. } | Self::SelfTest => ResponseCode::NoError,
            Self::NoSuchName { .. } => ResponseCode::NXDomain,
            Self::Forwarded(code, _) => *code,
            Self::Failure => ResponseCode::ServFail,
            Self::Refused => ResponseCode::Refused,
        }
    }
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
            Ok(message) if message.queries.len() != 1 => Err(error(ResponseCode::FormErr)),
            Ok(message) if message.version() > 0 => {
                Err(BadQuestion(Self(message).reply(ResponseCode::BADVERS).to_vec().ok()))
            }
            Ok(message) => Ok(Self(message)),
            Err(_) => Err(error(ResponseCode::FormErr)),
        }
    }

    /// In lower case. `None` if it is no host name, or is asked for in another class.
    pub fn name(&self) -> Option<Host> {
        let query = self.0.queries.first().filter(|query| query.query_class == DNSClass::IN)?;
        // A dot inside a label is written with a backslash, which no host name has.
        Host::parse(&query.name.to_ascii()).ok().filter(|host| host.name().is_some())
    }

    pub fn query(&self) -> &Query {
        &self.0.queries[0]
    }

    /// Other types of a name that exists are empty answers. One that is too long for a datagram is cut.
    pub fn answer(&self, answer: Answer, is_datagram: bool) -> Option<Vec<u8>> {
        let (mut message, Query { name, query_type, .. }) = (self.reply(answer.code()), self.query());
        let record = |ttl, data| Record::from_rdata(name.clone(), ttl, data);
        match answer {
            Answer::Address { address, .. } if matches!(query_type, RecordType::A | RecordType::ANY) => {
                message.answers.push(record(TTL, RData::A(address.into())));
            }
            Answer::Address { zone, .. } => message.authorities.extend(start_of_authority(&zone, TTL)),
            Answer::NoSuchName { zone } => {
                message.authorities.extend(start_of_authority(&zone, NO_SUCH_NAME_TTL))
            }
            Answer::Forwarded(_, records) => message.answers = records,
            Answer::SelfTest => {
                message
                    .answers
                    .push(record(0, RData::Unknown { code: SELF_TEST, rdata: NULL::with(vec![1]) }));
            }
            Answer::Failure | Answer::Refused => {}
        }
        let (bytes, limit) = (message.to_vec().ok()?, usize::from(self.0.max_payload()).min(MAX_QUESTION));
        if is_datagram && bytes.len() > limit { message.truncate().to_vec().ok() } else { Some(bytes) }
    }

    fn reply(&self, code: ResponseCode) -> Message {
        let mut message = reply(&self.0.metadata, code);
        message.add_query(self.query().clone());
        if self.0.edns.is_some() {
            let mut edns = Edns::new();
            edns.set_max_payload(MAX_QUESTION as u16);
            message.set_edns(edns);
        }
        message
    }
}

/// Without it a forwarder may not remember an empty answer (RFC 2308), and asks across the clouds each time.
fn start_of_authority(zone: &str, ttl: u32) -> Option<Record> {
    let zone = Name::from_ascii(format!("{zone}.")).ok()?;
    let data = SOA::new(zone.clone(), Name::root(), 1, 3600, 600, 86400, ttl);
    Some(Record::from_rdata(zone, ttl, RData::SOA(data)))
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
    use super::*;

    fn packet(name: Name, kind: RecordType) -> Vec<u8> {
        Message::query().add_query(Query::query(name, kind)).to_vec().unwrap()
    }

    fn answered(kind: RecordType, answer: Answer) -> (ResponseCode, Vec<String>) {
        let question = Question::parse(&packet(Name::from_ascii("PG.db.").unwrap(), kind)).ok().unwrap();
        assert_eq!(question.name(), Some(Host::Name("pg.db".into())));
        let reply = Message::from_vec(&question.answer(answer, true).unwrap()).unwrap();
        (
            reply.metadata.response_code,
            reply.answers.iter().chain(&reply.authorities).map(ToString::to_string).collect(),
        )
    }

    #[test]
    fn a_name_is_answered_as_it_was_spelt_and_an_empty_answer_may_be_remembered() {
        let found = Answer::Address { address: [198, 18, 0, 7].into(), zone: "db".into() };
        assert_eq!(
            answered(RecordType::A, found.clone()),
            (ResponseCode::NoError, vec!["PG.db. 30 IN A 198.18.0.7".into()])
        );
        let soa = |ttl| vec![format!("db. {ttl} IN SOA db. . 1 3600 600 86400 {ttl}")];
        assert_eq!(answered(RecordType::AAAA, found), (ResponseCode::NoError, soa(30)));
        let absent = Answer::NoSuchName { zone: "db".into() };
        assert_eq!(answered(RecordType::SRV, absent), (ResponseCode::NXDomain, soa(5)));
    }

    #[test]
    fn an_unknown_edns_version_gets_badvers_and_version_0() {
        let mut question =
            Message::from_vec(&packet(Name::from_ascii("pg.db.").unwrap(), RecordType::A)).unwrap();
        question.set_edns(Edns::new().set_version(1).clone());
        let reply =
            Message::from_vec(&Question::parse(&question.to_vec().unwrap()).err().unwrap().0.unwrap())
                .unwrap();
        assert_eq!((u16::from(reply.metadata.response_code), reply.edns.unwrap().version()), (16, 0));
    }

    #[test]
    fn a_long_answer_is_cut_only_in_a_datagram() {
        let name = Name::from_ascii("pg.db.").unwrap();
        let question = Question::parse(&packet(name.clone(), RecordType::A)).ok().unwrap();
        let record =
            |last| Record::from_rdata(name.clone(), 1, RData::A(Ipv4Addr::new(10, 0, 0, last).into()));
        for (is_datagram, expected) in [(true, (true, 0)), (false, (false, 99))] {
            let answer = Answer::Forwarded(ResponseCode::NoError, (0..99).map(record).collect());
            let reply = Message::from_vec(&question.answer(answer, is_datagram).unwrap()).unwrap();
            assert_eq!((reply.metadata.truncation, reply.answers.len()), expected);
        }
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
