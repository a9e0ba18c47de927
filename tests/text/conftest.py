import pytest


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes `text` to the file `name` and returns the file's path."""

    def write_file(name, text, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return str(path)

    return write_file
