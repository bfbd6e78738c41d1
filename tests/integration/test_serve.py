"""`laoyao serve` as a real process, with real clients. All tests share two servers."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from urllib.parse import urlsplit

import openai
import psutil
import pytest
from helpers.server_client import (
    API_KEY,
    create_openai_client,
    read_gauge,
    read_metrics_text,
    send_request,
    start_request,
)
from helpers.support import ROOT, run_cli, run_cli_error, run_process, wait_until

from laoyao.bench.serve import start_server
from laoyao.data.heldout import read_items, sample_items
from laoyao.evaluate.items import encode_items
from laoyao.evaluate.scoring import Scorer
from laoyao.inference.generate import generate_text
from laoyao.inference.loading import load_model

CONTEXT_LENGTH = 192
MAX_TOKENS = 24
PROMPT = "Question: Ann has"
MINIMAL_BODY = {"prompt": "x", "max_tokens": 1}
LONG_RUNNING_BODY = {"prompt": "x", "max_tokens": 190, "temperature": 50, "seed": 0}
CHAT_TEMPLATE = "{% for message in messages %}User: {{ message.content }}\n{% endfor %}Assistant:"
CHAT_REQUEST = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12, "temperature": 0}
CHECK_SCRIPT = "check_laoyao_megatron_inference_ready.sh"
STOP_SCRIPT = "stop_laoyao_megatron_server.sh"
# Each body, with the field that its error must name.
INVALID_REQUESTS = [
    ({"prompt": [1] * 100, "max_tokens": CONTEXT_LENGTH - 99}, "max_tokens"),
    ({"prompt": [1] * (CONTEXT_LENGTH + 1), "max_tokens": 0}, "prompt"),
    ({"prompt": "x" * 10**5}, "prompt"),
    ({"prompt": [99999]}, "prompt"),
    ({"prompt": [-1]}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [[]]}, "prompt"),
    ({"prompt": {"a": 1}}, "prompt"),
    ({"prompt": "x", "temperature": -1}, "temperature"),
    ({"prompt": "x", "stop": [""]}, "stop"),
    ({"prompt": "x", "presence_penalty": 1}, "presence_penalty"),
    ({"prompt": "x", "max_token": 1}, "max_token"),
    (b'{"prompt": "\\ud800"}', "body"),
    (b"\xff{", "body"),
    (b"[]", "body"),
]


@pytest.fixture(scope="module", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("USE_DOCKER", "0")
        yield


@pytest.fixture(scope="module")
def checkpoint_server(trained_run, tmp_path_factory):
    """Serves Megatron's model, from a checkpoint that is deleted once the server has started."""
    run_directory = shutil.copytree(trained_run, tmp_path_factory.mktemp("live") / "run")
    with start_server(str(run_directory)) as server:
        shutil.rmtree(run_directory)
        yield server


@pytest.fixture(scope="module")
def url(checkpoint_server):
    return checkpoint_server.url


@pytest.fixture(scope="module")
def export_server(export_directory, tmp_path_factory):
    """Serves the export with a chat template, an API key, and capacity for 18 sequences."""
    model_directory = shutil.copytree(export_directory, tmp_path_factory.mktemp("chat") / "model")
    (model_directory / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    arguments = ["--slots", "2", "--queue", "16"]
    with start_server(str(model_directory), *arguments, extra_environment={"LAOYAO_API_KEY": API_KEY}) as server:
        yield server


def create_completion(url, prompt=PROMPT, **overrides):
    options = {"max_tokens": MAX_TOKENS, "temperature": 0} | overrides
    return create_openai_client(url).completions.create(model="any", prompt=prompt, **options)


def complete_text(url, prompt=PROMPT, **overrides):
    return create_completion(url, prompt, **overrides).choices[0].text


def send_megatron_request(url, **overrides):
    body = {"prompts": [PROMPT, "def"], "tokens_to_generate": 30} | overrides
    return send_request(url, body, path="/api", method="PUT")


def run_script(name, *arguments, **options):
    return run_process("bash", ROOT / "scripts" / name, *arguments, **options).stdout


def test_greedy_text_matches_transformers_alone_and_batched(url, export_server, export_directory):
    prompts = [PROMPT, *(f"def f{'x' * length}(self):\n" + "pass " * length for length in range(16))]
    loaded_model = load_model(str(export_directory), "cpu", "float32")
    expected_texts = [generate_text(loaded_model, prompt, MAX_TOKENS) for prompt in prompts]
    assert expected_texts[0]
    assert complete_text(url) == expected_texts[0]
    with ThreadPoolExecutor(len(prompts)) as pool:
        for server_url in (url, export_server.url):
            assert list(pool.map(partial(complete_text, server_url), prompts)) == expected_texts


def test_seed_determines_each_choice(url):
    def sample_texts(choice_count):
        return [choice.text for choice in create_completion(url, temperature=1, seed=3, n=choice_count).choices]

    first_text, second_text = sample_texts(2)
    assert first_text != second_text
    assert sample_texts(2) == [first_text, second_text]
    assert sample_texts(1) == [first_text]


def test_completion_reports_usage_and_top_logprobs(url):
    completion = create_completion(url, logprobs=2)
    logprobs = completion.choices[0].logprobs
    assert completion.usage.completion_tokens == len(logprobs.tokens)
    assert completion.usage.prompt_tokens > 0
    assert len(logprobs.top_logprobs[0]) == 2


def test_stop_string_ends_the_completion(url):
    full_text = complete_text(url)
    stop_string = full_text[6:10]
    (choice,) = create_completion(url, stop=[stop_string]).choices
    assert choice.text == full_text[: full_text.index(stop_string)]
    assert choice.finish_reason == "stop"


def test_streamed_completion_matches_the_unstreamed_one(url):
    expected = create_completion(url)
    *text_chunks, usage_chunk = create_completion(url, stream=True, echo=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in text_chunks) == PROMPT + expected.choices[0].text
    assert usage_chunk.usage == expected.usage


def test_model_list_names_the_checkpoint(url):
    assert create_openai_client(url).models.list().data[0].id == "iter_0000060"


def test_lm_eval_client_gets_the_scores_of_laoyao_eval(url, export_directory, heldout_path):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    loaded_model = load_model(str(export_directory), "cpu", "float32")
    items = sample_items(read_items(heldout_path), 7)
    encoded_items = encode_items(loaded_model.prompt_tokenizer, items, CONTEXT_LENGTH - 2)
    requests = [encoded_item.request for encoded_item in encoded_items]
    expected_scores = [score for scores in Scorer(loaded_model)(requests) for score in scores]

    lm_eval_client = LocalCompletionsAPI(
        base_url=f"{url}/v1/completions", model=str(export_directory), max_length=CONTEXT_LENGTH, batch_size=4
    )
    results = lm_eval_client._loglikelihood_tokens(
        [(None, request.prompt, continuation) for request in requests for continuation in request.continuations]
    )
    assert [score for score, _is_greedy in results] == pytest.approx(expected_scores, abs=1e-3)


def test_megatron_api_returns_text_tokens_and_logprobs(url):
    status, body = send_megatron_request(url, top_k=1, logprobs=True)
    assert status == 200
    assert body["text"][0] == PROMPT + complete_text(url, max_tokens=30)
    token_count = len(body["tokens"][0])
    assert len(body["segments"][0]) == token_count
    assert len(body["logprobs"][0]) == token_count - 1


def test_megatron_api_samples_from_the_seed(url):
    response = send_megatron_request(url, random_seed=7)
    assert send_megatron_request(url, random_seed=7) == response
    assert send_megatron_request(url, random_seed=8) != response


def test_megatron_api_stops_at_the_end_of_a_line(url):
    options = {"prompts": ["def f(x):"] * 8 + ["x"], "random_seed": 1, "tokens_to_generate": 150}
    full_texts = send_megatron_request(url, **options).body["text"]
    stopped_texts = send_megatron_request(url, **options, stop_on_eol=True).body["text"]
    assert stopped_texts != full_texts
    assert stopped_texts == [text.partition("\n")[0] for text in full_texts]


def test_megatron_api_scores_prompts_without_generating(url):
    assert send_megatron_request(url, tokens_to_generate=0, logprobs=True).body["text"] == [PROMPT, "def"]


@pytest.mark.parametrize(
    ("field_name", "value"), [("tokens_to_generate", 0), ("debug_fname", "x"), ("prompts", ["a"] * 129), ("top_p", 2)]
)
def test_megatron_api_error_names_the_field(field_name, value, url):
    status, body = send_megatron_request(url, **{field_name: value})
    assert status == 400
    assert body["error"]["param"] == field_name


def test_chat_applies_the_template(url, export_server):
    expected_text = complete_text(url, "User: Hi\nAssistant:", max_tokens=CHAT_REQUEST["max_tokens"])
    chat_completions = create_openai_client(export_server.url).chat.completions
    assert chat_completions.create(**CHAT_REQUEST).choices[0].message.content == expected_text
    chunks = chat_completions.create(**CHAT_REQUEST, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected_text


def test_chat_without_a_template_is_rejected(url):
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        create_openai_client(url).chat.completions.create(**CHAT_REQUEST)


@pytest.mark.parametrize(("body", "expected_field"), INVALID_REQUESTS, ids=range(len(INVALID_REQUESTS)))
def test_invalid_request_error_names_the_field(body, expected_field, url):
    response = send_request(url, body)
    assert response.status == 400
    assert response.body["error"]["param"] == expected_field


def test_request_may_fill_but_not_exceed_the_context(url):
    prompt_ids = [1] * 100
    remaining_length = CONTEXT_LENGTH - len(prompt_ids)
    assert send_request(url, {"prompt": prompt_ids, "max_tokens": remaining_length}).status == 200
    response = send_request(url, {"prompt": prompt_ids, "max_tokens": remaining_length + 1})
    assert str(CONTEXT_LENGTH) in response.body["error"]["message"]


def test_oversized_body_gets_413(url):
    assert send_request(url, b"{", headers={"Content-Length": str(2**30)}).status == 413


def test_same_origin_request_is_allowed(url):
    assert send_request(url, MINIMAL_BODY, headers={"Origin": url}).status == 200


@pytest.mark.parametrize("headers", [{"Origin": "http://other.test"}, {"Origin": "null"}, {"Host": "other.test"}])
def test_request_from_another_site_gets_403(headers, url):
    assert send_request(url, MINIMAL_BODY, headers=headers).status == 403


def test_api_key_is_required_except_for_the_health_check(export_server):
    url = export_server.url
    no_key = {"Authorization": ""}
    assert send_request(url, MINIMAL_BODY, headers={"Authorization": "Bearer wrong"}).status == 401
    assert send_request(url, path="/metrics", method="GET", headers=no_key).status == 401
    assert send_request(url, path="/health", method="GET", headers=no_key) == (200, {"status": "ok"})


def test_non_loopback_host_requires_an_api_key(export_directory):
    assert "set LAOYAO_API_KEY" in run_cli_error("serve", export_directory, "--host", "0.0.0.0", "--port", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_full_queue_gets_429_until_the_client_disconnects(stream, export_server):
    url = export_server.url
    body = LONG_RUNNING_BODY | {"n": 18, "stream": stream}
    initial_token_count = read_gauge(url, "laoyao_generated_tokens")
    with closing(start_request(url, body)):
        wait_until(lambda: read_gauge(url, "laoyao_waiting_sequences") > 0)
        assert send_request(url, body).status == 429
    wait_until(lambda: read_gauge(url, "laoyao_waiting_sequences") + read_gauge(url, "laoyao_running_sequences") == 0)
    generated_token_count = read_gauge(url, "laoyao_generated_tokens") - initial_token_count
    assert generated_token_count < body["n"] * body["max_tokens"] / 2


def send_random_request(url, seed):
    """Send a valid, invalid or abandoned request. Return its status, or None if it was abandoned."""
    rng = random.Random(seed)
    body = {
        "prompt": "字 word" * rng.randint(0, 9),
        "max_tokens": rng.randint(0, 5),
        "stream": rng.random() < 0.5,
        "logprobs": rng.choice([None, 3]),
        "echo": rng.random() < 0.3,
        "top_p": rng.choice([1, 0.5, 0]),
    }
    quantile = rng.random()
    if quantile < 0.15:
        start_request(url, body | {"max_tokens": 100}).close()
        return None
    if quantile < 0.4:
        body, _expected_field = rng.choice(INVALID_REQUESTS)
    return send_request(url, body).status


def test_2000_mixed_requests_cause_no_5xx_and_no_memory_growth(checkpoint_server, url):
    statuses = set()
    resident_bytes = []
    with ThreadPoolExecutor(12) as pool:
        for seeds in (range(500), range(500, 2000)):
            statuses.update(pool.map(partial(send_random_request, url), seeds))
            wait_until(lambda: read_gauge(url, "laoyao_running_sequences") == 0)
            resident_bytes.append(psutil.Process(checkpoint_server.process.pid).memory_info().rss)
    assert statuses == {None, 200, 400}
    assert 'status="5' not in read_metrics_text(url)
    assert resident_bytes[1] - resident_bytes[0] < 24 * 2**20


def test_page_streams_text_and_shows_errors_in_a_browser(url):
    chromium_path = shutil.which("chromium")
    if chromium_path is None:
        pytest.skip("chromium is not installed")
    from playwright.sync_api import expect, sync_playwright

    prompt = "<b>Question</b>: Ann has"
    requested_urls = []
    with sync_playwright() as playwright, closing(playwright.chromium.launch(executable_path=chromium_path)) as browser:
        page = browser.new_page()
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(url)
        page.fill("#prompt", prompt)
        page.fill("#max-tokens", str(MAX_TOKENS))
        page.fill("#temperature", "0")
        page.click("#submit-button")
        expect(page.locator("#output")).to_have_text(prompt + complete_text(url, prompt), timeout=60000)
        backgrounds = page.locator("#output span").evaluate_all("spans => spans.map(span => span.style.background)")
        assert len(set(backgrounds)) > 1
        expect(page.locator("#submit-button")).to_have_text("Continue")

        page.fill("#max-tokens", "9999")
        page.click("#submit-button")
        expect(page.locator("#error")).to_contain_text("exceed the context", timeout=60000)
    assert all(requested_url.startswith(url) for requested_url in requested_urls)


def test_check_script_reports_a_port_in_use(export_server, trained_run):
    output = run_script(CHECK_SCRIPT, trained_run, "--port", urlsplit(export_server.url).port, status=1)
    assert [line.split()[0] for line in output.splitlines()] == ["ok", "ok", "ok", "failed"]


def test_query_sends_the_api_key_from_the_environment(url, export_server):
    port = urlsplit(export_server.url).port
    environment = {"LAOYAO_API_KEY": API_KEY, "PORT": str(port)}
    output = run_script("query_laoyao_megatron_server.sh", PROMPT, "--max-tokens", MAX_TOKENS, env=environment)
    assert output == complete_text(url) + "\n"
    assert "API key" in run_cli("query", "x", "--port", port, status=1).stderr


def test_stop_script_drains_only_the_server_on_its_port(url, export_server, trained_run):
    """This test stops `export_server`, so it must be the last in the file."""
    port = urlsplit(export_server.url).port
    with closing(start_request(export_server.url, LONG_RUNNING_BODY | {"n": 6})) as connection:
        wait_until(lambda: read_gauge(export_server.url, "laoyao_running_sequences") > 0)
        assert run_script(STOP_SCRIPT, "--port", port) == "Stopped\n"
        assert len(json.load(connection.getresponse())["choices"]) == 6
    assert export_server.process.wait(60) == 0
    assert create_completion(url).choices
    assert "No server" in run_script(STOP_SCRIPT, f"--port={port}")
    assert "port: 127.0.0.1" in run_script(CHECK_SCRIPT, trained_run, "--port", port)
