//! Why the gateway turns something away, and how each protocol says so.
//!
//! Juju ends or suspends a relation over `not found`, `forbidden` and several other codes. After the ones
//! here it reconnects and loses nothing.

use http::StatusCode;

pub const UNAUTHORIZED: &str = "unauthorized access";
const TRY_AGAIN: &str = "try again";
const NOT_IMPLEMENTED: &str = "not implemented";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{detail}")]
pub struct Refusal {
    pub reason: Reason,
    /// The caller may read this too, in `juju status`, so it names no address of the controller.
    pub detail: String,
}

impl Refusal {
    pub fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self { reason, detail: detail.into() }
    }

    /// For one of the `[limits]`, whose key is the reason's label.
    pub fn limit(reason: Reason) -> Self {
        Self::new(
            reason,
            format!("over the limit limits.{}; the gateway's operator can raise it", reason.label()),
        )
    }

    pub fn source_not_allowed() -> Self {
        Self::new(Reason::SourceNotAllowed, "the caller's address is not in this gateway's allow_from")
    }

    /// What the caller is told.
    pub fn message(&self) -> String {
        format!("cmr-gateway: {}", self.detail)
    }
}

macro_rules! reasons {
    ($($(#[$note:meta])* $name:ident: $label:literal, $code:ident, $status:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Reason {
            $($(#[$note])* $name,)*
        }

        impl Reason {
            #[cfg(test)]
            pub const ALL: &[Self] = &[$(Self::$name),*];

            const fn row(self) -> (&'static str, &'static str, StatusCode) {
                match self {
                    $(Self::$name => ($label, $code, StatusCode::$status),)*
                }
            }
        }
    };
}

reasons! {
    // Credentials and policy.
    NoGrant: "no_grant", UNAUTHORIZED, FORBIDDEN;
    InvalidGrant: "invalid_grant", UNAUTHORIZED, FORBIDDEN;
    GrantMismatch: "grant_mismatch", UNAUTHORIZED, FORBIDDEN;
    EndpointNotGranted: "endpoint_not_granted", UNAUTHORIZED, FORBIDDEN;
    ForeignSecret: "foreign_secret", UNAUTHORIZED, FORBIDDEN;
    RevokedGrant: "revoked_grant", UNAUTHORIZED, FORBIDDEN;
    RevokedUser: "revoked_user", UNAUTHORIZED, FORBIDDEN;
    DischargeRefused: "discharge_refused", UNAUTHORIZED, FORBIDDEN;
    SourceNotAllowed: "source_not_allowed", UNAUTHORIZED, FORBIDDEN;
    OfferNotAllowed: "offer_not_allowed", UNAUTHORIZED, FORBIDDEN;
    ForbiddenPath: "forbidden_path", UNAUTHORIZED, FORBIDDEN;
    ForbiddenLogin: "forbidden_login", UNAUTHORIZED, FORBIDDEN;
    ForbiddenMethod: "forbidden_method", UNAUTHORIZED, FORBIDDEN;
    /// Juju tolerates the absence of `WatchConsumedSecretsChanges`, but any other code restarts the relation.
    ForbiddenSecretsWatch: "forbidden_method", NOT_IMPLEMENTED, FORBIDDEN;
    UnknownHost: "unknown_host", UNAUTHORIZED, MISDIRECTED_REQUEST;
    /// `ControllerInfo` under a `Host` that may be another controller's.
    UnadvertisedHost: "unknown_host", TRY_AGAIN, SERVICE_UNAVAILABLE;
    AdminToken: "admin_token", UNAUTHORIZED, UNAUTHORIZED;
    Tls: "tls", UNAUTHORIZED, BAD_REQUEST;
    ProxyHeader: "proxy_header", UNAUTHORIZED, BAD_REQUEST;
    Malformed: "malformed", UNAUTHORIZED, BAD_REQUEST;

    // The keys of `[limits]`, then fixed bounds.
    MaxMessage: "max_message", TRY_AGAIN, SERVICE_UNAVAILABLE;
    MaxBuffered: "max_buffered", TRY_AGAIN, SERVICE_UNAVAILABLE;
    MaxConnections: "max_connections", TRY_AGAIN, SERVICE_UNAVAILABLE;
    MaxConnectionsPerSource: "max_connections_per_source", TRY_AGAIN, SERVICE_UNAVAILABLE;
    MaxCallsInFlight: "max_calls_in_flight", TRY_AGAIN, SERVICE_UNAVAILABLE;
    HandshakeTimeout: "handshake_timeout", TRY_AGAIN, SERVICE_UNAVAILABLE;
    StrangerMaxMessage: "stranger_max_message", TRY_AGAIN, SERVICE_UNAVAILABLE;
    StrangerTimeout: "stranger_timeout", TRY_AGAIN, SERVICE_UNAVAILABLE;
    MaxStrangers: "max_strangers", TRY_AGAIN, SERVICE_UNAVAILABLE;
    MaxStrangersPerSource: "max_strangers_per_source", TRY_AGAIN, SERVICE_UNAVAILABLE;
    MaxHandshakesPerMinute: "max_handshakes_per_minute", TRY_AGAIN, SERVICE_UNAVAILABLE;
    MaxDischargesPerMinute: "max_discharges_per_minute", TRY_AGAIN, SERVICE_UNAVAILABLE;
    MaxFailedLoginsPerMinute: "max_failed_logins_per_minute", TRY_AGAIN, SERVICE_UNAVAILABLE;
    StrangerCallsInFlight: "stranger_calls_in_flight", TRY_AGAIN, SERVICE_UNAVAILABLE;
    TooManyGrants: "too_many_grants", TRY_AGAIN, SERVICE_UNAVAILABLE;
    GrantBusy: "grant_busy", TRY_AGAIN, SERVICE_UNAVAILABLE;
    ControllerBusy: "controller_busy", TRY_AGAIN, SERVICE_UNAVAILABLE;
    AdminBusy: "admin_busy", TRY_AGAIN, SERVICE_UNAVAILABLE;
    AcceptFailed: "accept_failed", TRY_AGAIN, SERVICE_UNAVAILABLE;

    // The controller, or the gateway itself.
    UpstreamUnreachable: "upstream_unreachable", TRY_AGAIN, SERVICE_UNAVAILABLE;
    UpstreamLost: "upstream_lost", TRY_AGAIN, SERVICE_UNAVAILABLE;
    WrongController: "wrong_controller", TRY_AGAIN, SERVICE_UNAVAILABLE;
    LoginChanged: "login_changed", TRY_AGAIN, SERVICE_UNAVAILABLE;
    UnreadableReply: "unreadable_reply", TRY_AGAIN, SERVICE_UNAVAILABLE;
    UnknownRedirect: "unknown_redirect", TRY_AGAIN, SERVICE_UNAVAILABLE;
    RenewalFailed: "renewal_failed", TRY_AGAIN, SERVICE_UNAVAILABLE;
    SecretFetchFailed: "secret_fetch_failed", TRY_AGAIN, SERVICE_UNAVAILABLE;
    NotRegistered: "not_registered", TRY_AGAIN, SERVICE_UNAVAILABLE;
    Signing: "signing", TRY_AGAIN, SERVICE_UNAVAILABLE;
    Reconfigured: "reconfigured", TRY_AGAIN, SERVICE_UNAVAILABLE;
    Draining: "draining", TRY_AGAIN, SERVICE_UNAVAILABLE;

    // Services.
    AllowFrom: "allow_from", UNAUTHORIZED, FORBIDDEN;
    NoTarget: "no_target", TRY_AGAIN, SERVICE_UNAVAILABLE;

    // Exports and imports.
    UnknownExport: "unknown_export", UNAUTHORIZED, FORBIDDEN;
    NotExported: "not_exported", UNAUTHORIZED, FORBIDDEN;
    NotImported: "not_imported", UNAUTHORIZED, FORBIDDEN;
    NotRedirected: "not_redirected", UNAUTHORIZED, FORBIDDEN;
    PoolFull: "pool_full", TRY_AGAIN, SERVICE_UNAVAILABLE;
    StateUnwritable: "state_unwritable", TRY_AGAIN, SERVICE_UNAVAILABLE;
    DnsBusy: "dns_busy", TRY_AGAIN, SERVICE_UNAVAILABLE;

    // Links.
    NotLinked: "not_linked", UNAUTHORIZED, FORBIDDEN;
    LinkToken: "link_token", UNAUTHORIZED, FORBIDDEN;
    LinkRevoked: "link_revoked", UNAUTHORIZED, FORBIDDEN;
    LinkUnknownSite: "link_unknown_site", UNAUTHORIZED, FORBIDDEN;
    LinkRefused: "link_refused", UNAUTHORIZED, FORBIDDEN;
    LinkHubCertificate: "link_hub_certificate", UNAUTHORIZED, FORBIDDEN;
    LinkTls: "link_tls", UNAUTHORIZED, BAD_REQUEST;
    LinkHello: "link_hello", UNAUTHORIZED, BAD_REQUEST;
    LinkStream: "link_stream", UNAUTHORIZED, BAD_REQUEST;
    LinkVersion: "link_version", UNAUTHORIZED, UPGRADE_REQUIRED;
    LinkDown: "link_down", TRY_AGAIN, SERVICE_UNAVAILABLE;
    LinkFull: "link_full", TRY_AGAIN, SERVICE_UNAVAILABLE;
    LinkDeclined: "link_declined", TRY_AGAIN, SERVICE_UNAVAILABLE;
}

impl Reason {
    /// In metrics, status, the log and the link protocol.
    pub const fn label(self) -> &'static str {
        self.row().0
    }

    pub const fn rpc_code(self) -> &'static str {
        self.row().1
    }

    /// Before a WebSocket upgrade or a link's.
    pub const fn http_status(self) -> StatusCode {
        self.row().2
    }

    /// Always "internal error": Juju takes a normal close for "finished", and never restarts its address updater.
    pub const fn close_code(self) -> u16 {
        1011
    }

    /// Whether it may pass with nobody changing anything.
    pub fn is_temporary(self) -> bool {
        self.http_status() == StatusCode::SERVICE_UNAVAILABLE
    }
}
