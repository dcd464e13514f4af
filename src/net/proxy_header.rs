//! The PROXY protocol header, in which a load balancer names the caller that it forwards.

use std::io;
use std::net::SocketAddr;

use ppp::{v1, v2};
use tokio::io::{AsyncRead, AsyncReadExt};

/// `PROXY UNKNOWN\r\n`. This much can be read before the version is known.
const SHORTEST: usize = 15;
const LONGEST_V1: usize = 107;
/// A version 2 header up to and including its length field.
const V2_FIXED: usize = 16;
/// Room for the extensions that cloud load balancers add.
const LONGEST_V2: usize = 4096;

/// Consumes a version 1 or 2 header, and not a byte more. The caller bounds the time.
///
/// Returns `None` if the header names no TCP caller, as in a load balancer's own health check.
pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<SocketAddr>> {
    let mut header = Vec::with_capacity(LONGEST_V1);
    loop {
        let missing = missing_at_least(&header)?;
        if missing == 0 {
            return caller(&header);
        }
        let filled = header.len();
        header.resize(filled + missing, 0);
        match stream.read(&mut header[filled..]).await? {
            0 => {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "closed before a whole PROXY header",
                ));
            }
            count => header.truncate(filled + count),
        }
    }
}

/// How many more bytes certainly belong to the header that begins with `start`.
fn missing_at_least(start: &[u8]) -> io::Result<usize> {
    let may_be = |prefix: &[u8]| start.iter().zip(prefix).all(|(seen, expected)| seen == expected);
    let is_text = may_be(b"PROXY ");
    if !is_text && !may_be(v2::PROTOCOL_PREFIX) {
        return Err(invalid("is missing"));
    }
    let (length, longest) = match start {
        _ if start.len() < SHORTEST => return Ok(SHORTEST - start.len()),
        [.., b'\r', b'\n'] if is_text => (start.len(), LONGEST_V1),
        [.., b'\r'] if is_text => (start.len() + 1, LONGEST_V1),
        _ if is_text => (start.len() + 2, LONGEST_V1),
        _ => match start.get(V2_FIXED - 2..V2_FIXED) {
            Some(&[high, low]) => (V2_FIXED + usize::from(u16::from_be_bytes([high, low])), LONGEST_V2),
            _ => (V2_FIXED, LONGEST_V2),
        },
    };
    if length > longest {
        return Err(invalid("is too long"));
    }
    Ok(length - start.len())
}

fn caller(header: &[u8]) -> io::Result<Option<SocketAddr>> {
    let caller: SocketAddr = if header.starts_with(v2::PROTOCOL_PREFIX) {
        let parsed = v2::Header::try_from(header).map_err(|_| invalid("is malformed"))?;
        match parsed.addresses {
            _ if parsed.command == v2::Command::Local => return Ok(None),
            v2::Addresses::IPv4(ends) => (ends.source_address, ends.source_port).into(),
            v2::Addresses::IPv6(ends) => (ends.source_address, ends.source_port).into(),
            v2::Addresses::Unspecified | v2::Addresses::Unix(_) => return Ok(None),
        }
    } else {
        let parsed = v1::Header::try_from(header).ok().filter(|parsed| parsed.header.len() == header.len());
        match parsed.ok_or_else(|| invalid("is malformed"))?.addresses {
            v1::Addresses::Tcp4(ends) => (ends.source_address, ends.source_port).into(),
            v1::Addresses::Tcp6(ends) => (ends.source_address, ends.source_port).into(),
            v1::Addresses::Unknown => return Ok(None),
        }
    };
    Ok(Some(SocketAddr::new(caller.ip().to_canonical(), caller.port())))
}

fn invalid(problem: &str) -> io::Error {
    let remedy = "have the load balancer send version 1 or 2, or take it out of proxy_protocol_from";
    io::Error::new(io::ErrorKind::InvalidData, format!("the PROXY header {problem}; {remedy}"))
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    fn binary(command: u8, family: u8, body: &[u8]) -> Vec<u8> {
        let length = u16::try_from(body.len()).unwrap().to_be_bytes();
        [v2::PROTOCOL_PREFIX, &[0x20 | command, family], &length, body].concat()
    }

    #[tokio::test]
    async fn exactly_the_header_is_consumed_however_it_is_split() {
        let ends = [198, 51, 100, 7, 10, 0, 0, 1, 0x0f, 0xa0, 0, 80];
        let caller = Some("198.51.100.7:4000");
        for (header, expected) in [
            (b"PROXY TCP4 198.51.100.7 10.0.0.1 4000 80\r\n".to_vec(), caller),
            (b"PROXY TCP4 198.51.100.7 10.0.0.1 4000 443\r\n".to_vec(), caller),
            (b"PROXY TCP6 ::ffff:198.51.100.7 ::1 4000 80\r\n".to_vec(), caller),
            (b"PROXY TCP6 2001:db8::7 ::1 4000 80\r\n".to_vec(), Some("[2001:db8::7]:4000")),
            (b"PROXY UNKNOWN\r\n".to_vec(), None),
            (binary(1, 0x11, &ends), caller),
            (binary(1, 0x11, &[&ends[..], &[4, 0, 2, b'\r', b'\n']].concat()), caller),
            (binary(0, 0x11, &ends), None),
            (binary(0, 0, &[]), None),
        ] {
            for piece in [1, 2, 7, 1000] {
                let (mut sender, mut receiver) = tokio::io::duplex(piece);
                let sent = [&header[..], b"\r\npayload"].concat();
                tokio::spawn(async move { sender.write_all(&sent).await });
                assert_eq!(read(&mut receiver).await.unwrap(), expected.map(|text| text.parse().unwrap()));
                let mut rest = String::new();
                receiver.read_to_string(&mut rest).await.unwrap();
                assert_eq!(rest, "\r\npayload");
            }
        }
    }

    #[tokio::test]
    async fn a_bad_header_is_refused_with_its_cause() {
        for (sent, cause) in [
            (b"\x16".to_vec(), "is missing"),
            (b"PROXY TCP4 198.51.100.7 nowhere 4000 80\r\n".to_vec(), "is malformed"),
            (b"PROXY TCP4 198.51".to_vec(), "closed before"),
            ([&b"PROXY UNKNOWN "[..], &[b'x'; 200]].concat(), "is too long"),
            (binary(1, 0x11, &[0; 5000]), "is too long"),
            (binary(1, 0x11, &[0; 4]), "is malformed"),
            (binary(7, 0, &[]), "is malformed"),
        ] {
            let error = read(&mut &sent[..]).await.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
