"""Calls a running server's routes."""

from typing import TYPE_CHECKING, Any

from lora_serve.errors import ForbiddenError, LoraServeError

if TYPE_CHECKING:
    import httpx

# A load answers only when the adapter is downloaded and validated.
_TIMEOUT_SECONDS = 600


class Server:
    """A server's address, and a key. Every failure is a `LoraServeError`."""

    def __init__(self, url: str, key: str | None) -> None:
        # The URL that an OpenAI client is given works too.
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {}
        if key:
            key = key.strip()  # as the server does, since a key read from a file ends in a newline
            if not key.isprintable():  # httpx would refuse it too, and quote it
                raise LoraServeError("the key holds a control character, such as a line break")
            self._headers[b"Authorization"] = f"Bearer {key}".encode()

    def get(self, route: str) -> Any:
        return self.call("GET", route)

    def post(self, route: str, **body: object) -> Any:
        return self.call("POST", route, json=body)

    def call(self, method: str, route: str, **options: Any) -> Any:
        """Call a route under /v1 with httpx's `options`, and return the reply's JSON."""
        import httpx  # only here, so that it does not slow the start of `serve`

        try:
            response = httpx.request(
                method,
                f"{self._url}/v1/{route}",
                headers=self._headers,
                timeout=_TIMEOUT_SECONDS,
                follow_redirects=True,
                **options,
            )
            if response.is_success:
                return response.json()
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise LoraServeError(f"no lora-serve answers at {self._url}: {error}") from None
        kind = ForbiddenError if response.status_code in (401, 403) else LoraServeError
        raise kind(_reason(response))


def _reason(refusal: "httpx.Response") -> str:
    if refusal.status_code == 401:
        return "this needs another key; give --admin-key or set LORA_SERVE_ADMIN_KEY"
    try:
        return refusal.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):  # not ours, but a proxy's
        return f"{refusal.url} answered {refusal.status_code} {refusal.reason_phrase}"
