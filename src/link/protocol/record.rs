//! The records inside each HTTP/2 stream.
//!
//! HTTP/2 gives every stream the same window, which is either too small for a long path or too
//! large to fill for thousands of stalled readers. So its windows are left wide open, and each
//! stream carries credit of its own.

pub const HEADER: usize = 4;
/// The largest number that a header holds.
pub const MAX_VALUE: usize = (1 << 24) - 1;

const DATA: u8 = 0x00;
/// Types from here up have no payload.
const FIRST_BARE: u8 = 0x80;
const CREDIT: u8 = 0x80;
const RETURN: u8 = 0x81;
const END: u8 = 0x82;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    /// A record's payload, or as much of it as has arrived.
    Data(&'a [u8]),
    /// The other end may send this many more bytes.
    Credit(usize),
    /// The sender gives up this much of its credit.
    Return(usize),
    /// No more data follows, and none is missing.
    End,
}

impl Record<'_> {
    /// Values must not exceed [`MAX_VALUE`].
    pub fn header(&self) -> [u8; HEADER] {
        let (kind, value) = match *self {
            Self::Data(payload) => (DATA, payload.len()),
            Self::Credit(bytes) => (CREDIT, bytes),
            Self::Return(bytes) => (RETURN, bytes),
            Self::End => (END, 0),
        };
        let [.., high, middle, low] = value.to_be_bytes();
        [kind, high, middle, low]
    }
}

/// Finds records in bytes that arrive in any pieces, and skips those of unknown types.
#[derive(Debug, Default)]
pub struct Decoder {
    header: [u8; HEADER],
    header_len: usize,
    payload_left: usize,
}

impl Decoder {
    /// Takes the next record off the front of `input`. `None` means that `input` is used up.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Option<Record<'a>> {
        loop {
            if self.payload_left > 0 && !input.is_empty() {
                let payload = input.split_off(..self.payload_left.min(input.len()))?;
                self.payload_left -= payload.len();
                if self.header[0] == DATA {
                    return Some(Record::Data(payload));
                }
                continue;
            }
            self.header[self.header_len] = *input.split_off_first()?;
            self.header_len = (self.header_len + 1) % HEADER;
            if self.header_len > 0 {
                continue;
            }
            let [kind, high, middle, low] = self.header;
            let value = u32::from_be_bytes([0, high, middle, low]) as usize;
            match kind {
                CREDIT => return Some(Record::Credit(value)),
                RETURN => return Some(Record::Return(value)),
                END => return Some(Record::End),
                ..FIRST_BARE => self.payload_left = value,
                _ => {}
            }
        }
    }
}
