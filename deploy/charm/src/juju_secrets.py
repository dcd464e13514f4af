"""Reading Juju's secrets."""

import ops

from problems import Problem


def newest_content(model: ops.Model, uri: str) -> dict[str, str]:
    """Tracking the newest revision is what brings the next secret-changed."""
    # `Model.get_secret` first reads the tracked revision, so it fails for good once that one has been removed.
    return ops.Secret(model._backend, id=uri).get_content(refresh=True)


def read_secret(model: ops.Model, uri: str, name: str) -> dict[str, str]:
    """One that a user has made."""
    try:
        return newest_content(model, uri)
    except ops.ModelError:
        raise Problem(f"cannot read the {name} secret; check its URI, and run `juju grant-secret`") from None
    except UnicodeDecodeError:
        raise Problem(f"the {name} secret is not UTF-8 text; use PEM and JSON files") from None
