//! Certificates and keys in PEM, checked and laid out tidily.

use pem::{EncodeConfig, LineEnding, Pem};
use rustls::pki_types::CertificateDer;

use super::{CaCert, ValueError};

const LAYOUT: EncodeConfig = EncodeConfig::new().set_line_ending(LineEnding::LF);

impl CaCert {
    /// Pins the certificates in `text`. Nothing else of `text` is kept.
    pub fn from_pem(text: &str) -> Result<Self, ValueError> {
        let blocks = certificate_blocks(text)?;
        Ok(Self::Pinned {
            pem: render(&blocks),
            roots: blocks.into_iter().map(|block| CertificateDer::from(block.into_contents())).collect(),
        })
    }
}

pub fn certificates(text: &str) -> Result<String, ValueError> {
    Ok(render(&certificate_blocks(text)?))
}

pub fn private_key(text: &str) -> Result<String, ValueError> {
    if text.contains("ENCRYPTED") {
        return Err(ValueError::new("the key is encrypted", "decrypt it with `openssl pkey`"));
    }
    let key = blocks(text)?.into_iter().find(|block| block.tag().ends_with("PRIVATE KEY"));
    key.map(|key| render(&[key]))
        .ok_or_else(|| ValueError::new("there is no private key in it", "use the key's PEM file"))
}

fn certificate_blocks(text: &str) -> Result<Vec<Pem>, ValueError> {
    let mut blocks = blocks(text)?;
    blocks.retain(|block| block.tag() == "CERTIFICATE");
    if blocks.is_empty() {
        let remedy = "use PEM, which starts with -----BEGIN CERTIFICATE-----";
        return Err(ValueError::new("there is no certificate in it", remedy));
    }
    let is_whole = blocks.iter().all(|block| x509_parser::parse_x509_certificate(block.contents()).is_ok());
    is_whole.then_some(blocks).ok_or_else(damaged)
}

fn blocks(text: &str) -> Result<Vec<Pem>, ValueError> {
    // Version 1 of the configuration takes `\n` and `\r` as JSON writes them, and blank lines.
    let text = text.replace("\\n", " ").replace("\\r", " ").replace('\n', " ");
    // The library passes over a block that has no end.
    let is_whole = |blocks: &Vec<Pem>| blocks.len() == text.matches("-----BEGIN ").count();
    pem::parse_many(&text).ok().filter(is_whole).ok_or_else(damaged)
}

fn damaged() -> ValueError {
    ValueError::new("the PEM is damaged or cut short", "copy it again, from the BEGIN line to the END line")
}

fn render(blocks: &[Pem]) -> String {
    blocks.iter().map(|block| pem::encode_config(block, LAYOUT)).collect()
}
