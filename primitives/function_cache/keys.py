"""The records under which the results and machine code of users' functions are stored."""

from collections.abc import Mapping

from primkey.serial import OrderedMap, record

_MAX_ARGUMENT_CHARS = 40


@record("primkey.Fingerprint")
class Fingerprint:
    """The loaded code of `function`, and everything that it reaches.

    `definitions` describes each function, class and variable by its qualified name. `libraries`
    has the version of Python and of each installed distribution.
    """

    function: str
    definitions: Mapping[str, str]
    libraries: Mapping[str, str]


@record("primkey.Description")
class Description:
    """Stands for an argument that is not a key itself: its type, or its fingerprint's text."""

    text: str

    def __repr__(self) -> str:
        return self.text


@record("primkey.FunctionKey")
class FunctionKey:
    """One call of a `cached` function, or one specialization of an `njit` function.

    `arguments` has values for the former, and types for the latter. `settings` has the CPU and the
    environment variables that affect a compiler which the function uses.
    """

    fingerprint: Fingerprint
    arguments: OrderedMap[str, object]
    settings: Mapping[str, object]

    @property
    def label(self) -> str:
        """The call, for listings."""
        from primkey.primitives.cache.key_trees import truncate_text

        texts = (truncate_text(repr(each), _MAX_ARGUMENT_CHARS) for each in self.arguments.values())
        return f"{self.fingerprint.function}({', '.join(texts)})"

    @property
    def target(self) -> object:
        """The `target` argument or the CPU's name, for listings."""
        target = self.arguments.get("target")
        return target if isinstance(target, str) else self.settings.get("cpu")
