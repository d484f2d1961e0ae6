"""Signs in to Google Cloud Storage with the credentials that obstore cannot read itself."""

import json
import os
from collections.abc import Callable
from datetime import UTC, timedelta
from importlib import import_module
from typing import Any

from chimera import text
from chimera.errors import SetupError

_OBSTORES_OWN = ("service_account", "authorized_user")
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_MAX_SIZE = 1 << 20
_MARGIN = timedelta(minutes=4)


def credential_provider() -> Callable[[], dict[str, Any]] | None:
    """For such as a CI runner's `external_account`. None if obstore needs no help."""
    if any(name.startswith("GOOGLE_SERVICE_ACCOUNT") for name in os.environ):
        return None
    usual = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
    path = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or usual
    try:
        with open(path, "rb") as file:
            kind = json.loads(file.read(_MAX_SIZE))["type"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    if kind in _OBSTORES_OWN:
        return None
    try:
        auth, transport = map(import_module, ("google.auth", "google.auth.transport.requests"))
    except ImportError:
        raise SetupError(
            f"the credentials in {text.show(path)} need the package google-auth; install it with "
            "`pip install 'google-auth[requests]'`"
        ) from None

    def refused(error: Exception) -> SetupError:
        why = text.escape(str(error.args[0] if error.args else error)[:300])
        return SetupError(f"cannot sign in to Google with {text.show(path)}: {why}")

    try:
        credentials = auth.load_credentials_from_file(path)[0]
    except (auth.exceptions.GoogleAuthError, ValueError) as error:
        raise refused(error) from None
    # Given to the loader, scopes would make it ask Google for the project's name.
    credentials = auth.credentials.with_scopes_if_required(credentials, [_SCOPE])

    def provide() -> dict[str, Any]:
        if not credentials.valid:
            credentials.refresh(transport.Request())
        expiry = credentials.expiry
        return {
            "token": credentials.token,
            "expires_at": expiry and expiry.replace(tzinfo=UTC) - _MARGIN,
        }

    try:
        provide()  # Inside obstore, a failure would be retried and then reported obscurely.
    except (auth.exceptions.GoogleAuthError, ValueError) as error:
        raise refused(error) from None
    return provide
