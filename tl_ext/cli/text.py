"""Small text files, as people save them."""

from pathlib import Path

MOST_BYTES = 2**20


def text_of(path: Path) -> str:
    import webencodings  # type: ignore[import-untyped]

    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise ValueError(f"a list of shapes or a config may have {MOST_BYTES} bytes, and {path} has more")
        text, _ = webencodings.decode(content, "utf-8", errors="surrogateescape")  # Labels may be in any code page.
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return str(text)
