//! Offers as users see them: only the allowed ones, without subnets, and with a grant to consume them.

use super::{Advertised, Credential, Rules};
use crate::access::Access;
use crate::config::{Auth, Controller};
use crate::juju::json::{Json, JsonError, Object};
use crate::juju::macaroon::{self, Macaroon};
use crate::juju::offer_url::OfferUrl;
use crate::juju::{ControllerUuid, ModelUuid, OfferUuid};
use crate::keys::{Grant, Keys, new_id};
use crate::secret::Secret;
use crate::telemetry::{Reason, Refusal};

/// What the operator may add to a grant.
#[derive(Default)]
pub struct Terms {
    pub label: Option<String>,
    pub endpoints: Vec<String>,
}

/// Turns one `GetConsumeDetails` result into what a consumer gets, and returns the grant put into it.
pub fn grant_consume_details(
    result: &mut Object<'_>,
    controller: &Controller,
    keys: &Keys,
    access: &Access,
    terms: Terms,
) -> Result<Option<Credential>, Refusal> {
    point_consume_details(result, controller.uuid, &Advertised::of(controller, keys))?;
    let details = result.fields("offer")?.ok_or(JsonError::Expected("an offer"))?;
    let offer = uuid_of(details)?;
    let model =
        ModelUuid::from_tag(&details.text("source-model-tag")?).ok_or(JsonError::Expected("a model tag"))?;
    controller.check_offer(offer)?;
    let url = details.text("offer-url")?.parse::<OfferUrl>().ok();
    let offer_url = url.map(|url| OfferUrl { controller: None, ..url }.to_string());

    let macaroon = result.field("macaroon")?.ok_or(JsonError::Expected("a macaroon"))?;
    // A superuser may ask on another's behalf, so the macaroon names the grantee and the login does not.
    let user =
        Macaroon::read(macaroon)?.declared("username").and_then(|user| String::from_utf8(user.to_vec()).ok());
    let user = user.ok_or(JsonError::Expected("a macaroon that declares a username"))?;
    access.check_user(&user, controller.uuid, Some(model))?;
    if controller.auth == Auth::Off {
        return Ok(None);
    }
    let Terms { label, endpoints } = terms;
    let grant = Grant {
        id: new_id(),
        model,
        offer,
        user,
        label,
        endpoints,
        admitted: false,
        offer_url,
        replaces: None,
        controller: Some(controller.uuid),
    };
    let token = keys.sign(&grant).map_err(|error| Refusal::new(Reason::Signing, error.to_string()))?;
    let is_new = macaroon::declare(macaroon, keys.caveat_key(), &token)?;
    Ok(is_new.then(|| Credential::Granted { grant, token: Secret::new(token) }))
}

/// Makes one `GetConsumeDetails` result name these addresses and this CA, and no subnet.
pub fn point_consume_details(
    result: &mut Object<'_>,
    controller: ControllerUuid,
    advertised: &Advertised,
) -> Result<(), Refusal> {
    result.fields("offer")?.map(drop_subnets).transpose()?;
    let external =
        result.fields("external-controller")?.ok_or(JsonError::Expected("an external-controller"))?;
    if ControllerUuid::from_tag(&external.text("controller-tag")?) != Some(controller) {
        let detail = "the offer is hosted by another controller than the one whose uuid is configured";
        return Err(Refusal::new(Reason::WrongController, detail));
    }
    external.set_field("addrs", Json::of(&advertised.addresses))?;
    Ok(external.set_field("ca-cert", Json::of(&advertised.ca_pem))?)
}

/// Prepares one offer's details for showing, or says why they must not be shown.
pub(super) fn show(details: &mut Object<'_>, rules: &Rules) -> Result<(), Refusal> {
    rules.controller.check_offer(uuid_of(details)?)?;
    Ok(drop_subnets(details)?)
}

fn uuid_of(details: &mut Object<'_>) -> Result<OfferUuid, JsonError> {
    details.text("offer-uuid")?.parse().map_err(|_| JsonError::Expected("an offer-uuid"))
}

fn drop_subnets(details: &mut Object<'_>) -> Result<(), JsonError> {
    details.remove_field("spaces");
    details.remove_field("bindings");
    for connection in details.list("connections")? {
        connection.fields()?.remove_field("ingress-subnets");
    }
    Ok(())
}
