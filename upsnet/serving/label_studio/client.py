"""Fetching a task's image from the one Label Studio that the user named. No other address is ever contacted."""

import base64
import json
from typing import Any
from urllib.parse import unquote

import httpx2

from upsnet.errors import InputError
from upsnet.serving import LABEL_STUDIO_TOKEN

_REDIRECTS = 5
_TIMEOUT_SECONDS = 30
_TOKEN_ADVICE = f"Set {LABEL_STUDIO_TOKEN} to a token from Label Studio's Account & Settings."


class Client:
    """Label Studio at `address`, with a legacy token or a personal access token."""

    def __init__(self, address: str, token: str, max_bytes: int) -> None:
        try:
            self._base = httpx2.URL(address.strip().rstrip("/") + "/")
        except httpx2.InvalidURL:
            self._base = httpx2.URL()
        base = self._base
        if base.scheme not in ("http", "https") or not base.host or base.userinfo or base.query or base.fragment:
            raise InputError("`--label-studio` takes a plain address, such as http://localhost:8080.")
        if not (token and token.isascii() and token.isprintable()):
            raise InputError(f"`--label-studio` needs a token to fetch images with. {_TOKEN_ADVICE}")
        self._token, self._max_bytes = token, max_bytes
        # A proxy from the environment would see the token.
        self._http = httpx2.Client(timeout=_TIMEOUT_SECONDS, trust_env=False, follow_redirects=False)

    def image(self, address: str) -> bytes:
        """Return the file that a task's data names."""
        try:
            if address.startswith("data:"):
                return base64.b64decode(address.partition(",")[2])
            url = self._base.join(address)
            if address.startswith("/") and not address.startswith(("//", self._base.path)):
                url = self._base.join(f".{address}")  # Label Studio lies below a path, which the task leaves out
            return self._request("GET", self._own(url), headers={"Authorization": self._authorization()})
        except InputError:
            raise
        except (httpx2.InvalidURL, ValueError) as error:
            raise InputError(f"The image's address is malformed ({error}). Import the task again.") from error
        except httpx2.HTTPError as error:
            raise InputError(f"Label Studio does not answer at {self._base} ({error}). Check the address.") from error

    def _authorization(self) -> str:
        if self._token.count(".") != 2:
            return f"Token {self._token}"
        # A personal access token is a JWT that only buys access for a few minutes. Buying is quick, so none is kept.
        answer = self._request("POST", self._base.join("api/token/refresh/"), json={"refresh": self._token})
        try:
            return f"Bearer {json.loads(answer)['access']}"
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._base} does not answer as Label Studio does. Check `--label-studio`.") from error

    def _request(self, method: str, url: httpx2.URL, **options: Any) -> bytes:
        for _ in range(1 + _REDIRECTS):
            with self._http.stream(method, url, **options) as response:
                if not response.has_redirect_location:
                    return self._content(response)
                url = self._own(url.join(response.headers["location"]))
        raise InputError(f"Label Studio keeps redirecting, last to {url.path}. Check `--label-studio`.")

    def _own(self, url: httpx2.URL) -> httpx2.URL:
        """Refuse an address that is not below Label Studio's."""
        base = self._base
        is_same_server = (url.scheme, url.host, url.port) == (base.scheme, base.host, base.port)
        if not is_same_server or not url.path.startswith(base.path) or ".." in unquote(url.path).split("/"):
            shown = url.copy_with(userinfo=b"", query=None)  # those may hold secrets
            raise InputError(
                f"The image is at {str(shown)[:200]}, and images are fetched only from {base} (`--label-studio`). "
                "Upload it to Label Studio, or serve it as one of its local files."
            )
        return base.copy_with(raw_path=url.raw_path)

    def _content(self, response: httpx2.Response) -> bytes:
        status, path = response.status_code, response.url.raw_path.decode()[:200]
        if status == 401:
            raise InputError(f"Label Studio refused the token. {_TOKEN_ADVICE} A legacy one must be enabled there.")
        if not response.is_success:
            advice = "Local files need a storage in the project." if "/local-files" in path else "Check that it opens."
            raise InputError(f"Label Studio answered {status} for {path}. {advice}")
        content = bytearray()
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > self._max_bytes:
                raise InputError(f"{path} has over {self._max_bytes:,} bytes. Raise `--max-megabytes`.")
        return bytes(content)
