//! From text to the lazy tree.

use super::scan::{Scanner, Unread};
use super::{Json, JsonError, Object};

/// An opened value takes some 64 bytes however short its text, so their count needs a bound of its own.
/// What stays unopened takes nothing, and is not counted.
pub(super) const MAX_OPENED: usize = 250_000;
/// An object starts with room for this many members.
pub(super) const USUAL_MEMBERS: usize = 8;

/// Which containers to open while parsing.
pub enum ParsePlan {
    /// An object and these of its members, or an array and none of its elements.
    Members(&'static [(&'static str, ParsePlan)]),
    /// An array and each of its elements.
    Each(&'static ParsePlan),
}

impl ParsePlan {
    pub const TOP: Self = Self::Members(&[]);
}

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Result<Self, JsonError> {
        Self::parse_with(text, &ParsePlan::TOP)
    }

    /// The same result as [`Json::parse`], in one pass where the caller knows what it will open.
    pub fn parse_with(text: &'a str, plan: &ParsePlan) -> Result<Self, JsonError> {
        Self::read(text, plan, Unread::Validate)
    }

    /// The same result for valid JSON. Of a container that stays unopened only the end is found, so other text may
    /// pass too. It is only for a message that Juju will decode next.
    pub fn skim(text: &'a str, plan: &ParsePlan) -> Result<Self, JsonError> {
        Self::read(text, plan, Unread::Skim)
    }

    fn read(text: &'a str, plan: &ParsePlan, unread: Unread) -> Result<Self, JsonError> {
        // Opening also fails on too many values, or a key that is no text. The caller may never read those.
        open(text, plan, unread)
            .or_else(|_| Scanner::whole(text, Unread::Validate, Scanner::span).map(Self::Unopened))
    }

    pub fn array(&mut self) -> Result<&mut Vec<Self>, JsonError> {
        match self.opened('[')? {
            Self::Array(elements) => Ok(elements),
            _ => Err(JsonError::Expected("an array")),
        }
    }

    /// An object whose keys are data, such as relation settings.
    pub fn map(&mut self) -> Result<&mut Object<'a>, JsonError> {
        match self.opened('{')? {
            Self::Object(object) => Ok(object),
            _ => Err(JsonError::Expected("an object")),
        }
    }

    /// An object that Go decodes into a struct, where keys match in any case and repeated ones merge.
    pub fn fields(&mut self) -> Result<&mut Object<'a>, JsonError> {
        let object = self.map()?;
        object.check_distinct()?;
        Ok(object)
    }

    fn opened(&mut self, bracket: char) -> Result<&mut Self, JsonError> {
        if let Self::Unopened(text) = *self
            && text.starts_with(bracket)
        {
            *self = open(text, &ParsePlan::TOP, Unread::Skim)?;
        }
        Ok(self)
    }
}

fn open<'a>(text: &'a str, plan: &ParsePlan, unread: Unread) -> Result<Json<'a>, JsonError> {
    Scanner::whole(text, unread, |scanner| next_value(scanner, Some(plan)))
}

#[inline(always)]
pub(super) fn next_value<'a>(
    scanner: &mut Scanner<'a>,
    plan: Option<&ParsePlan>,
) -> Result<Json<'a>, JsonError> {
    Opener { opened: 0 }.value(scanner, plan)
}

struct Opener {
    opened: usize,
}

impl Opener {
    #[inline(always)]
    fn value<'a>(
        &mut self,
        scanner: &mut Scanner<'a>,
        plan: Option<&ParsePlan>,
    ) -> Result<Json<'a>, JsonError> {
        match plan.and_then(|plan| Some((plan, scanner.peek()?))) {
            Some((ParsePlan::Members(wanted), b'{')) => self.object(scanner, wanted),
            Some((ParsePlan::Each(_), b'{')) => self.object(scanner, &[]),
            Some((ParsePlan::Each(plan), b'[')) => self.array(scanner, Some(plan)),
            Some((ParsePlan::Members(_), b'[')) => self.array(scanner, None),
            _ => scanner.span().map(Json::Unopened),
        }
    }

    fn array<'a>(
        &mut self,
        scanner: &mut Scanner<'a>,
        plan: Option<&ParsePlan>,
    ) -> Result<Json<'a>, JsonError> {
        let mut elements = Vec::new();
        scanner.array(|scanner| {
            elements.push(self.value(scanner, plan)?);
            self.count(1)
        })?;
        Ok(Json::Array(elements))
    }

    fn object<'a>(
        &mut self,
        scanner: &mut Scanner<'a>,
        wanted: &[(&str, ParsePlan)],
    ) -> Result<Json<'a>, JsonError> {
        self.count(USUAL_MEMBERS)?;
        let mut object = Object::with_capacity(USUAL_MEMBERS);
        scanner.object(|scanner, key| {
            let key = scanner.decode(key)?;
            // Two pushes, because a value that may be either kind is built in memory and then copied.
            match wanted.iter().find(|(name, _)| *name == key) {
                Some((_, plan)) => object.push(key, self.value(scanner, Some(plan))?),
                None => object.push(key, Json::Unopened(scanner.span()?)),
            }
            self.count(1)
        })?;
        Ok(Json::Object(object))
    }

    fn count(&mut self, values: usize) -> Result<(), JsonError> {
        self.opened += values;
        if self.opened > MAX_OPENED { Err(JsonError::TooMany) } else { Ok(()) }
    }
}
