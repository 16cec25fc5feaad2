// The passes' remarks: copies, pipelined loops and all other decisions.

/** A source line, which selects itself. */
function quoted(place, selection) {
  if (!place) return null;
  const button = html("button", { class: "quote", onclick: () => selection.select(place.line) },
    html("span", { class: "number" }, place.line), html("code", {}, place.text));
  return selection.lights(button, [place.line]);
}

function card(remark, selection, { label, body } = {}) {
  const isQuotedBelow = remark.notes.some((note) => note.place?.line === remark.place?.line);
  const note = ({ message, place }, index) => {
    const isRepeated = place?.line === remark.notes[index + 1]?.place?.line;
    return html("li", {}, message, !isRepeated && quoted(place, selection));
  };
  return html("article", { class: "card" },
    html("h3", {}, label && html("span", { class: "tag" }, label), remark.message),
    !isQuotedBelow && quoted(remark.place, selection),
    body,
    remark.notes.length > 0 && html("ul", {}, remark.notes.map(note)),
    remark.fix && html("p", { class: "fix" }, html("b", {}, "Fix "), remark.fix),
  );
}

/** A deep model takes the same decision in each layer, so equal messages make one card. */
function cards(remarks, selection) {
  return [...grouped(remarks, (remark) => remark.message).values()].map(([first, ...rest]) => {
    const element = card(first, selection, { label: rest.length > 0 && `${rest.length + 1} ×` });
    if (rest.length) {
      const more = html("details", {}, html("summary", {}, `${rest.length} more`));
      const fill = () => filled(more, {}, rest.map((remark) => card(remark, selection)));
      more.addEventListener("toggle", fill, { once: true });
      element.append(more);
    }
    return element;
  });
}

function copiesView({ report: { copies } }, selection) {
  if (!copies.length) return nothing("Bufferization added no copy: every write is in place.");
  const total = copies.reduce((sum, copy) => sum + (copy.bytes ?? 0), 0);
  return html("div", { class: "report" },
    figures([
      ["Copies", copies.length],
      ["If each runs once", amount(total)],
      ["Of dynamic size", copies.filter((copy) => copy.bytes === null).length],
    ]),
    copies.map((copy) => card(copy, selection, { label: amount(copy.bytes) })),
  );
}

const isPipelined = (remark) => remark.stages > 1 && remark.schedule?.length > 0;

/** In step t, stage s works on trip t - s. The loop has n trips. */
function scheduleGrid({ stages, schedule }) {
  const count = Math.max(stages, largest(schedule.map((row) => row.stage)) + 1);
  const fromEnd = (by) => (by ? `n${by < 0 ? "−" : "+"}${Math.abs(by)}` : "n");
  const [opening, closing] = [range(count + 1), range(count).map((step) => step - 1)];
  const trip = (number, text, exists) =>
    exists
      ? html("td", { class: `trip hue${((number % 4) + 4) % 4}` }, text)
      : html("td", { class: "no-trip" });
  const heading = (text, columns) => html("th", { colspan: columns, scope: "colgroup" }, text);

  function row(stage) {
    return html("tr", {},
      html("th", { scope: "row" }, `stage ${stage}`),
      opening.map((step) => trip(step - stage, step - stage, step >= stage)),
      html("td", { class: "faint" }, "⋯"),
      closing.map((step) => trip(step - stage, fromEnd(step - stage), step < stage)),
      html("td", { class: "faint" }, !schedule.some((each) => each.stage === stage) && "in flight"),
    );
  }

  return html("div", { class: "wide" }, html("table", { class: "schedule" },
    html("caption", {}, "A cell holds the trip, of n, that a stage works on in a step."),
    html("thead", {},
      html("tr", { class: "phases" }, html("td"),
        heading("prologue", count - 1), heading("steady state", 4), heading("drain", count - 1)),
      html("tr", {},
        ["step", ...opening, "", ...closing.map(fromEnd)].map((text) => html("th", { scope: "col" }, text))),
    ),
    html("tbody", {}, range(count).map(row)),
  ));
}

function stageOps({ schedule }) {
  const tally = ([name, { length }]) =>
    html("code", { class: name.startsWith("arith.") ? "faint" : "" },
      length > 1 ? `${name} ×${length}` : name);
  const stages = [...grouped(schedule, (row) => row.stage)].sort(([a], [b]) => a - b);
  return html("dl", { class: "ops" }, stages.map(([stage, rows]) => [
    html("dt", {}, `stage ${stage}`),
    html("dd", {}, [...grouped(rows, ({ op }) => op.split("= ").at(-1))].map(tally)),
  ]));
}

function pipelinesView({ code, report: { decisions } }, selection) {
  const remarks = decisions.pipelining ?? [];
  if (!remarks.length) return nothing("No loop was a candidate for pipelining or prefetching.");
  const kernelOf = ({ place }) => code.find(({ forms }) => forms.MLIR.origins.includes(place?.line));
  const grid = (remark) =>
    card(remark, selection, {
      label: kernelOf(remark)?.module,
      body: [scheduleGrid(remark), stageOps(remark)],
    });
  return html("div", { class: "report" },
    remarks.filter(isPipelined).map(grid),
    cards(remarks.filter((remark) => !isPipelined(remark)), selection),
  );
}

/** The kinds of remark that have no view of their own. */
function otherDecisions({ decisions }) {
  return Object.entries(decisions).filter(([kind]) => !["pipelining", "resources"].includes(kind));
}

function decisionsView({ report }, selection) {
  const kinds = otherDecisions(report);
  if (!kinds.length) return nothing("No other pass left a remark.");
  return html("div", { class: "report" }, kinds.map(([kind, remarks]) => [
    html("h2", { class: "kind" }, kind, html("span", { class: "count" }, remarks.length)),
    cards(remarks, selection),
  ]));
}
