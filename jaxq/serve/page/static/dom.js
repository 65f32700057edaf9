// Building and updating elements, and the status line.

export const byId = id => document.getElementById(id);

/** Children that are strings become text, and never markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function quietButton(label, onclick) {
  return element("button", {type: "button", className: "quiet", onclick}, label);
}

/** Writing the same text again would drop a selection within it. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Makes the children of `parent` these nodes. Those that stay are not moved, and so keep the focus. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  nodes.forEach((node, index) => {
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
}

/** Makes the children of `parent` after the first `kept` like `nodes`, in place, so that a selection lasts. */
export function patch(parent, nodes, kept = 0) {
  const present = [...parent.childNodes].slice(kept);
  nodes.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old instanceof Text && node instanceof Text) patchText(old, node.data);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  for (const extra of present.slice(nodes.length)) extra.remove();
}

function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight + 2}px`;
}

/** A phone's keyboard has no Shift+Enter, so there Enter makes a new line. */
export function submitOnEnter(textarea, submit) {
  textarea.addEventListener("keydown", event => {
    const isPlainEnter = event.key === "Enter" && !event.shiftKey && !event.isComposing;
    if (!isPlainEnter || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    submit();
  });
}

let clearing;

/** An error stays until the next message. */
export function announce(text, {isError = false} = {}) {
  clearTimeout(clearing);
  Object.assign(byId("status"), {textContent: text, className: isError ? "error" : ""});
  if (!isError) clearing = setTimeout(() => byId("status").replaceChildren(), 2000);
}

/** `navigator.clipboard` is absent when the page comes by plain HTTP from another machine. */
export function copy(text) {
  const supply = event => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const done = () => announce("Copied.");
  const failed = () => announce("The browser did not allow copying.", {isError: true});
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(done, failed);
  document.addEventListener("copy", supply);
  (document.execCommand("copy") ? done : failed)();
  document.removeEventListener("copy", supply);
}

export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", {href, download: name}).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
