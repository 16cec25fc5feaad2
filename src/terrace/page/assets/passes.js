// The IR after each pass, with any number of passes side by side.

function passesView({ stages }, selection) {
  const changed = stages.filter((stage) => stage.listing);
  const panes = new Map();
  const shelf = html("div", { class: "shelf" });
  const buffers = changed.findIndex((stage) => stage.name === "one-shot-bufferize");
  let open = [...new Set([Math.max(0, buffers - 1), changed.length - 1])];

  function pane(index) {
    if (!panes.has(index)) {
      const { name, summary, listing } = changed[index];
      const made = new Listing(selection);
      made.show(`after ${name}`, listing);
      made.title.title = summary;
      panes.set(index, made.element);
    }
    return panes.get(index);
  }

  function arrange() {
    const hadFocus = open.length && shelf.contains(document.activeElement);
    // A pane that is hidden forgets how far it had scrolled, so a closed one is only folded.
    for (const [index, element] of panes) element.classList.toggle("folded", !open.includes(index));
    for (const index of open.filter((each) => !panes.has(each))) {
      const later = [...panes.keys()].filter((each) => each > index);
      shelf.insertBefore(pane(index), panes.get(Math.min(...later)) ?? null);
    }
    chips.forEach((chip, index) => chip.setAttribute("aria-pressed", open.includes(index)));
    if (hadFocus) pane(open.at(-1)).querySelector(".scroller").focus();
  }

  function toggle(index) {
    const others = open.filter((each) => each !== index);
    open = others.length < open.length ? others : [...open, index].sort((a, b) => a - b);
    arrange();
    if (open.includes(index)) pane(index).scrollIntoView({ inline: "nearest", block: "nearest" });
  }

  function shift(step) {
    if (open.every((index) => changed[index + step])) open = open.map((index) => index + step);
    arrange();
  }

  const chips = arrowKeys(changed.map(({ name, summary, listing }, index) => {
    const count = html("span", { class: "hits" });
    const chip = html("button", { class: "chip", title: summary, onclick: () => toggle(index) },
      name, count);
    selection.follow(() => {
      count.textContent = selection.line ? selection.within(listing).length : "–";
      count.classList.toggle("lit", Number(count.textContent) > 0);
    });
    return chip;
  }));
  const idle = ({ name }) =>
    html("span", { class: "chip idle", title: "This pass changed nothing." }, name);
  const shifter = (label, sign, step) =>
    html("button", { class: "chip", title: label, "aria-label": label, onclick: () => shift(step) },
      sign);
  const road = html("div", { class: "road", role: "group", "aria-label": "Passes to show" },
    shifter("Earlier passes", "‹", -1),
    shifter("Later passes", "›", 1),
    stages.map((stage) => (stage.listing ? chips[changed.indexOf(stage)] : idle(stage))),
  );
  const element = html("div", { class: "passes" }, road, shelf);
  document.addEventListener("keydown", (event) => {
    const step = { "[": -1, "]": 1 }[event.key];
    if (step && !element.closest(".folded") && !event.target.matches("input")) shift(step);
  });
  arrange();
  return element;
}
