// A pane of code. Only the lines in view have elements, so its length does not matter.

const ROW_PIXELS = 19;
const SPARE_ROWS = 12;
const TOKENS = new RegExp(
  [
    /(?<remark>\/\/.*|^\s*;.*)/,
    /(?<string>"(?:[^"\\]|\\.)*")/,
    /(?<value>[%^][\w.$#]+)/,
    /(?<symbol>[@#!][\w.$]+)/,
    /(?<type>\b(?:(?:tensor|memref|vector)<[^<>,]*>?|(?:index|ptr|float|bf16|[su]?[if]\d+)\b(?!\.)))/,
    /(?<op>(?<=^\s*|= )[a-z_][\w:]*(?:\.[\w:]+)+|(?<=^\s*)[a-z]\w*(?=\s|$)(?! =))/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

function coloured(line) {
  const parts = [];
  let done = 0;
  for (const match of line.matchAll(TOKENS)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    parts.push(line.slice(done, match.index), html("span", { class: kind }, match[0]));
    done = match.index + match[0].length;
  }
  return [...parts, line.slice(done)];
}

class Listing {
  static #made = 0;
  #id = `listing${Listing.#made++}`;
  #rows = new Map();
  #lines = [];
  #content = { text: "" };
  /** The indices of the lit lines, with neighbours together. */
  #runs = [];
  #cursor = -1;
  #awaitsLayout = false;

  constructor(selection) {
    this.selection = selection;
    this.title = html("h2");
    this.count = html("span", { class: "count" });
    this.finder = html("input", {
      type: "search",
      placeholder: "find",
      oninput: () => this.#find(0),
      onkeydown: (event) => event.key === "Enter" && this.#find(event.shiftKey ? -1 : 1),
    });
    this.sheet = html("div", { class: "sheet", role: "presentation" });
    this.marks = html("div", { class: "marks" });
    this.scroller = html("div", {
      class: "scroller",
      role: "listbox",
      tabindex: 0,
      onscroll: () => this.#draw(),
      onkeydown: (event) => this.#press(event),
    }, this.sheet);
    const stepper = (label, sign, direction) =>
      html("button", {
        class: "step",
        title: label,
        "aria-label": label,
        tabindex: -1,
        onclick: () => this.#nextLit(direction),
      }, sign);
    this.steppers = [stepper("Previous lit lines", "↑", -1), stepper("Next lit lines", "↓", 1)];
    this.element = html("section", { class: "pane" },
      html("div", { class: "bar" }, this.title, this.count, this.steppers, this.finder),
      html("div", { class: "window" }, this.scroller, this.marks),
    );
    this.element.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && event.target === this.finder) this.scroller.focus();
    });
    new ResizeObserver(() => (this.#awaitsLayout ? this.#reveal() : this.#draw()))
      .observe(this.scroller);
    selection.follow((from) => this.#light(from !== this));
  }

  /** `content` has a `text`, and perhaps `origins`: the source line of each of its lines. */
  show(title, content) {
    this.title.textContent = title;
    this.scroller.setAttribute("aria-label", title);
    this.finder.setAttribute("aria-label", `Find in ${title}`);
    this.#content = content;
    this.#lines = content.text.replaceAll("\t", "    ").split("\n");
    this.#cursor = -1;
    this.#rows.clear();
    this.sheet.replaceChildren();
    const digits = String(this.#lines.length).length;
    this.sheet.style.setProperty("--digits", digits);
    this.sheet.style.height = `${this.#lines.length * ROW_PIXELS}px`;
    this.sheet.style.width = `${largest(this.#lines.map((line) => line.length)) + digits + 6}ch`;
    this.scroller.scrollTo(0, 0);
    this.#light(true);
  }

  #light(shouldReveal) {
    const { length } = this.#lines;
    const follows = this.selection.line > 0 && "origins" in this.#content;
    const lit = this.selection.within(this.#content);
    this.#runs = [];
    for (const index of lit) {
      if (this.#runs.at(-1)?.at(-1) === index - 1) this.#runs.at(-1).push(index);
      else this.#runs.push([index]);
    }
    this.count.textContent = follows
      ? `${lit.length.toLocaleString("en")} of ${counted(length, "line")}`
      : counted(length, "line");
    for (const button of this.steppers) button.hidden = this.#runs.length < 2;
    const mark = (run) =>
      html("i", { style: { top: percent(run[0] / length), height: percent(run.length / length) } });
    this.marks.replaceChildren();
    filled(this.marks, {}, this.#runs.map(mark));
    if (shouldReveal) this.#reveal();
    else this.#draw();
  }

  #reveal() {
    this.#awaitsLayout = !this.scroller.clientHeight;
    if (this.#runs.length && !this.#awaitsLayout) {
      // Rather the longest run of lit lines than a constant that was hoisted far from them.
      const run = this.#runs.reduce((best, next) => (next.length > best.length ? next : best));
      this.#cursor = run[0];
      if (!this.#isInView(run[0]) || !this.#isInView(run.at(-1))) this.#jump(run[0]);
    }
    this.#draw();
  }

  #isInView(index) {
    const top = index * ROW_PIXELS - this.scroller.scrollTop;
    return top >= 0 && top + ROW_PIXELS <= this.scroller.clientHeight;
  }

  #jump(index) {
    this.#cursor = index;
    const above = Math.floor(this.scroller.clientHeight / ROW_PIXELS / 4);
    this.scroller.scrollTop = (index - above) * ROW_PIXELS;
    this.#draw();
  }

  #draw() {
    const { scrollTop, clientHeight } = this.scroller;
    const first = Math.max(0, Math.floor(scrollTop / ROW_PIXELS) - SPARE_ROWS);
    const bottom = Math.ceil((scrollTop + clientHeight) / ROW_PIXELS) + SPARE_ROWS;
    const end = Math.min(this.#lines.length, bottom);
    this.marks.hidden = this.#lines.length * ROW_PIXELS <= clientHeight;
    for (const [index, row] of this.#rows) {
      if (index >= first && index < end) continue;
      row.remove();
      this.#rows.delete(index);
    }
    // From the last, so that rows stand in order and a copy of several reads rightly.
    for (let index = end - 1; index >= first; index--) {
      if (!this.#rows.has(index)) {
        this.#rows.set(index, this.#row(index));
        this.sheet.insertBefore(this.#rows.get(index), this.#rows.get(index + 1) ?? null);
      }
      const row = this.#rows.get(index);
      const origin = this.#content.origins?.[index];
      row.setAttribute("aria-selected", this.selection.covers(origin, this.#content.shared));
      row.classList.toggle("cursor", index === this.#cursor);
    }
    this.scroller.setAttribute("aria-activedescendant", this.#rows.get(this.#cursor)?.id ?? "");
  }

  #row(index) {
    return html("div", {
      id: `${this.#id}-${index}`,
      class: "row",
      role: "option",
      "data-line": index + 1,
      style: { top: `${index * ROW_PIXELS}px` },
      onclick: () => this.#choose(index),
    }, coloured(this.#lines[index]));
  }

  #choose(index) {
    this.#cursor = index;
    if (this.#content.origins) this.selection.select(this.#content.origins[index], this);
    else this.#draw();
  }

  #press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const page = Math.floor(this.scroller.clientHeight / ROW_PIXELS) - 1;
    const { length } = this.#lines;
    const moves = {
      ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, Home: -length, End: length, Enter: 0,
    };
    if (event.key in moves) {
      const index = Math.max(0, Math.min(length - 1, this.#cursor + moves[event.key]));
      const top = index * ROW_PIXELS;
      const least = top + ROW_PIXELS - this.scroller.clientHeight;
      this.scroller.scrollTop = Math.min(top, Math.max(least, this.scroller.scrollTop));
      this.#choose(index);
    } else if (event.key === "n" || event.key === "p") {
      this.#nextLit(event.key === "n" ? 1 : -1);
    } else {
      return;
    }
    event.preventDefault();
  }

  #nextLit(direction) {
    const starts = this.#runs.map((run) => run[0]);
    if (direction < 0) starts.reverse();
    const next = starts.find((index) => (index - this.#cursor) * direction > 0) ?? starts[0];
    if (next !== undefined) this.#jump(next);
  }

  /** Goes to the next line that holds the text; with `step` 0, the present one will do. */
  #find(step) {
    const wanted = this.finder.value.toLowerCase();
    const { length } = this.#lines;
    const start = Math.max(0, this.#cursor) + step + length;
    const found = range(length)
      .map((distance) => (start + distance * (step || 1)) % length)
      .find((index) => this.#lines[index].toLowerCase().includes(wanted));
    this.finder.setAttribute("aria-invalid", found === undefined);
    if (wanted && found !== undefined) this.#jump(found);
  }
}
