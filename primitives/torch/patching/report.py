"""`PatchReport`, the result of `patch`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass(repr=False)
class PatchReport:
    """Each field maps a layer's name in the model to a description. Printing gives a summary.

    `replaced` gives the class of each layer that runs on primkey, and `left` the reason for each
    that does not. Every replaced layer is also in `fused`, with the fused operations, or in
    `unfused`, with the reason.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    fused: dict[str, str] = field(default_factory=dict)
    unfused: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = []
        for title, layers in vars(self).items():
            lines.append(f"{title} {len(layers)}")
            examples = {text: name for name, text in reversed(layers.items())}
            for text, count in Counter(layers.values()).most_common():
                example = (examples[text] or "the model") + (", ..." if count > 1 else "")
                lines.append(f"{count:>6}  {text} ({example})")
        return "\n".join(lines)
