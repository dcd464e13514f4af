//! Builds a value with some of its addresses replaced, by copying the runs between them.

use std::ops::Range;

use super::hosts::{Mention, PortPlace};

pub struct Edits<'t> {
    old: &'t str,
    /// Goes before and after the new text.
    quote: &'static str,
    new: String,
    copied: usize,
    is_changed: bool,
    /// A `port=` further on, whose host is replaced already.
    later_port: Option<(Range<usize>, u16)>,
}

impl<'t> Edits<'t> {
    pub fn new(old: &'t str, quote: &'static str) -> Self {
        Self { old, quote, new: String::new(), copied: 0, is_changed: false, later_port: None }
    }

    /// Mentions must come in order. Returns whether the text now gives the service's port too.
    pub fn replace(&mut self, mention: &Mention<'_>, service: &str, port: u16) -> bool {
        self.put_port_before(mention.span.start);
        let gives_port = match &mention.port_place {
            PortPlace::Joined | PortPlace::Scheme => true,
            PortPlace::Field(span) if span.start >= mention.span.end && self.later_port.is_none() => {
                self.later_port = Some((span.clone(), port));
                true
            }
            PortPlace::Field(span) if self.copied <= span.start && span.end <= mention.span.start => {
                self.put(span.clone(), &port.to_string());
                true
            }
            PortPlace::Field(_) | PortPlace::Apart => false,
        };
        self.put(mention.span.clone(), mention.replacement(service, port));
        gives_port
    }

    /// The new text, if it differs.
    pub fn finish(mut self) -> Option<String> {
        self.put_port_before(self.old.len());
        self.is_changed.then(|| self.new + &self.old[self.copied..] + self.quote)
    }

    fn put_port_before(&mut self, end: usize) {
        if let Some((span, port)) = self.later_port.take_if(|(span, _)| span.end <= end)
            && self.copied <= span.start
        {
            self.put(span, &port.to_string());
        }
    }

    fn put(&mut self, span: Range<usize>, text: &str) {
        if self.copied == 0 {
            self.new.reserve(self.old.len() + 64);
            self.new.push_str(self.quote);
        }
        self.new.push_str(&self.old[self.copied..span.start]);
        self.new.push_str(text);
        self.copied = span.end;
        self.is_changed = self.is_changed || *text != self.old[span];
    }
}
