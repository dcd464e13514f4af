//! PEM as it arrives by copy and paste: indented, on one line, or with escaped line ends.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::CertificateDer;

use super::{CaCert, ValueError};

impl CaCert {
    /// Pins the certificates in `text`, however it was laid out. Nothing else of `text` is kept.
    pub fn from_pem(text: &str) -> Result<Self, ValueError> {
        let blocks = certificate_blocks(text)?;
        let pem = blocks.iter().map(Block::render).collect();
        Ok(Self::Pinned {
            pem,
            roots: blocks.into_iter().map(|block| CertificateDer::from(block.der)).collect(),
        })
    }
}

/// The certificates in `text`, tidily laid out.
pub fn certificates(text: &str) -> Result<String, ValueError> {
    Ok(certificate_blocks(text)?.iter().map(Block::render).collect())
}

/// The private key in `text`, tidily laid out.
pub fn private_key(text: &str) -> Result<String, ValueError> {
    if text.contains("ENCRYPTED") {
        return Err(ValueError::new("the key is encrypted", "decrypt it with `openssl pkey`"));
    }
    let key = blocks(text)?.into_iter().find(|block| block.label.ends_with("PRIVATE KEY"));
    key.map(|key| key.render())
        .ok_or_else(|| ValueError::new("there is no private key in it", "use the key's PEM file"))
}

fn certificate_blocks(text: &str) -> Result<Vec<Block<'_>>, ValueError> {
    let mut blocks = blocks(text)?;
    blocks.retain(|block| block.label == "CERTIFICATE");
    if blocks.is_empty() {
        let remedy = "use PEM, which starts with -----BEGIN CERTIFICATE-----";
        return Err(ValueError::new("there is no certificate in it", remedy));
    }
    if blocks.iter().any(|block| x509_parser::parse_x509_certificate(&block.der).is_err()) {
        return Err(damaged());
    }
    Ok(blocks)
}

struct Block<'a> {
    label: &'a str,
    der: Vec<u8>,
}

fn blocks(text: &str) -> Result<Vec<Block<'_>>, ValueError> {
    let block = |after_begin| {
        let (label, rest) = str::split_once(after_begin, "-----")?;
        let (body, _) = rest.split_once("-----END ")?;
        let base64: String = body.replace("\\n", "").replace("\\r", "").split_whitespace().collect();
        Some(Block { label, der: STANDARD.decode(base64).ok()? })
    };
    text.split("-----BEGIN ").skip(1).map(|rest| block(rest).ok_or_else(damaged)).collect()
}

fn damaged() -> ValueError {
    ValueError::new("the PEM is damaged or cut short", "copy it again, from the BEGIN line to the END line")
}

impl Block<'_> {
    fn render(&self) -> String {
        // 48 bytes make the 64 characters of a line.
        let lines: String = self.der.chunks(48).map(|chunk| STANDARD.encode(chunk) + "\n").collect();
        format!("-----BEGIN {0}-----\n{lines}-----END {0}-----\n", self.label)
    }
}
