//! Which HTTP requests are served, and the one place that turns a refusal into an HTTP answer.

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, header};
use http_body_util::Full;

use crate::inspect::Path;
use crate::net::HostPort;
use crate::telemetry::Refusal;

pub type HttpResponse = Response<Full<Bytes>>;

#[derive(Debug, PartialEq, Eq)]
pub enum Route {
    Rpc(Path),
    /// Of an offer's challenge.
    Discharge,
    /// Takes a password.
    LoginForm,
    /// The bakery's other routes, the discharge of a user's login among them.
    Bakery,
}

pub fn route(method: &Method, path: &str, user_logins: bool) -> Option<Route> {
    match (method.as_str(), path) {
        ("GET", "/api") => Some(Route::Rpc(Path::Controller)),
        ("POST", "/offeraccess/discharge") => Some(Route::Discharge),
        ("GET", "/offeraccess/publickey") => Some(Route::Bakery),
        ("POST", "/auth/discharge") if user_logins => Some(Route::Bakery),
        ("POST", "/auth/form") if user_logins => Some(Route::LoginForm),
        ("GET", "/auth/form" | "/auth/publickey") if user_logins => Some(Route::Bakery),
        ("GET", _) => {
            Some(Route::Rpc(Path::Model(path.strip_prefix("/model/")?.strip_suffix("/api")?.parse().ok()?)))
        }
        _ => None,
    }
}

/// The controller builds discharge URLs from it, so the `Host` must be one host and port and nothing more.
pub fn host_of<B>(request: &Request<B>) -> Option<(&HeaderValue, HostPort)> {
    let mut hosts = request.headers().get_all(header::HOST).iter();
    let host = hosts.next().filter(|_| hosts.next().is_none())?;
    Some((host, HostPort::parse(host.to_str().ok()?, Some(443)).ok()?))
}

/// The body reaches `juju status`.
pub fn refused(refusal: &Refusal) -> HttpResponse {
    let mut answer = Response::new(Full::from(refusal.message() + "\n"));
    *answer.status_mut() = refusal.reason.http_status();
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    answer.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    closing(answer)
}

/// A kept-alive connection could be closing just as the next discharge is sent on it, which would fail it.
pub fn closing(mut answer: HttpResponse) -> HttpResponse {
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
