// What is being looked at. All of it is in the address, so Back, reload and a copied link work.

/** @typedef {Record<string, string | null>} Change Null takes a setting away. */

class View {
  constructor() {
    this.settings = new URLSearchParams(location.hash.slice(1));
    /** @type {[string, string]} */
    this.days = [this.day("from", FIRST_DAY), this.day("to", LAST_DAY)];
    this.isWhole = this.days[0] === FIRST_DAY && this.days[1] === LAST_DAY;
    /** @type {Map<string, string>} */
    this.filters = new Map();
    for (const key of data.keys) {
      const wanted = this.get(`only.${key}`);
      if (wanted !== null) this.filters.set(key, wanted);
    }
    const named = data.sessions.id.indexOf(this.get("session") ?? "");
    this.session = data.opens ?? (named < 0 ? null : data.sessions.top[named]);
  }

  /** @param {string} name */
  get(name) {
    return this.settings.get(name);
  }

  /** Within the report's own range. @param {string} name @param {string} otherwise */
  day(name, otherwise) {
    const day = this.get(name) ?? "";
    const isDay = /^\d{4}-\d\d-\d\d$/.test(day) && !Number.isNaN(Date.parse(day));
    return isDay ? [FIRST_DAY, day, LAST_DAY].sort()[1] : otherwise;
  }

  /** The address of this view with a change. @param {Change} change */
  with(change) {
    const settings = new URLSearchParams(this.settings);
    for (const [name, value] of Object.entries(change)) value === null ? settings.delete(name) : settings.set(name, value);
    return `#${settings}`;
  }

  /** @param {string} key @param {string} value */
  narrowedTo(key, value) {
    return this.with(key === "day" ? { from: value, to: value } : { [`only.${key}`]: value });
  }
}
