"""What a compilation decided and why, from the remarks of its passes.

`report` gives JSON values, and `render` the same facts as text. docs/explain.md has the format.
"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from terrace.errors import Location, Remark, excerpts

VERSION = 1
_WIDTH = 100
_SCALAR = "arith.", "math.", "cf."

Data = dict[str, Any]


def report(remarks: Sequence[Remark], entry: str) -> Data:
    """Copies, largest first; the memory of the entry; kernels; and all other remarks by kind."""
    places = _places(p for r in remarks for p in (r.location, *(n.location for n in r.notes)))
    kinds: dict[str, list[Data]] = {}
    for remark in remarks:
        notes = [{"message": note.message, "place": places[note.location]} for note in remark.notes]
        common = {"message": remark.message, "place": places[remark.location], "fix": remark.fix}
        kinds.setdefault(remark.kind, []).append({**remark.data, **common, "notes": notes})
    copies = sorted(kinds.pop("copy", []), key=_size, reverse=True)
    memory = next((each for each in kinds.pop("memory", []) if each["function"] == entry), None)
    if memory:
        pairs = zip(memory["alive"], memory.pop("notes"), strict=True)
        memory["alive"] = [{**buffer, "place": note["place"]} for buffer, note in pairs]
    captures: dict[tuple[str, int], list[Data]] = {}
    for capture in kinds.pop("capture", []):
        captures.setdefault((capture["function"], capture["launch"]), []).append(capture)
    kernels = [
        {**kernel, "captures": captures.get((kernel["function"], kernel["launch"]), [])}
        for kernel in kinds.pop("kernel", [])
    ]
    return {
        "version": VERSION,
        "entry": entry,
        "copies": copies,
        "memory": memory,
        "kernels": kernels,
        "decisions": kinds,
    }


def _size(copy: Data) -> float:
    """A size that is known only at run time may be the largest."""
    return float("inf") if copy.get("bytes") is None else copy["bytes"]


def _places(locations: Iterable[Location]) -> dict[Location, Data | None]:
    """Through excerpts, so that the lines of a huge source are counted only once."""
    return {location: _place(excerpt) for location, excerpt in excerpts(locations).items()}


def _place(location: Location) -> Data | None:
    if location.source is None:
        return None
    return {
        "file": location.source.name,
        "line": location.line,
        "column": location.column,
        "text": location.quote()[0].strip(),
    }


def render(data: Data, limit: int | None = None) -> str:
    """Each list shows at most `limit` items, and says how many more there are."""
    sections = [
        _copies(data["copies"], limit),
        _memory(data["memory"], limit),
        _kernels(data["kernels"], limit),
        *(_decisions(kind, found, limit) for kind, found in data["decisions"].items()),
    ]
    return "\n\n".join(text for lines in sections if (text := "\n".join(lines)))


def _amount(size: int | None) -> str:
    if size is None:
        return "dynamic size"
    for power, unit in (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if size >= 2**power:
            return f"{size / 2**power:.1f} {unit}"
    return f"{size} B"


def _counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def _wrapped(text: str, depth: int) -> list[str]:
    indent = "  " * depth
    shown = "".join(c if c.isprintable() else " " for c in text)
    return textwrap.wrap(
        shown,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_on_hyphens=False,
    )


def _quoted(place: Data | None, depth: int) -> list[str]:
    if place is None:
        return []
    line = f"{'  ' * depth}{place['line']} | {place['text']}"
    return [line if len(line) <= _WIDTH else line[: _WIDTH - 3] + "..."]


def _limited(items: Sequence[Iterable[str]], limit: int | None, depth: int) -> Iterator[str]:
    for item in items[:limit]:
        yield from item
    if limit is not None and len(items) > limit:
        yield f"{'  ' * depth}... and {len(items) - limit} more (--all shows them)"


def _remark(remark: Data, heading: str, limit: int | None) -> Iterator[str]:
    yield from _wrapped(heading, 1)
    if all(note["place"] != remark["place"] for note in remark["notes"]):
        yield from _quoted(remark["place"], 3)
    notes = [[*_wrapped(n["message"], 2), *_quoted(n["place"], 3)] for n in remark["notes"]]
    yield from _limited(notes, limit, 2)
    yield from _wrapped(f"fix: {remark['fix']}", 2) if remark["fix"] else ()


def _copies(copies: Sequence[Data], limit: int | None) -> Iterator[str]:
    sizes = [copy["bytes"] for copy in copies if copy.get("bytes") is not None]
    totals = [f"{_amount(sum(sizes))} if each runs once"] if sizes else []
    totals += [f"{len(copies) - len(sizes)} of dynamic size"] if len(sizes) < len(copies) else []
    yield f"Copies: {len(copies)} ({', and '.join(totals)})" if copies else "Copies: none"
    items = [_remark(c, f"{_amount(c.get('bytes'))}: {c['message']}", limit) for c in copies]
    yield from _limited(items, limit, 1)


def _memory(memory: Data | None, limit: int | None) -> Iterator[str]:
    if memory is None:
        return
    yield f"Memory: {_amount(memory['peak_bytes'])} at the peak, apart from arguments and constants"
    if count := memory["temporaries"]:
        yield (
            f"  arena: {_amount(memory['arena_bytes'])} for "
            f"{_counted(count, 'temporary', 'temporaries')}, "
            f"with at most {_amount(memory['arena_live_bytes'])} alive at once"
        )
    if memory["result_bytes"]:
        yield f"  results: {_amount(memory['result_bytes'])}"
    if count := memory["heap_allocations"]:
        yield f"  outside the arena: {_counted(count, 'temporary', 'temporaries')}"
    if count := memory["dynamic_allocations"]:
        yield f"  not counted: {_counted(count, 'buffer')} of dynamic size"
    if memory["alive"]:
        yield "  alive at the peak:"
    buffers = [
        [f"    {_amount(b['bytes'])}, {b['type']} ({b['kept_in']})", *_quoted(b["place"], 3)]
        for b in memory["alive"]
    ]
    yield from _limited(buffers, limit, 2)


def _kernels(kernels: Sequence[Data], limit: int | None) -> Iterator[str]:
    yield f"Kernels: {len(kernels) or 'none'}"
    yield from _limited([_kernel(kernel, limit) for kernel in kernels], limit and 3 * limit, 1)


def _kernel(kernel: Data, limit: int | None) -> Iterator[str]:
    grid = "x".join("?" if size is None else str(size) for size in kernel["grid"])
    yield from _wrapped(f"@{kernel['module']}, launched by @{kernel['function']} on {grid}", 1)
    # The scalar ops in the body of a structured op would drown the op itself.
    placed = [note for note in kernel["notes"] if note["place"]]
    ops = [note for note in placed if not note["message"].startswith(_SCALAR)]
    places = {note["place"]["line"]: note["place"] for note in ops or placed}
    yield from _limited([_quoted(place, 3) for place in places.values()], limit, 3)
    arguments = [
        _wrapped(f"takes {each['value']} : {each['type']}{', noalias' * each['noalias']}", 2)
        for each in kernel["arguments"]
    ]
    yield from _limited(arguments, limit, 2)
    reasons: dict[str, list[str]] = {}
    for capture in kernel["captures"]:
        reasons.setdefault(capture["reason"], []).append(capture["value"])
    for reason, values in reasons.items():
        which = "each" if len(values) == len(arguments) > 1 else ", ".join(values)
        yield from _wrapped(f"not sunk ({which}): {reason}", 2)


def _decisions(kind: str, remarks: Sequence[Data], limit: int | None) -> Iterator[str]:
    """A deep model takes the same decision in each layer, so equal messages are shown once."""
    yield f"{kind.capitalize()}: {_counted(len(remarks), 'decision')}"
    alike: dict[str | int, list[Data]] = {}
    for position, remark in enumerate(remarks):
        alike.setdefault(position if limit is None else remark["message"], []).append(remark)
    items = [
        _remark(first, first["message"] + (f" ({1 + len(rest)} times)" if rest else ""), limit)
        for first, *rest in alike.values()
    ]
    yield from _limited(items, limit, 1)
