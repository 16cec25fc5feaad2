// Unpacks the data and puts the page together. The address keeps the view and the selected line.

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

/** From the pass that lets equal layers share code, a line is found through its twins as well. */
function markShared({ stages, code }) {
  const later = stages.slice(stages.findIndex((stage) => stage.name === "lay-out"));
  for (const { listing } of later.filter((stage) => stage.listing)) listing.shared = true;
  for (const { forms } of code) forms.MLIR.shared = true;
}

/** A sentence on what became of the selected line. */
function fate({ stages }, selection) {
  if (!selection.line) return "Select a line in any pane to see what it was and what it became.";
  const changed = stages.filter((stage) => stage.listing);
  const counts = changed.map((stage) => selection.within(stage.listing).length);
  const last = counts.findLastIndex((count) => count > 0);
  const subject = `Line ${selection.line}`;
  if (last < changed.length - 1) {
    return `${subject} has no op of its own after ${changed[last + 1].name}.`;
  }
  const [twin] = [...selection.twins].sort((a, b) => a - b);
  const sharing = twin ? ` It shares code with the equal ops from line ${twin}.` : "";
  return `${subject} ends as ${counted(counts[last], "line")} of IR.${sharing}`;
}

function viewsOf({ stages, code, report }) {
  const loops = (report.decisions.pipelining ?? []).filter(isPipelined);
  const decisions = otherDecisions(report).flatMap(([, remarks]) => remarks);
  const { peak_bytes = 0, dynamic_allocations } = report.memory ?? {};
  const peak = dynamic_allocations ? "dynamic" : amount(peak_bytes);
  return [
    { name: "Passes", build: passesView, badge: stages.length - 1 },
    { name: "Memory", build: memoryView, badge: peak },
    { name: "Copies", build: copiesView, badge: report.copies.length },
    { name: "Pipelines", build: pipelinesView, badge: loops.length },
    { name: "Kernels", build: kernelsView, badge: code.length },
    { name: "Decisions", build: decisionsView, badge: decisions.length },
  ].map((view) => ({ ...view, id: view.name.toLowerCase() }));
}

function start(data) {
  markShared(data);
  document.title = `${data.file} · terrace explain`;
  byId("file").textContent = byId("file").title = data.file;
  byId("subject").textContent = `@${data.report.entry} for ${data.target}`;
  byId("subject").title = `Written by terrace ${data.release}`;

  const selection = new Selection(data.extents, data.twins);
  const source = new Listing(selection);
  byId("source").append(source.element);
  source.show("source", data.source);

  const views = viewsOf(data);
  let current = 0;
  const panels = views.map(({ id }) =>
    html("div", { id: `${id}-view`, role: "tabpanel", "aria-labelledby": `${id}-tab` }));
  const tabs = arrowKeys(views.map(({ id, name, badge }, index) =>
    html("button", {
      id: `${id}-tab`,
      role: "tab",
      "aria-controls": `${id}-view`,
      onclick: () => show(index),
    }, name, html("span", { class: "count" }, badge))));
  byId("tabs").append(...tabs);
  byId("views").append(...panels);

  function remember() {
    const line = selection.line ? `:${selection.line}` : "";
    history.replaceState(null, "", `#${views[current].id}${line}`);
  }

  function show(index) {
    current = index;
    markOnly(tabs, index, "aria-selected");
    panels.forEach((panel, each) => panel.classList.toggle("folded", each !== index));
    if (!panels[index].firstChild) panels[index].append(views[index].build(data, selection));
    remember();
  }

  function recall() {
    const [id, line] = location.hash.slice(1).split(":");
    selection.select(data.source.origins[Number(line) - 1] ?? 0);
    show(Math.max(0, views.findIndex((view) => view.id === id)));
  }

  recall();
  addEventListener("hashchange", recall);
  selection.follow(() => {
    byId("status").textContent = fate(data, selection);
    remember();
  });
  document.addEventListener("keydown", (event) => {
    if (event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey) return;
    const tab = tabs[Number(event.key) - 1];
    if (tab) {
      tab.focus();
      tab.click();
    } else if (event.key === "Escape") {
      selection.select(0);
    } else if (event.key === "/") {
      event.preventDefault();
      (event.target.closest(".pane") ?? source.element).querySelector("input").select();
    }
  });
}

try {
  start(await unpack(byId("data").textContent));
} catch (error) {
  byId("status").textContent = `This page cannot be shown (${error}). Write it again.`;
  throw error;
}
