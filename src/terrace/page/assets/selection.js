// The selected source line, which every view follows.

class Selection {
  /** The line, or 0. */
  line = 0;
  /** It and the lines in its regions. */
  own = new Set();
  /** The lines of an equal, earlier layer, whose code these lines share. */
  twins = new Set();
  #listeners = [];

  constructor(extents, twinsOf) {
    this.extents = extents;
    this.twinsOf = twinsOf;
  }

  /** `from` is the listing in which it was chosen, if any: that one stays where it is. */
  select(line, from = null) {
    const count = line ? (this.extents[line] ?? line) - line + 1 : 0;
    this.line = line;
    this.own = new Set(range(count).map((index) => line + index));
    this.twins = new Set([...this.own].flatMap((each) => this.twinsOf[each] ?? []));
    for (const listener of this.#listeners) listener(from);
  }

  follow(listener) {
    this.#listeners.push(listener);
    listener(null);
  }

  covers(line, withTwins) {
    return this.own.has(line) || (withTwins && this.twins.has(line));
  }

  /** The indices of the lines of a listing that came from the selection. */
  within({ origins = [], shared }) {
    return range(origins.length).filter((index) => this.covers(origins[index], shared));
  }

  /** Keeps the class `lit` on `element` while one of `lines` is selected. */
  lights(element, lines, withTwins = true) {
    this.follow(() => {
      element.classList.toggle("lit", lines.some((line) => this.covers(line, withTwins)));
    });
    return element;
  }
}
