"""The HTTP server, its page, and the ML backend for Label Studio. Nothing heavy is imported here."""

from dataclasses import dataclass

# Secrets come from these environment variables, because other users can read a command line.
TOKEN, LABEL_STUDIO_TOKEN = "UPSNET_TOKEN", "LABEL_STUDIO_API_KEY"


@dataclass(frozen=True)
class Limits:
    bytes: int = 100_000_000  # of a request's body, or of a fetched image
    pixels: int = 64_000_000  # of an image
    queue: int = 16  # requests that wait for the model or run on it
