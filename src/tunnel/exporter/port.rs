//! One entrance to one or more exports. An importer's token says which it wants.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rustls::ServerConfig;
use tokio::time::Instant;

use super::export::{Export, Peer, verify};
use crate::config::Name;
use crate::keys::Keys;
use crate::link::{self, Roles};
use crate::net::Stream;
use crate::secret::Secret;
use crate::telemetry::{Reason, Refusal};

pub struct ExportPort {
    pub tls: Arc<ServerConfig>,
    pub keys: Arc<Keys>,
    pub exports: BTreeMap<Name, Arc<Export>>,
}

impl ExportPort {
    /// What can be refused before spending a handshake on the caller.
    pub fn screen(&self, source: IpAddr) -> Result<(), Refusal> {
        let is_allowed =
            self.exports.values().any(|export| export.settings().policy.export.allows_source(source));
        if is_allowed { Ok(()) } else { Err(Refusal::source_not_allowed()) }
    }

    /// Serves one connection until it is refused or its link ends.
    pub async fn serve(
        &self,
        stream: Stream,
        source: SocketAddr,
        link: Option<Name>,
        deadline: Instant,
        on_verified: impl FnOnce(),
    ) -> Result<(), Refusal> {
        let judge = |token: &Secret| {
            let claims = verify(&self.keys, token)?;
            let export = self.exports.get(claims.export.as_str()).ok_or_else(|| {
                Refusal::new(
                    Reason::UnknownExport,
                    format!("there is no export {} at this address", claims.export),
                )
            })?;
            let peer = Peer { source, link, token: token.clone(), token_id: claims.id };
            export.check(&peer)?;
            on_verified();
            Ok(((export, peer), vec![claims.export]))
        };
        if let Some((upgraded, (export, peer))) =
            link::accept(stream, self.tls.clone(), Roles::TUNNEL, deadline, judge).await?
        {
            export.serve(upgraded, peer).await;
        }
        Ok(())
    }
}
