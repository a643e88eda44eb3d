// The address of a view: its path, and the choices and pages in its query.

import { get } from "./api.js";

export class Route {
  // How long until the view is drawn again. A view that is still reading lowers it.
  delay = 1000;

  constructor(hash) {
    const [path, ...search] = (hash.slice(1) || "/").split("?");
    this.hash = hash;
    this.path = path;
    this.query = new URLSearchParams(search.join("?"));
  }

  // This address with other values. One that is null or empty is left out.
  with(values) {
    const entries = Object.entries({ ...Object.fromEntries(this.query), ...values });
    const query = String(new URLSearchParams(entries.filter(([, value]) => value != null && value !== "")));
    return `#${this.path}${query && "?"}${query}`;
  }

  pick(...names) {
    return Object.fromEntries(names.map((name) => [name, this.query.get(name)]));
  }

  // The page of a list that the parameter `name` points to, or the first if the list no longer reaches that far.
  async page(name, path, parameters) {
    const page = await get(path, { ...parameters, from: this.query.get(name) });
    if (!this.query.has(name) || (page.items ?? page.members).length > 0 || page.next != null) return page;
    this.query.delete(name);
    return get(path, parameters);
  }
}
