"""The values that `njit` stores for one specialization."""

from collections.abc import Mapping

from primkey.serial import record

DISPATCH_SYMBOL = "dispatch_call"
UNPICKLE_SYMBOL = "numba_unpickle"
UNPICKLER_SYMBOL = "unpickler"


@record("primkey.NumbaCode")
class NumbaCode:
    """The machine code of a function for one `signature`, and what loading it needs."""

    signature: str
    code: bytes  # an object file, which includes every function that is called
    entry_symbol: str  # of numba's wrapper, which takes a tuple of Python objects
    dispatch_code: bytes  # the object file of `dispatch_ir`
    # The undefined symbols that the process does not export: each one's name in
    # `helpers.list_helpers`, or None if only numba's compiler knows it.
    imports: Mapping[str, str | None]
    constants: Mapping[str, bytes]  # each function's pickled objects, by its environment symbol
    initializers: bytes  # a pickled list of functions that run before the code is linked
    argument_types: bytes  # pickled
    plugins: Mapping[str, str]  # the version of each distribution that extended numba


@record("primkey.UnstorableCode")
class UnstorableCode:
    """Marks a specialization that each process compiles for itself.

    With `literal_indices`, the code is instead stored for each value of those arguments.
    """

    reason: str
    literal_indices: tuple[int, ...] = ()
