"""One HTML file that holds its own style, script and data.

The data travels as compressed JSON in base 64, and the script writes it only as text nodes. So no
name, location or message is ever read as markup.
"""

import base64
import gzip
import hashlib
import json
from importlib import resources
from string import Template

from terrace.api import Compilation
from terrace.explain import Data
from terrace.page.listing import Listing
from terrace.page.recorder import Recorder
from terrace.version import VERSION

_SCRIPTS = "dom", "selection", "listing", "passes", "memory", "remarks", "kernels", "main"


def contents(compilation: Compilation, recorder: Recorder, report: Data) -> Data:
    """All that the page shows of a lowered program, as JSON values."""
    context = compilation.context
    code = _ptx(compilation) if context.gpu else _native_code(compilation)
    return {
        "release": VERSION,
        "file": recorder.lines.name,
        "target": f"cuda {context.gpu.arch}" if context.gpu else f"cpu {context.target.cpu}",
        "source": _listed(recorder.lines.listing(recorder.extents)),
        "extents": {first: last for first, last in recorder.extents.items() if last > first},
        "twins": recorder.twins,
        "stages": [
            {"name": name, "summary": summary, "listing": listing and _listed(listing)}
            for name, summary, listing in recorder.stages
        ],
        "code": [
            {"module": name, "forms": {"MLIR": _listed(listing), **code.get(name, {})}}
            for name, listing in recorder.kernels.items()
        ],
        "report": report,
    }


def _listed(listing: Listing) -> Data:
    return {"text": listing.text, "origins": listing.origins}


def _native_code(compilation: Compilation) -> dict[str, Data]:
    from terrace.backends.cpu import jit
    from terrace.backends.cpu.binary import kernel_sources

    target = compilation.context.target
    return {
        name: {"LLVM IR": {"text": text}, "Assembly": {"text": jit.assembly(text, target)}}
        for name, text in kernel_sources(compilation.module, compilation.context).items()
    }


def _ptx(compilation: Compilation) -> dict[str, Data]:
    from terrace.backends.cuda.binary import kernels_of

    texts: dict[str, list[str]] = {}
    for (module, _), kernel in kernels_of(compilation.module).items():
        texts.setdefault(module, []).append(kernel.ptx)
    return {module: {"PTX": {"text": "\n".join(found)}} for module, found in texts.items()}


def render(data: Data) -> str:
    style, script = _asset("page.css"), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    packed = gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)
    return Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_digest(style),
        script=script,
        script_hash=_digest(script),
        data=base64.b64encode(packed).decode(),
    )


def _asset(name: str) -> str:
    return (resources.files("terrace.page") / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    """How a content security policy names the one style or script that it allows."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
