"""HTTP requests to a server that a test has started."""

import http.client
import json
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlsplit

import openai

API_KEY = "test api key"


class HttpResponse(NamedTuple):
    status: int
    body: dict | str  # parsed if it is a JSON object


def create_openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY, max_retries=0)


def start_request(url, body=None, path="/v1/completions", method="POST", headers=None):
    """Send a request, and return its open connection without reading the response."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    payload = body if isinstance(body, bytes | None) else json.dumps(body)
    connection.request(method, path, payload, {"Authorization": f"Bearer {API_KEY}"} | (headers or {}))
    return connection


def send_request(url, body=None, **options):
    """Send a request with the options of `start_request`, and return the response."""
    with closing(start_request(url, body, **options)) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    return HttpResponse(response.status, json.loads(text) if text.startswith("{") else text)


def read_metrics_text(url):
    return send_request(url, path="/metrics", method="GET").body


def read_gauge(url, name):
    (line,) = [line for line in read_metrics_text(url).splitlines() if line.startswith(f"{name} ")]
    return float(line.split()[1])
