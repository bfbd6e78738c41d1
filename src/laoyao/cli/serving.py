"""Commands for the server and its client."""

import os
from typing import Annotated

import typer

from laoyao.cli.app import Device, Dtype, Json, TokenizerDir, app, create_option, print_json

Port = Annotated[int, create_option("The server's port.", min=0, max=65535)]


def _stop_server(port: int) -> None:
    from laoyao.serve.lifecycle import stop_server

    if stop_server(port):
        print("Stopped")
    else:
        print(f"No server that you started is running on port {port}")


def _check_readiness(model_name: str, tokenizer_name: str | None, host: str, port: int, device_name: str) -> None:
    """Print each check's result, and exit with status 1 if any has failed."""
    from laoyao.serve.readiness import check_readiness

    results = check_readiness(model_name, tokenizer_name, host, port, on_cpu=device_name.lower() == "cpu")
    for result in results:
        status = "ok" if result.passed else "failed"
        print(f"{status:<8} {result.name}: {result.detail}")
    if not all(result.passed for result in results):
        raise typer.Exit(1)


@app.command("serve")
def serve_model(
    model: Annotated[str | None, typer.Argument(help="A run, a checkpoint or an export.")] = None,
    host: Annotated[
        str, create_option("A non-loopback address requires LAOYAO_API_KEY or --no-api-key.")
    ] = "127.0.0.1",
    port: Port = 5000,
    device: Device = "auto",
    dtype: Dtype = "auto",
    tokenizer_dir: TokenizerDir = None,
    slots: Annotated[int, create_option("The maximum number of running sequences.", min=1)] = 32,
    queue: Annotated[
        int, create_option("The maximum number of waiting sequences; further requests get status 429.", min=0)
    ] = 256,
    no_api_key: Annotated[
        bool, create_option("Allow unauthenticated requests from other machines.", "--no-api-key")
    ] = False,
    check: Annotated[bool, create_option("Only check the model, tokenizer, memory and port.", "--check")] = False,
    stop: Annotated[bool, create_option("Drain and stop the server that was started on this port.", "--stop")] = False,
) -> None:
    """Serve a model with Megatron's and OpenAI's protocols, and a web page to try it."""
    from laoyao.errors import UserError

    if stop:
        _stop_server(port)
        return
    if model is None:
        raise UserError("the MODEL argument is missing; pass the run, checkpoint or export to serve")
    if check:
        _check_readiness(model, tokenizer_dir, host, port, device)
        return

    from laoyao.serve.server import run_server

    run_server(
        model,
        host,
        port,
        device_name=device,
        dtype_name=dtype,
        tokenizer_name=tokenizer_dir,
        slot_count=slots,
        queue_size=queue,
        allow_unauthenticated=no_api_key,
    )
    os._exit(0)  # the scheduler's thread may be inside torch, which aborts if the interpreter shuts down


@app.command("query")
def query_server(
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    port: Port = 5000,
    url: Annotated[str | None, create_option("The server's address.  [default: this machine]")] = None,
    max_tokens: Annotated[int, create_option("Stop after this many tokens.", min=1)] = 64,
    temperature: Annotated[float, create_option("The sampling temperature; 0 is greedy decoding.", min=0)] = 0.0,
    seed: Annotated[int | None, create_option("Makes sampling reproducible.")] = None,
    as_json: Json = False,
) -> None:
    """Send a prompt to a running server, and stream the text."""
    from laoyao.serve.client import stream_completion

    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    text_chunks = stream_completion(url or f"http://127.0.0.1:{port}", body)
    if as_json:
        print_json({"prompt": prompt, "text": "".join(text_chunks)})
        return
    for text in text_chunks:
        print(text, end="", flush=True)
    print()
