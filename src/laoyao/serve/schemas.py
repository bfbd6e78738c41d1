"""Request bodies and the error response. An unsupported field is rejected by name, never ignored."""

from http import HTTPStatus
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

MAX_SEQUENCES_PER_REQUEST = 128
CLIENT_CLOSED_REQUEST = 499  # nginx's status, which `HTTPStatus` lacks

StopString = Annotated[str, Field(min_length=1, max_length=256)]
Temperature = Annotated[float, Field(ge=0, le=100)]
Probability = Annotated[float, Field(ge=0, le=1)]
TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]


class ApiError(Exception):
    """An error response in OpenAI's format. `field_name` is the request field that caused it."""

    def __init__(self, status_code: int, message: str, field_name: str | None = None) -> None:
        super().__init__(f"{field_name}: {message}" if field_name else message)
        self.status_code = int(status_code)
        error_type = "server_error" if status_code >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
        self.body = {"error": {"message": str(self), "type": error_type, "param": field_name, "code": self.status_code}}


class InvalidRequestError(ApiError):
    """Status 400, for the request field `field_name`."""

    def __init__(self, field_name: str, message: str) -> None:
        super().__init__(HTTPStatus.BAD_REQUEST, message, field_name)


class ClientDisconnectedError(ApiError):
    """The client closed the connection before the response was complete."""

    def __init__(self) -> None:
        super().__init__(CLIENT_CLOSED_REQUEST, "the client disconnected")


class RequestBody(BaseModel):
    """A JSON object in which an unknown field is an error and a null field takes its default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, body: object) -> object:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}


class MegatronBody(RequestBody):
    """The body of `PUT /api`."""

    prompts: list[str] = Field(min_length=1, max_length=MAX_SEQUENCES_PER_REQUEST)
    tokens_to_generate: TokenCount = 64
    logprobs: bool = False
    temperature: Temperature = 1.0
    top_k: TokenCount = 0
    top_p: Probability = 0.0  # 0 disables it
    add_BOS: bool = False
    stop_on_eol: bool = False
    stop_on_double_eol: bool = False
    random_seed: Seed = -1  # a negative value means no seed
    no_log: bool = False  # has no effect, because prompts are never logged


class StreamOptions(RequestBody):
    """OpenAI's `stream_options`."""

    include_usage: bool = False


class OpenAIBody(RequestBody):
    """The fields that completions and chat completions share."""

    model: str = ""
    temperature: Temperature = 1.0
    top_p: Probability = 1.0
    top_k: TokenCount = 0
    n: int = Field(1, ge=1, le=MAX_SEQUENCES_PER_REQUEST)
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] = []
    seed: Seed | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""
    # Not implemented, so only the values that have no effect are accepted.
    frequency_penalty: float = Field(0, ge=0, le=0)
    presence_penalty: float = Field(0, ge=0, le=0)
    logit_bias: dict[str, float] = Field({}, max_length=0)


class CompletionBody(OpenAIBody):
    """The body of `POST /v1/completions`."""

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: TokenCount = 16
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: Literal[1] = 1


class TextPart(RequestBody):
    """One part of a chat message's content."""

    type: Literal["text"]
    text: str


class Message(RequestBody):
    """One chat message."""

    role: str
    content: str | list[TextPart]
    name: str = ""


class ChatBody(OpenAIBody):
    """The body of `POST /v1/chat/completions`."""

    messages: list[Message] = Field(min_length=1)
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: Literal[False] = False
