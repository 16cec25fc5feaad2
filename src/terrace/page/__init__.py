"""The page that `terrace explain --html` writes. docs/explain.md describes it."""

from terrace.page.document import contents, render
from terrace.page.recorder import Recorder

__all__ = ["Recorder", "contents", "render"]
