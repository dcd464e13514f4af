//! A reply that waits for its secrets' values.

use std::collections::BTreeMap;

use crate::juju::json::{Json, JsonError, Object};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchOutcome {
    Fetched,
    /// The backend denied the token, or has no such secret.
    Refused,
    Failed,
}

pub struct Fetching {
    /// It has nothing of a listed backend any more.
    pub(super) reply: String,
    /// How many values are still being fetched.
    pub(super) awaited: usize,
    /// By the result's index: its `content.data`, or else what takes the result's place.
    ended: BTreeMap<usize, Result<String, String>>,
    /// Of `ended`, and of the requests that are under way.
    bytes: usize,
}

impl Fetching {
    pub(super) fn new(reply: String, awaited: usize, request_bytes: usize) -> Self {
        Self { reply, awaited, ended: BTreeMap::new(), bytes: request_bytes }
    }

    pub fn size(&self) -> usize {
        self.reply.len() + self.bytes
    }

    pub(super) fn end(&mut self, index: usize, json: Result<String, String>) {
        let (Ok(text) | Err(text)) = &json;
        self.bytes += text.len();
        self.awaited = self.awaited.saturating_sub(1);
        self.ended.insert(index, json);
    }

    /// The reply as the controller would have written it if it held the values itself.
    pub(super) fn finish(&self) -> Result<String, JsonError> {
        let mut reply = Json::parse(&self.reply)?;
        for (index, result) in results(&mut reply)?.iter_mut().enumerate() {
            match self.ended.get(&index) {
                Some(Ok(data)) => content(result.fields()?)?.set_field("data", Json::Unopened(data))?,
                Some(Err(error)) => *result = Json::Unopened(error),
                None => {}
            }
        }
        Ok(format!("{reply}\n"))
    }
}

pub(super) fn results<'j, 'a>(reply: &'j mut Json<'a>) -> Result<&'j mut [Json<'a>], JsonError> {
    reply.fields()?.fields("response")?.map_or(Ok(&mut []), |response| response.list("results"))
}

fn content<'j, 'a>(result: &'j mut Object<'a>) -> Result<&'j mut Object<'a>, JsonError> {
    result.fields("content")?.ok_or(JsonError::Expected("content"))
}
