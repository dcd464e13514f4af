grant:
  description: Issue an offer file, and return the Juju secret that holds it as `credential`.
  params:
    offer: {type: string, description: "CONTROLLER:OWNER/MODEL.OFFER, with the controller's name in `config`."}
    login: {type: string, description: The URI of a secret with a `username` and `password` on that controller.}
    user: {type: string, description: The Juju user who consumes. The default is the one who logs in.}
    label: {type: string, description: "A name for the grant. With one, repeating the action returns the same secret."}
    endpoints: {type: string, description: "The endpoints to allow, with commas between them. The default is all."}
    force: {type: boolean, default: false, description: Issue another even if these terms have a live one.}
    replace: {type: boolean, default: false, description: "As `force`, and revoke the last grant with this label and these terms."}
  required: [offer, login]
  additionalProperties: false

invite:
  description: Issue an invitation, and return the Juju secret that holds it as `credential`.
  params:
    site: {type: string, description: A name under `hub.sites`.}
    export: {type: string, description: "A name under `exports`, in place of a site."}
    label: {type: string, description: "A name for it. With one, repeating the action returns the same secret."}
    force: {type: boolean, default: false, description: Issue another even if these terms have a live one.}
  additionalProperties: false

revoke:
  description: Shut a credential or a user out. This unit enforces it at once, and those in `unconfirmed` at their next hook.
  params:
    id: {type: string, description: "A credential's id, or the start of it. Juju takes digits for a number, so write id='\"7389\"'."}
    label: {type: string, description: A credential's label.}
    user: {type: string, description: A user of `controller`.}
    controller: {type: string, description: The controller's name in `config`.}
    undo: {type: boolean, default: false, description: Lift the revocation. Nothing else does.}
  additionalProperties: false

admit:
  description: Let macaroons from before the gateway count as grants on every unit.
  params:
    fingerprints: {type: string, description: "As `doctor` lists them on this unit, with commas between them."}
    label: {type: string, description: A name for them.}
    controller: {type: string, description: The controller's name in `config`.}
    model: {type: string, description: "The offering model's UUID, for a macaroon that this unit has not seen."}
    offer: {type: string, description: "With `model`, the offer's UUID."}
    user: {type: string, description: "With `model`, the user who consumed it."}
  required: [fingerprints]
  additionalProperties: false

credentials:
  description: List the credentials, with their last use on this unit.
  params:
    json: {type: boolean, default: false, description: Print JSON.}
  additionalProperties: false

doctor:
  description: Check every address afresh from this unit. Fails if it finds a problem.
  params:
    json: {type: boolean, default: false, description: Print JSON.}
  additionalProperties: false

rotate-key:
  description: Add a signing key that only verifies, sign with it, or retire an old one. Run it on the leader.
  params:
    activate: {type: boolean, default: false, description: "Sign with the added key, once every unit has it."}
    retire: {type: integer, minimum: 1, description: "List what would stop without `signing-N.key`. Its grants on record keep working."}
    confirm: {type: boolean, default: false, description: "With `retire`, end the key."}
  additionalProperties: false
