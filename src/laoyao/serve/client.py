"""An HTTP client for the server. This module does not import torch."""

import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping

from laoyao.errors import UserError

API_KEY_VARIABLE = "LAOYAO_API_KEY"
EVENT_PREFIX = b"data: "


def _create_opener() -> urllib.request.OpenerDirector:
    """Ignore proxy settings: a proxy would receive the API key, and could not reach a server on loopback."""
    return urllib.request.build_opener(urllib.request.ProxyHandler({}))


def is_server_healthy(url: str) -> bool:
    """Return whether `GET /health` succeeds. While the server loads its model, this call blocks."""
    try:
        _create_opener().open(f"{url.rstrip('/')}/health").close()
    except OSError:
        return False
    return True


def _create_completion_request(url: str, body: Mapping[str, object]) -> urllib.request.Request:
    headers = {"Content-Type": "application/json"}
    api_key = os.environ.get(API_KEY_VARIABLE)
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    payload = json.dumps({**body, "stream": True}).encode()
    return urllib.request.Request(f"{url.rstrip('/')}/v1/completions", payload, headers)


def _read_error_message(url: str, error: urllib.error.HTTPError) -> str:
    try:
        return json.load(error)["error"]["message"]
    except (ValueError, LookupError, TypeError):  # the body is not in OpenAI's error format
        return f"{url} responded with status {error.code}"


def stream_completion(url: str, body: Mapping[str, object]) -> Iterator[str]:
    """Send `body` to /v1/completions, and yield the text of each generated token, which may be empty."""
    try:
        with _create_opener().open(_create_completion_request(url, body)) as response:
            for line in response:
                if not line.startswith(EVENT_PREFIX + b"{"):  # a blank line, or the final "[DONE]" event
                    continue
                event = json.loads(line.removeprefix(EVENT_PREFIX))
                if "error" in event:
                    raise UserError(event["error"]["message"])
                for choice in event["choices"]:
                    yield choice["text"]
    except urllib.error.HTTPError as error:
        raise UserError(_read_error_message(url, error)) from None
    except (urllib.error.URLError, ValueError) as error:
        reason = getattr(error, "reason", error)
        raise UserError(f"no server responds at {url}: {reason}; check --port or --url") from None
