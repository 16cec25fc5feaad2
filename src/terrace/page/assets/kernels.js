// The kernels: what each takes, where it came from, and its code.

const gridText = (launch) => launch.grid.map((size) => size ?? "?").join("×");

function launchFacts(launch) {
  const reasons = new Map(launch.captures.map(({ value, reason }) => [value, reason]));
  const argument = ({ value, type, noalias }) =>
    html("tr", {},
      html("td", {}, html("code", {}, value)),
      html("td", {}, html("code", { class: "type" }, type), noalias && " noalias"),
      html("td", { class: "faint" }, reasons.has(value) && `not sunk: ${reasons.get(value)}`),
    );
  return [
    html("p", {}, "Launched by ", html("code", {}, `@${launch.function}`),
      ` on a grid of ${gridText(launch)}, with ${counted(launch.arguments.length, "argument")}.`),
    html("table", {}, launch.arguments.map(argument)),
  ];
}

function kernelsView({ code, report }, selection) {
  if (!code.length) return nothing("The program has no kernel: all of it is host code.");
  const launches = grouped(report.kernels, (launch) => launch.module);
  const resources = grouped(report.decisions.resources ?? [], (remark) => remark.module);
  const forms = Object.keys(code[0].forms);
  const listing = new Listing(selection);
  const facts = html("div", { class: "facts", tabindex: 0, role: "group", "aria-label": "Launch" });
  let [kernel, form] = [0, 0];

  function show() {
    const { module } = code[kernel];
    markOnly(entries, kernel, "aria-pressed");
    markOnly(chips, form, "aria-pressed");
    listing.show(`@${module}`, code[kernel].forms[forms[form]] ?? { text: "" });
    facts.replaceChildren();
    filled(facts, {}, [
      (resources.get(module) ?? []).map(({ message, fix, notes }) => [
        html("p", {}, `${message}.`, fix && html("span", { class: "faint" }, ` (${fix})`)),
        notes.map((note) => html("p", { class: "faint" }, note.message)),
      ]),
      (launches.get(module) ?? []).map(launchFacts),
    ]);
  }

  const entries = arrowKeys(code.map(({ module, forms: { MLIR } }, index) => {
    const [launch] = launches.get(module) ?? [];
    const onclick = () => {
      kernel = index;
      show();
    };
    const entry = html("button", { class: "kernel", title: module, onclick },
      html("code", {}, `@${module}`), html("span", { class: "faint" }, launch && gridText(launch)));
    return selection.lights(entry, [...new Set(MLIR.origins)]);
  }));
  const chips = arrowKeys(forms.map((name, index) => {
    const onclick = () => {
      form = index;
      show();
    };
    return html("button", { class: "chip", onclick }, name);
  }));
  listing.title.after(...chips);

  selection.follow((from) => {
    const isLit = (entry) => entry.classList.contains("lit");
    if (from === listing || isLit(entries[kernel]) || !entries.some(isLit)) return;
    kernel = entries.findIndex(isLit);
    show();
  });
  show();
  return html("div", { class: "kernels" },
    html("div", { class: "kernel-list", role: "group", "aria-label": "Kernels" }, entries),
    html("div", { class: "kernel-detail" }, facts, listing.element),
  );
}
