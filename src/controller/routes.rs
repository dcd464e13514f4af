//! Which HTTP requests are served, and the one place that turns a refusal into an HTTP answer.

use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, header};
use http_body_util::Full;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::relay::Prepared;
use super::{Backend, Caller, ControllerPort, Phase, Rate, bakery, upgrade};
use crate::inspect::Path;
use crate::juju::macaroon::ThirdPartyCaveat;
use crate::telemetry::{Reason, Refusal};
use crate::text::excerpt;

pub type HttpResponse = Response<Full<Bytes>>;

#[derive(Debug, PartialEq, Eq)]
enum Route {
    Rpc(Path),
    Discharge,
    /// Takes a password.
    LoginForm,
    /// The bakery's other routes, which change nothing.
    Lookup,
}

/// The HTTP part of one connection.
pub struct HttpConnection<'p> {
    pub port: &'p Arc<ControllerPort>,
    pub source: IpAddr,
    pub deadline: Instant,
    pub caller: Mutex<Caller>,
    /// Set when the answer is an upgrade.
    pub prepared: Mutex<Option<Prepared>>,
}

impl HttpConnection<'_> {
    pub async fn answer(&self, request: Request<Incoming>) -> HttpResponse {
        let host = host_of(&request);
        let Some((host, backend)) =
            host.and_then(|host| Some((host.clone(), self.port.backend_for(host.to_str().ok()?)?)))
        else {
            let refusal =
                Refusal::new(Reason::UnknownHost, "the Host is in no controller's advertise or aliases");
            self.port.refuse(&refusal, self.source);
            return refused(&refusal);
        };
        self.serve(request, &host, backend).await.unwrap_or_else(|refusal| {
            backend.refuse(&refusal, self.source);
            refused(&refusal)
        })
    }

    async fn serve(
        &self,
        request: Request<Incoming>,
        host: &HeaderValue,
        backend: &Arc<Backend>,
    ) -> Result<HttpResponse, Refusal> {
        let controller = backend.rules().controller.clone();
        self.caller.lock().check(&controller)?;
        let route =
            route(request.method(), request.uri().path(), controller.user_logins).ok_or_else(|| {
                let asked = excerpt(&format!("{} {}", request.method(), request.uri().path()), 100);
                Refusal::new(Reason::ForbiddenPath, format!("{asked} is not served by this gateway"))
            })?;
        match route {
            Route::Rpc(path) => return self.upgrade(&request, host, path, backend).await,
            Route::LoginForm => backend.spend(Rate::FailedLogins, self.source)?,
            Route::Discharge | Route::Lookup => backend.spend(Rate::Discharges, self.source)?,
        }
        let caveat = request.uri().query().and_then(|query| ThirdPartyCaveat::from_query(query).ok());
        let answer =
            bakery::forward(request, host, backend, self.deadline, route == Route::Discharge).await?;
        let challenged = caveat.and_then(|caveat| backend.renewals.lock().take_passed_on(&caveat));
        match challenged.filter(|_| route == Route::Discharge) {
            Some(credential) if answer.status().is_success() => backend.traffic.note_access(&credential),
            Some(credential) => backend.note_refused_discharge(&credential, self.source),
            None => {}
        }
        if route == Route::LoginForm && answer.status().is_success() {
            backend.refund(Rate::FailedLogins, self.source);
        }
        Ok(last(answer))
    }

    async fn upgrade(
        &self,
        request: &Request<Incoming>,
        host: &HeaderValue,
        path: Path,
        backend: &Arc<Backend>,
    ) -> Result<HttpResponse, Refusal> {
        let answer = upgrade::acceptance(request)?;
        if backend.state.borrow().phase != Phase::Serving {
            return Err(Refusal::new(Reason::Draining, "this gateway is shutting down"));
        }
        let entered = self.caller.lock().slot.enter_as_stranger(self.port.limits.max_strangers_per_source);
        entered.map_err(Refusal::limit)?;
        // Before answering: a consumer tries its other addresses after a failed upgrade, not a failed login.
        let (controller, lease) = upgrade::open(&backend.upstream, host, path).await?;
        // A copy, because the original would keep the request's whole buffer for as long as the relay lasts.
        let host = HeaderValue::from_bytes(host.as_bytes()).unwrap_or_else(|_| host.clone());
        *self.prepared.lock() = Some(Prepared { backend: backend.clone(), path, host, controller, lease });
        Ok(answer)
    }
}

fn route(method: &Method, path: &str, user_logins: bool) -> Option<Route> {
    match (method.as_str(), path) {
        ("GET", "/api") => Some(Route::Rpc(Path::Controller)),
        ("POST", "/offeraccess/discharge") => Some(Route::Discharge),
        ("GET", "/offeraccess/publickey") => Some(Route::Lookup),
        ("POST", "/auth/discharge") if user_logins => Some(Route::Discharge),
        ("POST", "/auth/form") if user_logins => Some(Route::LoginForm),
        ("GET", "/auth/form" | "/auth/publickey") if user_logins => Some(Route::Lookup),
        ("GET", _) => {
            Some(Route::Rpc(Path::Model(path.strip_prefix("/model/")?.strip_suffix("/api")?.parse().ok()?)))
        }
        _ => None,
    }
}

/// The controller builds discharge URLs from it, so it must be one host and port and nothing more.
fn host_of<B>(request: &Request<B>) -> Option<&HeaderValue> {
    let mut hosts = request.headers().get_all(header::HOST).iter();
    let host = hosts.next().filter(|_| hosts.next().is_none())?;
    crate::net::HostPort::parse(host.to_str().ok()?, Some(443)).is_ok().then_some(host)
}

/// The body reaches `juju status`.
fn refused(refusal: &Refusal) -> HttpResponse {
    let mut answer = Response::new(Full::from(refusal.message() + "\n"));
    *answer.status_mut() = refusal.reason.http_status();
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    answer.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    last(answer)
}

/// A kept-alive connection could be closing just as the next discharge is sent on it, which would fail it.
fn last(mut answer: HttpResponse) -> HttpResponse {
    answer.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    answer
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: &str = "1a111111-1111-4111-8111-111111111111";

    #[test]
    fn only_exact_paths_are_routed() {
        let get = |path: &str| route(&Method::GET, path, true);
        assert_eq!(
            get(&format!("/model/{MODEL}/api")),
            Some(Route::Rpc(Path::Model(MODEL.parse().unwrap())))
        );
        for path in
            ["/", "/api/", "//api", "/API", "/offeraccess/../log", "/offeraccess/discharge", "/model/x/api"]
        {
            assert_eq!(get(path), None, "{path}");
        }
        for path in [format!("/model/{MODEL}/log"), format!("/model/{}/api", MODEL.to_uppercase())] {
            assert_eq!(get(&path), None, "{path}");
        }
    }

    #[test]
    fn the_auth_routes_need_user_logins() {
        assert_eq!(route(&Method::POST, "/auth/form", true), Some(Route::LoginForm));
        assert_eq!(route(&Method::POST, "/auth/form", false), None);
        assert_eq!(route(&Method::POST, "/offeraccess/discharge", false), Some(Route::Discharge));
    }

    #[test]
    fn a_host_is_one_address_and_nothing_more() {
        let with = |hosts: &[&str]| {
            let request =
                hosts.iter().fold(Request::builder(), |request, host| request.header("host", *host));
            host_of(&request.body(()).unwrap()).is_some()
        };
        assert!(with(&["GW.example.com:17070"]) && with(&["[2001:db8::1]:1"]) && with(&["gw"]));
        assert!(!with(&[]) && !with(&["a:1", "b:1"]) && !with(&["a:1/path"]) && !with(&["user@a:1"]));
    }
}
