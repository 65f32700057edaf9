// Shows a growing text as Markdown, which the server renders. Blocks that are settled are not sent again.

import {call} from "./api.js";
import {element, patch} from "./dom.js";

const MAX_CHARACTERS = 2 ** 16;  // The server's limit for one call.
const LEAST_PAUSE_MS = 60;
// A text that is slow to render is rendered less often, which leaves the server's time to the model.
const PAUSE_PER_RENDERING = 4;

export class MarkdownView {
  #text = "";
  #rendered = "";
  #settled = {characters: 0, nodes: 0, html: ""};
  #isBusy = false;
  #hasFailed = false;

  /** `onRendered(text, html)` lets the caller keep the result, for when the server is away. */
  constructor(target, onRendered) {
    this.target = target;
    this.onRendered = onRendered;
  }

  /** `kept` is an earlier result of `onRendered`. */
  show(text, kept) {
    if (text === this.#text) return;
    if (!text.startsWith(this.#text)) this.#settled = {characters: 0, nodes: 0, html: ""};
    this.#text = text;
    if (kept?.text === text && !this.#isBusy) {
      this.#settled = {characters: 0, nodes: 0, html: ""};
      this.#rendered = text;
      patch(this.target, parse(kept.html));
    } else {
      this.refresh();
    }
  }

  async refresh() {
    if (this.#hasFailed) this.#showPlain();
    if (this.#isBusy) return;
    this.#isBusy = true;
    try {
      while (this.#rendered !== this.#text) {
        const start = performance.now();
        await this.#renderNext();
        const pause = Math.max(LEAST_PAUSE_MS, PAUSE_PER_RENDERING * (performance.now() - start));
        await new Promise(resolve => setTimeout(resolve, Math.min(pause, 2000)));
      }
    } catch {
      this.#hasFailed = true;
      this.#showPlain();
    }
    this.#isBusy = false;
  }

  async #renderNext() {
    const text = this.#text, from = this.#settled;
    const part = text.slice(from.characters, from.characters + MAX_CHARACTERS);
    const {settled, settled_lines: lines, rest} = await (await call("markdown", {text: part})).json();
    this.#hasFailed = false;
    if (from !== this.#settled) return;
    const beyond = text.slice(from.characters + part.length), settledNodes = parse(settled);
    const html = rest + (beyond && plain(beyond).outerHTML);
    patch(this.target, [...settledNodes, ...parse(html)], from.nodes);
    this.#settled = {
      characters: from.characters + lengthOfLines(part, lines),
      nodes: from.nodes + settledNodes.length,
      html: from.html + settled,
    };
    if (beyond && lines) return;
    this.#rendered = text;
    this.onRendered(text, this.#settled.html + html);
  }

  #showPlain() {
    if (this.#rendered === this.#text) return;
    patch(this.target, [plain(this.#text.slice(this.#settled.characters))], this.#settled.nodes);
  }
}

const plain = text => element("p", {className: "plain"}, text);

/** Only the server's HTML comes here, in which all that a model wrote is escaped. */
function parse(html) {
  return [...element("template", {innerHTML: html}).content.childNodes];
}

function lengthOfLines(text, count) {
  const lineEnd = /\r\n?|\n/g;
  for (let line = 0; line < count; line++) lineEnd.exec(text);
  return lineEnd.lastIndex;
}
