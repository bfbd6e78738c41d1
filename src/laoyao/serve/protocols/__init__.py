"""The HTTP APIs of the server: Megatron's and OpenAI's."""
