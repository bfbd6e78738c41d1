"""`laoyao download` and `laoyao heldout` with the real hub clients, against a mock server on the loopback address."""

import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers.support import ROOT, run_cli, run_process

from laoyao.config.schema import read_config
from laoyao.data.heldout import ITEMS_FILE, TEXT_FILE, read_items
from laoyao.data.manifest import read_manifest
from laoyao.evaluate.choices import find_choices

MIX_TEMPLATE = """
total_tokens = 400
[categories.edu]
share = 1
sources = [{repo = "owner/edu", files = "data/*", text = "content", bytes_per_token = %(edu)f, licence = "ODC"}]
[categories.science]
share = 1
filler = "edu"
sources = [{repo = "owner/science", modelscope = "Owner/Science", text = "{q} {a}", bytes_per_token = %(science)f}]
"""


def serialize_parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


class HubRequestHandler(BaseHTTPRequestHandler):
    """Implements the file listing and download endpoints of both Hugging Face and ModelScope."""

    def log_message(self, *_):
        pass

    def send_bytes(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def send_json(self, value, status=200):
        self.send_bytes(json.dumps(value).encode(), status)

    def send_file(self, files, path):
        if path in self.server.failing_paths or path not in files:
            self.send_json({"error": "no such file"}, 404)
            return
        if self.command == "GET":
            self.server.downloaded_paths.append(path)
        self.send_bytes(files[path])

    def do_GET(self):
        url = urlsplit(self.path)
        query = parse_qs(url.query)
        segments = unquote(url.path).partition("datasets/")[2].split("/")
        files = self.server.repos.get("/".join(segments[:2]))
        endpoint = segments[2:]
        if files is None:
            self.send_json({"error": "no such repository"}, 404)
        elif endpoint[:1] == ["tree"]:  # Hugging Face listing
            self.send_json(
                [{"type": "file", "path": path, "size": len(body), "oid": "b" * 40} for path, body in files.items()]
            )
        elif endpoint == ["repo", "tree"]:  # ModelScope listing
            entries = [{"Path": path, "Size": len(body), "Type": "blob"} for path, body in files.items()]
            self.send_json({"Code": 200, "Data": {"Files": entries}})
        elif "FilePath" in query:  # ModelScope download
            self.send_file(files, query["FilePath"][0])
        else:  # Hugging Face download: resolve/REVISION/PATH
            self.send_file(files, "/".join(endpoint[2:]))

    do_HEAD = do_GET


@pytest.fixture
def hub_server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.repos = {}
        server.downloaded_paths = []
        server.failing_paths = set()
        address = f"http://127.0.0.1:{server.server_port}"
        server.environment = {
            "HF_ENDPOINT": address,
            "MODELSCOPE_ENDPOINT": address,
            "HOME": str(tmp_path),
            "HF_HOME": str(tmp_path / "hf"),
        }
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("hub", "science_repo"), [("huggingface", "owner/science"), ("modelscope", "Owner/Science")])
def test_download_stops_at_the_budget_and_resumes(hub, science_repo, hub_server, input_directory, tmp_path):
    edu_file = serialize_parquet([{"content": "some words"}])
    science_file = serialize_parquet([{"q": "why", "a": "because"}])
    hub_server.repos["owner/edu"] = {f"data/{index}.parquet": edu_file for index in range(8)} | {"README.md": b"hello"}
    hub_server.repos[science_repo] = {"train.parquet": science_file, "README.md": b"x"}
    # Each file is estimated at 100 tokens, so edu needs two files and a third for the shortfall of science.
    bytes_per_token = {"edu": len(edu_file) / 100, "science": len(science_file) / 100}
    (tmp_path / "mix.toml").write_text(MIX_TEMPLATE % bytes_per_token)
    arguments = [tmp_path / "mix.toml", "--out", tmp_path / "raw", "--hub", hub]
    environment = hub_server.environment

    script = ROOT / "dataset/pretrain/scripts/download_rebalanced_sources.py"
    listing = run_process(ROOT / ".venv/bin/python", script, *arguments, "--dry-run", env=environment).stdout
    assert "owner/edu/data/2.parquet" in listing
    assert "3.parquet" not in listing
    assert "ODC" in listing
    assert hub_server.downloaded_paths == []
    assert not (tmp_path / "raw").exists()

    hub_server.failing_paths = {"data/1.parquet"}
    assert "data/1.parquet could not be fetched" in run_cli("download", *arguments, env=environment, status=1).stderr
    hub_server.failing_paths = set()
    run_cli("download", *arguments, env=environment)
    expected_paths = ["data/0.parquet", "data/1.parquet", "data/2.parquet", "train.parquet"]
    assert sorted(hub_server.downloaded_paths) == expected_paths

    options = ["--tokenizer", input_directory / "tokenizer", "--out", tmp_path / "data", "--no-deduplicate"]
    run_cli("tokenize", tmp_path / "raw", *options)
    assert [shard.category for shard in read_manifest(tmp_path / "data").shards] == ["edu"] * 3 + ["science"]


def test_download_tops_up_from_the_measured_yield(hub_server, tmp_path):
    """Each file is estimated at 100 tokens, but half of its 100 are filtered."""
    rows_by_file = [[{"text": letter * 49, "score": 1}, {"text": "x" * 49, "score": 0}] for letter in "abcdefghij"]
    files = {f"{index}.parquet": serialize_parquet(rows) for index, rows in enumerate(rows_by_file)}
    hub_server.repos["owner/code"] = files
    source = f'repo = "owner/code", at_least = {{score = 1}}, bytes_per_token = {len(files["0.parquet"]) / 100}'
    (tmp_path / "mix.toml").write_text(f"total_tokens = 300\n[categories.code]\nshare = 1\nsources = [{{{source}}}]")
    download = ["download", tmp_path / "mix.toml", "--out", tmp_path / "raw"]
    byte_tokenizer = ROOT / "tests/stored/v1/data/tokenizer"
    tokenize = ["tokenize", tmp_path / "raw", "--tokenizer", byte_tokenizer, "--out", tmp_path / "data"]
    run_cli(*download, env=hub_server.environment)
    assert "code has 150 of its 300 tokens" in run_cli(*tokenize).stderr

    edited_path = tmp_path / "raw/code/owner--code/3.parquet"
    edited_path.write_bytes(b"the user's")
    run_cli(*download, env=hub_server.environment)
    assert sorted(hub_server.downloaded_paths) == list(files)[:6]
    assert [path.read_bytes() for path in edited_path.parent.glob("3.parquet.aside-*")] == [b"the user's"]
    run_cli(*tokenize)
    assert read_manifest(tmp_path / "data").category_tokens == {"code": 300}


def create_dataset_rows(layout, repo, item_index):
    """Return the rows of one item, in the schema that `layout` expects."""
    text = f"{repo} {item_index}"
    if "gaokao" in repo:
        query = f"问题：{text} 选项：(A)甲 (B)乙\n答案：从A到D, 我们应选择"
    else:
        query = f"Some text.Q: {text} Answer Choices: (A)x (B)y\nA: Among"
    message = {"lang": "zh", "deleted": False, "text": text}
    rows_by_layout = {
        "arc": [{"question": text, "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"}],
        "agieval": [{"query": query, "choices": ["(A)x", "(B)y"], "gold": [1]}],
        "humaneval": [{"prompt": f"def f():\n    '{text}'\n", "canonical_solution": "    return 1\n"}],
        "mbpp": [{"text": text, "code": "def f():\r\n  return 1"}],
        "gsm8k": [{"question": text, "answer": "4"}],
        "oasst_chinese": [
            message | {"message_id": f"q{item_index}", "parent_id": None, "role": "prompter"},
            message | {"message_id": f"a{item_index}", "parent_id": f"q{item_index}", "role": "assistant"},
        ],
        "ultrachat": [{"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}]}],
    }
    return rows_by_layout[layout]


def publish_heldout_sources(hub_server, item_indices):
    for source in read_config("held-out", "heldout-2p8k")["sources"]:
        rows = [row for index in item_indices for row in create_dataset_rows(source["layout"], source["repo"], index)]
        file_path = source["files"][0].replace("*", "0")
        hub_server.repos[source["repo"]] = {file_path: serialize_parquet(rows)}


def test_heldout_set_is_independent_of_row_order(hub_server, tmp_path):
    for name, item_indices in (("forward", range(450)), ("reversed", range(449, -1, -1))):
        publish_heldout_sources(hub_server, item_indices)
        environment = hub_server.environment | {"HF_HOME": str(tmp_path / f"hf-{name}")}
        run_cli("heldout", "--out", tmp_path / name, env=environment)
    heldout_directory = tmp_path / "forward"
    assert (heldout_directory / ITEMS_FILE).read_bytes() == (tmp_path / "reversed" / ITEMS_FILE).read_bytes()

    items = read_items(heldout_directory)
    assert len(items) == 2800
    assert len({item.category for item in items}) == 7
    assert [item.text for item in read_items(heldout_directory / TEXT_FILE)] == [item.text for item in items]
    parsed_choices = [find_choices(item.prompt, item.completion) for item in items]
    assert [choices.gold for choices in parsed_choices if choices] == [1] * 1200
    assert not any("\r" in item.text for item in items)
    assert not any("Among" in item.text for item in items)
    assert "CC BY-SA" in (heldout_directory / "CREDITS.md").read_text()

    (heldout_directory / ITEMS_FILE).write_text("the user's benchmark")
    result = run_cli("heldout", "--out", heldout_directory, env=environment, status=1)
    assert f"{ITEMS_FILE} would be replaced" in result.stderr
    assert (heldout_directory / ITEMS_FILE).read_text() == "the user's benchmark"


def test_heldout_source_with_unexpected_schema_is_rejected(hub_server, tmp_path):
    hub_server.repos["allenai/ai2_arc"] = {"ARC-Challenge/test-1.parquet": serialize_parquet([{"query": "?"}])}
    result = run_cli("heldout", "--out", tmp_path / "heldout", env=hub_server.environment, status=1)
    assert "allenai/ai2_arc do not match layout='arc'" in result.stderr
