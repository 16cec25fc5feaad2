// Buffer lifetimes: the bytes alive, the arena's layout, and a row for each buffer.

/** Numbers the steps at which a buffer starts or ends. Nothing changes between them. */
function timeline({ buffers, peak_step }) {
  const all = [peak_step, ...buffers.flatMap((b) => [b.first_step, b.last_step])];
  const steps = [...new Set(all)].sort((a, b) => a - b);
  const column = new Map(steps.map((step, index) => [step, index]));
  const spans = buffers.map((buffer) => ({
    ...buffer,
    first: column.get(buffer.first_step),
    end: column.get(buffer.last_step) + 1,
  }));
  const alive = steps.map(() => 0);
  for (const { first, end, bytes } of spans) {
    for (let index = first; index < end; index++) alive[index] += bytes ?? 0;
  }
  return { spans, alive, columns: steps.length, peak: column.get(peak_step) };
}

function memoryView({ report: { memory } }, selection) {
  if (!memory?.buffers.length) return nothing("The program allocates no buffer.");
  const { spans, alive, columns, peak } = timeline(memory);
  const peakAt = percent((peak + 0.5) / columns);
  const peakLine = () => html("i", { class: "peak-line", style: { left: peakAt } });
  const box = (span) => ({
    left: percent(span.first / columns),
    width: percent((span.end - span.first) / columns),
  });
  const follow = (element, span) => {
    element.addEventListener("click", () => selection.select(span.line ?? 0));
    element.title = `${span.type}, ${amount(span.bytes)}, ${span.kept_in}`;
    return selection.lights(element, [span.line], false);
  };
  const chart = (title, top, ...content) =>
    html("figure", { class: "chart" },
      html("figcaption", {}, title),
      html("div", { class: "axis" }, html("span", {}, amount(top)), html("span", {}, "0")),
      html("div", { class: "plot" }, content, peakLine()),
    );

  const heights = alive.map((bytes) => `V${1 - bytes / (memory.peak_bytes || 1)}h1`).join("");
  const usage = chart("Alive at once", memory.peak_bytes,
    svg("svg", {
      viewBox: `0 0 ${columns} 1`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `Bytes alive as the program runs. The peak is ${amount(memory.peak_bytes)}.`,
    }, svg("path", { d: `M0 1${heights}V1` })),
    html("b", {
      class: `peak-label ${peak < columns / 2 ? "" : "leftward"}`,
      style: { left: peakAt },
    }, `peak ${amount(memory.peak_bytes)}`),
  );

  const block = (span) =>
    follow(html("i", {
      class: "block arena",
      style: {
        ...box(span),
        bottom: percent(span.offset / memory.arena_bytes),
        height: percent(span.bytes / memory.arena_bytes),
      },
    }), span);
  const temporaries = spans.filter((span) => span.kept_in === "arena");
  const arena = memory.arena_bytes > 0
    && chart("Addresses in the arena", memory.arena_bytes, temporaries.map(block));

  const row = (span) =>
    follow(html("button", { class: `life ${span.first <= peak && peak < span.end ? "at-peak" : ""}` },
      html("code", {}, span.type.replace(/^memref<(.*)>$/, "$1")),
      html("span", { class: "size" }, span.bytes === null ? "dynamic" : amount(span.bytes)),
      html("span", { class: "track" },
        html("i", { class: `block ${span.kept_in}`, style: box(span) }), peakLine()),
    ), span);
  const key = (kind, label) => html("span", { class: "key" }, html("i", { class: kind }), label);
  const inOrder = [...spans].sort((a, b) => a.first - b.first);

  return html("div", { class: "report memory" },
    figures([
      ["At the peak", amount(memory.peak_bytes)],
      ["Arena", amount(memory.arena_bytes)],
      ["Temporaries in it", memory.temporaries],
      ["Results", amount(memory.result_bytes)],
      ["Of dynamic size", memory.dynamic_allocations],
    ]),
    html("p", { class: "faint" },
      "The program runs from left to right. Arguments, constants, a kernel's scratch and buffers ",
      "of dynamic size are not in the sums."),
    memory.peak_bytes > 0 && usage,
    arena,
    html("h2", { class: "legend" }, "Lifetimes",
      key("arena", "arena"), key("result", "result"), key("heap", "heap"),
      html("span", { class: "key" }, "bold: alive at the peak")),
    html("div", { role: "group", "aria-label": "Buffers" }, arrowKeys(inOrder.map(row))),
  );
}
