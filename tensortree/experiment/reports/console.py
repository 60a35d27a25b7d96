"""Console output that works in any locale."""

import sys


def print_text(text: str) -> None:
    """Print and flush `text`, with an escape sequence for each character that stdout cannot encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
