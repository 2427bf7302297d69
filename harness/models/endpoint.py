"""Requests to a server that answers in JSON: spaced out, limited in time, and retried."""

import json
import math
import os
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx2
import tenacity

from ..core.errors import HarnessError
from ..core.text import printable

_MOST_BYTES = 256 * 2**20
_LONGEST_WAIT = 60


class _Busy(Exception):
    """A failure that may pass."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


def checked_address(url: str) -> str:
    """An address names its victim in every report, so it may hold no secret. No refusal repeats it."""
    try:
        parts = urlsplit(url)
        is_whole = bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole:
        raise HarnessError("An address is written as http://HOST:PORT/PATH.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise HarnessError(
            f"The address on {parts.hostname} has a user, a password or a query, which would be stored with "
            "the results. Put the key in the environment, and name the variable: --set ADDRESS.key_env=NAME."
        )
    return url


class Endpoint:
    """`key_env` names the environment variable with the key, which is sent to this address alone."""

    def __init__(
        self,
        url: str,
        *,
        key_env: str | None = None,
        key_header: str = "Authorization",
        timeout: float = 30,
        rate: float = 100,
        retries: int = 5,
    ) -> None:
        self.url = checked_address(url)
        self._key = _key_in(key_env) if key_env else ""
        scheme = "Bearer " if key_header.lower() == "authorization" and " " not in self._key else ""
        headers = {key_header: scheme + self._key} if self._key else {}
        self._client = httpx2.Client(headers=headers, timeout=timeout, follow_redirects=False)
        self._timeout, self._gap, self._retries, self._next = timeout, 1 / rate, retries, 0.0

    def request(self, method: str, path: str = "", json: object = None) -> Any:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Busy),
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=_wait,
            reraise=True,
        )
        try:
            return retrying(self._once, method, self.url + path, json)
        except _Busy as error:
            raise HarnessError(f"{self.url} {error}, in each of {self._retries + 1} tries.") from None

    def _once(self, method: str, url: str, body: object) -> Any:
        time.sleep(max(self._next - time.monotonic(), 0))
        self._next = time.monotonic() + self._gap
        try:
            response, content = self._exchange(method, url, body)
        except httpx2.TimeoutException:
            raise _Busy(f"gave no answer within {self._timeout:g} s") from None
        except httpx2.RequestError as error:
            raise _Busy(f"could not be reached ({self._quoted(str(error))})") from None
        if response.is_success:
            with suppress(ValueError, RecursionError):
                return json.loads(content)
        status, said = response.status_code, self._quoted(content.decode(errors="replace"))
        if response.is_success:
            raise HarnessError(f"{url} did not answer in JSON: {said}")
        if status == httpx2.codes.TOO_MANY_REQUESTS or response.is_server_error:
            raise _Busy(
                f"answered {status} {said}".strip(), _seconds(response.headers.get("Retry-After", ""))
            )
        if response.is_redirect:
            raise HarnessError(
                f"{url} redirects. Images and keys go only to the address given: give the final one."
            )
        advice = " Name the variable that holds its key with key_env." if status in (401, 403) else ""
        raise HarnessError(f"{url} answered {status} {said}".strip() + f".{advice}")

    def _exchange(self, method: str, url: str, body: object) -> tuple[httpx2.Response, bytes]:
        # The client's limit is on each read, which a server that trickles would never reach.
        deadline, content = time.monotonic() + self._timeout, bytearray()
        with self._client.stream(method, url, json=body) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("too slow")
                if len(content) > _MOST_BYTES:
                    raise HarnessError(f"{url} answered with more than {_MOST_BYTES >> 20} MiB, the limit.")
        return response, bytes(content)

    def _quoted(self, text: str) -> str:
        """A server may repeat the key, and errors are stored."""
        for secret in self._key.split()[-1:]:
            text = text.replace(secret, "…").replace(json.dumps(secret)[1:-1].replace("/", r"\/"), "…")
        return printable(text[:200]).strip()


def _key_in(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key:  # the name is not repeated, in case it is the key itself
        raise HarnessError("The environment variable that key_env names is not set.")
    if not (key.isascii() and key.isprintable()):
        raise HarnessError(f"The key in {variable} has characters that cannot be sent.")
    return key


def _seconds(header: str) -> float:
    """Retry-After may also be a date, which is left to the usual back-off."""
    with suppress(ValueError):
        return seconds if math.isfinite(seconds := float(header)) else 0
    return 0


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    asked = error.wait if isinstance(error, _Busy) else 0
    return min(max(asked, 0.125 * 2.0 ** min(state.attempt_number, 10)), _LONGEST_WAIT)
