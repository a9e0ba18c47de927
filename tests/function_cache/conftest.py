import importlib
import sys
import textwrap

import pytest
from cache.fixtures import cache, directory, primkey  # noqa: F401


class Project:
    """A directory of a user's modules. `load` imports them anew, as another process would."""

    def __init__(self, path, monkeypatch):
        self.path = path
        self._monkeypatch = monkeypatch
        path.mkdir()
        monkeypatch.syspath_prepend(path)

    def write(self, **sources):
        for name, source in sources.items():
            self.write_file(f"{name}.py", source)

    def write_file(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))

    def edit(self, old, new):
        """Replace `old` in the one file that has it."""
        [path] = [path for path in self.path.rglob("*.py") if old in path.read_text()]
        path.write_text(path.read_text().replace(old, new))

    def move(self):
        self.unload()
        self.path = self.path.rename(self.path.with_name("moved"))
        self._monkeypatch.syspath_prepend(self.path)

    def unload(self):
        for name in {path.name.partition(".")[0] for path in self.path.iterdir()}:
            for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[loaded]

    def load(self, name="app"):
        self.unload()
        importlib.invalidate_caches()
        return importlib.import_module(name)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # it hides edits within one second
    created = Project(tmp_path / "project", monkeypatch)
    yield created
    created.unload()
