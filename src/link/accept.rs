//! The listening end of a new link: TLS, the hello, and the answer to it.

use std::sync::Arc;

use rustls::ServerConfig;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::{TlsAcceptor, TlsStream};

use super::hello::{self, Answer, Hello, Purpose, RELEASE, VERSIONS, Welcome};
use super::meter::Wire;
use super::session::{Roles, Upgraded};
use crate::dial::Cause;
use crate::net::Stream;
use crate::net::http::write_head;
use crate::secret::Secret;
use crate::telemetry::{Reason, Refusal};

/// `verify` judges the token, and names what a check is told that the token reaches. Returns `None` for
/// a caller that wanted no link: `doctor`'s check, or a load balancer's.
pub async fn accept<T>(
    stream: Stream,
    tls: Arc<ServerConfig>,
    roles: Roles,
    deadline: Instant,
    verify: impl FnOnce(&Secret) -> Result<(T, Vec<String>), Refusal>,
) -> Result<Option<(Upgraded, T)>, Refusal> {
    let Roles { listener, dialler, .. } = roles;
    let (wire, heard) = Wire::new(stream);
    let left = |_| Refusal::new(Reason::LinkHello, "the caller left without a hello");
    let handshake = async {
        let mut tls = match TlsAcceptor::from(tls).accept(wire).await {
            Ok(tls) => TlsStream::from(tls),
            Err(_) if heard.get().is_none() => return Ok(None),
            Err(error) if Cause::of(&error) == Cause::RejectedByPeer => {
                let detail = format!(
                    "the caller does not trust this {listener}'s certificate; the {dialler} needs an invitation from this {listener}"
                );
                return Err(Refusal::new(Reason::LinkTls, detail));
            }
            Err(error) => {
                return Err(Refusal::new(Reason::LinkTls, format!("the TLS handshake failed: {error}")));
            }
        };
        let head = hello::read_head(&mut tls).await.map_err(left)?;
        let verdict =
            read_hello(&head, roles).and_then(|(hello, version)| Ok((verify(&hello.token)?, hello, version)));
        let ((verified, targets), Hello { purpose, release, .. }, version) = match verdict {
            Ok(accepted) => accepted,
            Err(refusal) => {
                let (status, code) =
                    (refusal.reason.http_status().as_u16(), refusal.reason.label().to_owned());
                // The refusal stands whether or not the caller stays to hear it.
                let _ = write_head(
                    &mut tls,
                    &Answer::Refusal { status, code, detail: refusal.detail.clone() }.render(),
                )
                .await;
                let _ = tls.shutdown().await;
                return Err(refusal);
            }
        };
        let welcome = Answer::Welcome(Welcome { purpose, version, release: RELEASE.to_owned(), targets });
        write_head(&mut tls, &welcome.render()).await.map_err(left)?;
        if purpose == Purpose::Check {
            let _ = tls.shutdown().await;
            return Ok(None);
        }
        Ok(Some((Upgraded { tls, heard: heard.clone(), version, peer_release: release }, verified)))
    };
    let timed_out =
        |_| Refusal::new(Reason::HandshakeTimeout, "no hello came within `limits.handshake_timeout`");
    timeout_at(deadline, handshake).await.map_err(timed_out)?
}

/// Also returns the version to speak.
fn read_hello(head: &[u8], Roles { listener, dialler, .. }: Roles) -> Result<(Hello, u32), Refusal> {
    let hello = Hello::parse(head).map_err(|error| {
        Refusal::new(Reason::LinkHello, format!("{error}; this port is for {dialler}s' links"))
    })?;
    let Some(version) = hello.best_version(VERSIONS) else {
        let offered = &hello.versions[..hello.versions.len().min(16)];
        let detail = format!(
            "the {listener} speaks link protocol {VERSIONS:?} and the {dialler} {offered:?}; upgrade the older of the two"
        );
        return Err(Refusal::new(Reason::LinkVersion, detail));
    };
    Ok((hello, version))
}
