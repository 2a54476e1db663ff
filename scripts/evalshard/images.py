"""Which digest an image's tag has now, asked of its registry through the OCI distribution API.

No message names the registry, because messages reach the plan and the report.
"""

import base64
import hashlib
import json
import os
import re
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from evalshard.backends.base import Unreachable
from evalshard.errors import Refusal

if TYPE_CHECKING:
    from requests import Response, Session

TIMEOUT_S = 15.0
DOCKER_HUB = "registry-1.docker.io"
_DOCKER_HUB_LOGIN = "https://index.docker.io/v1/"
_DIGEST = r"sha256:[0-9a-f]{64}"
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    r"(?:(?P<registry>(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[0-9a-fA-F:]+\])(?::\d+)?|[\w-]+:\d+)/)?"
    rf"(?P<repository>{_PART}(?:/{_PART})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>{_DIGEST}))?",
    re.ASCII,
)
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")
# With the index types, a multi-platform tag answers with the digest that `docker pull` shows.
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class Missing(Refusal):
    """The registry has no such image."""


class Moved(Refusal):
    """The tag names another image than the one that was pinned."""


class Denied(Refusal):
    """The registry does not tell this user. A cluster with a pull secret may still get the image."""


class Image(NamedTuple):
    registry: str
    repository: str
    tag: str
    digest: str


def parse(name: str) -> Image:
    """Fill in a reference as Docker does. One with a digest and no tag keeps an empty tag."""
    match = _REFERENCE.fullmatch(name)
    if not match:
        raise Refusal("the image must be written [registry/]repository[:tag][@sha256:<64 hex digits>]")
    registry, repository, digest = match["registry"], match["repository"], match["digest"] or ""
    if registry in (None, "docker.io", "index.docker.io"):
        registry, repository = DOCKER_HUB, repository if "/" in repository else f"library/{repository}"
    return Image(registry, repository, match["tag"] or ("" if digest else "latest"), digest)


def without_digest(name: str) -> str:
    return name.partition("@")[0]


def lookup(name: str, timeout_s: float = TIMEOUT_S) -> str:
    """The digest of the image that a pull of `name` would get. Raises Missing, Denied or Unreachable."""
    import requests

    image = parse(name)
    scheme = "http" if _LOOPBACK.fullmatch(image.registry) else "https"
    url = f"{scheme}://{image.registry}/v2/{image.repository}/manifests/{image.digest or image.tag}"
    try:
        with requests.Session() as session:
            session.trust_env = scheme == "https"  # A proxy cannot reach this machine's loopback.
            session.headers["Accept"] = ", ".join(_MANIFEST_TYPES)
            answer = session.head(url, timeout=timeout_s, allow_redirects=True)
            if answer.status_code == 401:
                _authorize(session, answer, image, timeout_s)
                answer = session.head(url, timeout=timeout_s, allow_redirects=True)
            _require_ok(answer, image)
            digest: str = answer.headers.get("Docker-Content-Digest", "")
            if re.fullmatch(_DIGEST, digest):
                return digest
            # Older registries leave the header out.
            answer = session.get(url, timeout=timeout_s)
            _require_ok(answer, image)
            if "schemaVersion" not in answer.json():
                raise Unreachable("the image registry's answer is not an image manifest")
            return f"sha256:{hashlib.sha256(answer.content).hexdigest()}"
    except requests.RequestException as error:
        raise Unreachable(f"the image registry gave no usable answer ({type(error).__name__})") from None


def require_unmoved(name: str, pinned: str = "", timeout_s: float = TIMEOUT_S) -> str:
    """The digest of the tag, which must be `pinned` or the one in `name`, if there is either. Also raises Moved."""
    image = parse(name)
    expected = image.digest or pinned
    found = lookup(without_digest(name) if image.tag else name, timeout_s)
    if expected and found != expected:
        raise Moved(f"the image tag `{image.tag}` has moved from {expected} to {found}; restore it, or start a new run")
    return found


def _require_ok(answer: "Response", image: Image) -> None:
    if answer.status_code == 404:
        raise Missing(f"the registry has no image {image.repository} at {image.digest or image.tag}")
    if answer.status_code in (401, 403):
        raise Denied(f"the registry does not show {image.repository} to this user; check the name, or `docker login`")
    if answer.status_code != 200:
        raise Unreachable(f"the image registry answered HTTP {answer.status_code}")


def _authorize(session: "Session", challenge: "Response", image: Image, timeout_s: float) -> None:
    from requests.utils import parse_dict_header

    kind, _, rest = challenge.headers.get("WWW-Authenticate", "").partition(" ")
    login = _login(image.registry, timeout_s)
    if kind.lower() != "bearer":
        session.auth = login
        return
    fields = parse_dict_header(rest)
    realm = fields.get("realm") or ""
    if challenge.url.startswith("https:") and not realm.startswith("https:"):
        raise Denied("the registry asks for a login over plain HTTP, which is never sent")
    query = {"service": fields.get("service"), "scope": f"repository:{image.repository}:pull"}
    answer = session.get(realm, params=query, auth=login, timeout=timeout_s, headers={"Accept": "application/json"})
    _require_ok(answer, image)
    granted = answer.json()
    session.headers["Authorization"] = f"Bearer {granted.get('token') or granted.get('access_token')}"


def _login(registry: str, timeout_s: float) -> tuple[str, str] | None:
    """What `docker login` saved for the registry, in its config file or with a credential helper."""
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    key = _DOCKER_HUB_LOGIN if registry == DOCKER_HUB else registry
    try:
        config = json.loads(path.read_bytes()) if path.exists() else {}
        if helper := config.get("credHelpers", {}).get(key) or config.get("credsStore"):
            argv = [f"docker-credential-{helper}", "get"]
            done = subprocess.run(argv, input=key.encode(), capture_output=True, timeout=timeout_s, check=False)
            saved = json.loads(done.stdout) if done.returncode == 0 else None
            return (saved["Username"], saved["Secret"]) if saved else None
        auths = config.get("auths", {})
        encoded = (auths.get(key) or auths.get(f"https://{key}") or {}).get("auth")
        return base64.b64decode(encoded).decode().partition(":")[::2] if encoded else None
    except (OSError, ValueError, KeyError, AttributeError, TypeError, subprocess.TimeoutExpired) as error:
        raise Denied(f"the registry needs a login, and {path} gave none ({type(error).__name__})") from None
